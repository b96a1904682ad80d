"""`cae index`: adds a sheet's scans to an index, and encodes only those that it has not seen."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import progress
from ..errors import PipelineError
from ..reading import preparation
from ..storage import sheets, store
from . import index_folder
from .encode import Encoder
from .index_folder import Database, Entry


class Growth(NamedTuple):
    encoded: int  # rows whose scan was new, or had changed
    known: int  # rows whose scan the index had already
    total: int  # scans in the index now
    errors: list[str]  # one for each row that was left out


def slices(volume: np.ndarray, scale: float) -> list[np.ndarray]:
    """The uint8 slice that pictures show of each plane. Just off the middle misses the brain's fissure."""
    images = (volume.take(int(0.54 * size), axis) for axis, size in enumerate(volume.shape))
    return [np.rint(255 * np.clip(image / scale, 0, 1)).astype(np.uint8) for image in images]


def _name(path: Path) -> str:
    """One spelling for each file. A last link is kept, since its target's name may say nothing."""
    return str(Path(os.path.realpath(path.parent)) / path.name)


def _add(database: Database, encoder: Encoder, row: sheets.Row, volume: np.ndarray) -> bool:
    """Says whether the scan had to be encoded."""
    name, digest = _name(row.path), store.digest(volume)
    twins = list(database.entries(digest=digest))
    moved = (twin for twin in twins if not os.path.lexists(twin.path))
    held = next(database.entries(path=name), None) or next(moved, None)
    unchanged = held is not None and held.digest == digest
    if held and not unchanged:
        progress.say(f"{name} has changed since it was indexed, and replaces its entry")
    columns = (held.columns if held and unchanged else {}) | row.columns
    if held and unchanged and (held.path, held.columns) == (name, columns):
        return False
    code = twins[0].code if twins else encoder.code(volume)
    drawn = [] if twins else slices(volume, encoder.model.scale)
    database.put(Entry(held.id if held else None, name, digest, columns, code), drawn)
    return not twins


def index(run: str | Path, sheet: str | Path, out: str | Path, device: str = "cpu") -> Growth:
    """Makes or grows the index in `out`. Each scan is stored as soon as it is encoded."""
    rows, encoder = sheets.read(sheet), Encoder(run, device)

    def read(row: sheets.Row) -> np.ndarray:
        if row.fault:
            raise PipelineError(row.fault)
        return encoder.read(row.path)

    encoded, errors = 0, []
    with (
        index_folder.claim(Path(out).expanduser(), encoder.folder) as database,
        progress.bar("Indexing scans", len(rows)) as advance,
    ):
        for row, volume in zip(rows, preparation.each(rows, read), strict=True):
            if not isinstance(volume, PipelineError):
                encoded += _add(database, encoder, row, volume)
            elif not _kept_without_file(database, row):
                errors.append(f"{row.place}: {volume}")
            advance()
        return Growth(encoded, len(rows) - encoded - len(errors), len(database), errors)


def _kept_without_file(database: Database, row: sheets.Row) -> bool:
    """A scan that was indexed and has since been put away stays, and takes the row's columns."""
    if row.fault or "\0" in row.typed or os.path.exists(row.path):
        return False
    held = next(database.entries(path=_name(row.path)), None)
    if held and (columns := held.columns | row.columns) != held.columns:
        database.put(held._replace(columns=columns))
    return held is not None
