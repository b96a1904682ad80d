"""A spreadsheet column as measurements or as categories."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from .. import sheets
from ..errors import PipelineError

_NO_NUMBER = ("", "na", "n/a", "nan", "#n/a", "null", "none", "-", "?", ".")


def named(text: str, known: Collection[str]) -> str:
    if (name := sheets.column_name(text)) not in known:
        raise PipelineError(
            f"there is no column {text!r}: choose from {', '.join(known) or 'a fuller sheet'}"
        )
    return name


def values(cells: Sequence[str]) -> np.ndarray | list[str]:
    """Numbers, with NaN for those missing, if it has over two and nothing else. Otherwise the text."""
    try:
        numbers = np.array(
            [math.nan if c.lower() in _NO_NUMBER else float(c.replace(",", ".")) for c in cells]
        )
    except ValueError:
        return list(cells)
    numbers[np.isinf(numbers)] = math.nan
    return numbers if len(np.unique(numbers[~np.isnan(numbers)])) > 2 else list(cells)
