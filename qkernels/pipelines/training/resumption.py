"""Gives a resumed run the data that it began with, though release 0.2.0 read the same sheet otherwise."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from unicodedata import normalize

import numpy as np

from .. import progress, run_folder
from ..errors import PipelineError
from ..storage import store
from ..storage.sheets import Row

Data = TypeVar("Data")


def goes_on(folder: Path, overwrite: bool, resume: bool) -> bool:
    """Whether `fit` will take only the training and validation volumes of the run that the folder holds."""
    return resume and (run_folder.is_unfinished(folder) or (run_folder.is_finished(folder) and not overwrite))


def as_begun(
    folder: Path, rows: list[Row], load: Callable[[list[Row]], Data], training: Callable[[Data], np.ndarray]
) -> Data:
    """`load(rows)`, with the classes and the split of a run that `goes_on`, if the rows can give those."""
    if run_folder.is_unfinished(folder):
        description = run_folder.read_checkpoint(folder).description
    else:
        description = run_folder.read_description(folder)
    # Accents were left as they were composed, which also orders the classes.
    spelt: dict[str | None, str] = {normalize("NFC", c): c for c in description.get("classes", ())}
    rows = [row._replace(label=spelt.get(row.label, row.label)) for row in rows]

    if any(row.lacks_subject() or (row.named_subject() and not row.subject) for row in rows):
        begun = description.get("data", {}).get("train_volumes")
        for lone in (False, True):
            with suppress(PipelineError):  # the last `load` reports it
                data = load([row._replace(lone=lone) for row in rows])
                if store.digest(training(data)) != begun:
                    continue
                if lone:
                    progress.say(
                        f"The run in {folder} keeps the split that it began with, in which one subject may "
                        "be on two sides and flatter the scores. To split again, start with --overwrite."
                    )
                return data
    return load(rows)
