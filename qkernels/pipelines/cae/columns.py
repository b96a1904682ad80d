"""A spreadsheet column as measurements or as categories."""

import math
import re
from collections.abc import Collection, Sequence

import numpy as np

from .. import progress
from ..errors import PipelineError
from ..storage import sheets

_MISSING = ("", "na", "n/a", "nan", "#n/a", "null", "?", ".")
_NO_NUMBER = (*_MISSING, "none", "-")  # these two can also be categories
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_NUMBERS_A_WORD = 5  # different numbers for each different word, in a column of measurements

Values = np.ndarray | list[str]  # numbers with NaN for those missing, or categories with ""


def named(text: str, known: Collection[str]) -> str:
    if (name := sheets.column_name(text)) not in known:
        raise PipelineError(
            f"there is no column {text!r}: choose from {', '.join(known) or 'a fuller sheet'}"
        )
    return name


def values(name: str, cells: Sequence[str]) -> Values:
    """Numbers, if it has over two and hardly anything else. An age of "90+" makes no categories of ages."""
    _check_commas(name, cells)
    numbers = {cell: _number(cell) for cell in cells if cell.lower() not in _NO_NUMBER}
    words = [cell for cell, number in numbers.items() if math.isnan(number)]
    different = len({number for number in numbers.values() if not math.isnan(number)})
    if different <= 2 or different < _NUMBERS_A_WORD * len(words):
        spellings = dict.fromkeys(_MISSING, "")
        return [spellings.setdefault(cell.casefold(), cell) for cell in cells]  # "f" is "F"
    if words:
        progress.say(f"The column {name!r} holds numbers, so cells such as {words[0]!r} count as missing")
    return np.array([numbers.get(cell, math.nan) for cell in cells])


def filled(column: Values) -> np.ndarray:
    return ~np.isnan(column) if isinstance(column, np.ndarray) else np.array(column, str) != ""


def _check_commas(name: str, cells: Sequence[str]) -> None:
    """A comma is a decimal point, unless the column's could all be separating thousands."""
    commas = [cell for cell in cells if "," in cell and re.fullmatch(r"[+-]?[\d.,]+", cell)]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise PipelineError(
            f"the comma of {commas[0]!r} in the column {name!r} may mark thousands or decimals: save the "
            "sheet with decimal points and no thousands separators"
        )


def _number(cell: str) -> float:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return math.nan
    # Python reads a label such as 002_1 as 21.
    return number if math.isfinite(number) and "_" not in cell else math.nan
