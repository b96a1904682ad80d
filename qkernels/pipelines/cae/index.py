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
from .index_folder import Database, Entry
from .trained import Autoencoder


class Growth(NamedTuple):
    encoded: int  # rows whose scan was new, or had changed
    known: int  # rows whose scan the index had already
    total: int  # scans in the index now
    errors: list[str]  # one for each row that was left out


def _name(path: Path) -> str:
    """One spelling for each file. A last link is kept, since its target's name may say nothing."""
    return str(Path(os.path.realpath(path.parent)) / path.name)


class _Grower:
    def __init__(self, database: Database, coder: Autoencoder) -> None:
        self.database, self.coder = database, coder
        self._lost: dict[str, list[str]] = {}  # by digest, the indexed paths that no longer exist

    def add(self, row: sheets.Row, volume: np.ndarray) -> bool:
        """Says whether the scan had to be encoded."""
        name, digest = _name(row.path), store.digest(volume)
        held = self._entry(name) or self._moved(digest)
        columns = row.columns
        if held and held.digest == digest:
            columns = held.columns | columns
            if (held.path, held.columns) == (name, columns):
                return False
        elif held:
            progress.say(f"{name} has changed since it was indexed, and replaces its entry")
        code, slices = self.database.code(digest), []
        if code is None:
            code, slices = self.coder.code(volume), index_folder.slices_of(volume, self.coder.scale)
        self.database.put(Entry(held.id if held else None, name, digest, columns, code), slices)
        return bool(slices)

    def keep_without_file(self, row: sheets.Row) -> bool:
        """A scan that was indexed and has since been put away stays, and takes the row's columns."""
        if row.fault or "\0" in row.typed or os.path.exists(row.path):
            return False
        held = self._entry(_name(row.path))
        if held and (columns := held.columns | row.columns) != held.columns:
            self.database.put(held._replace(columns=columns))
        return held is not None

    def _entry(self, name: str) -> Entry | None:
        return next(self.database.entries(path=name), None)

    def _moved(self, digest: str) -> Entry | None:
        """Looks for a scan's files once, or each of its copies would look for all the others."""
        if digest not in self._lost:
            paths = [entry.path for entry in self.database.entries(digest=digest)]
            self._lost[digest] = [path for path in reversed(paths) if not os.path.lexists(path)]
        return self._entry(self._lost[digest].pop()) if self._lost[digest] else None


def index(run: str | Path, sheet: str | Path, out: str | Path, device: str = "cpu") -> Growth:
    """Makes or grows the index in `out`. Each scan is stored as soon as it is encoded."""
    rows, coder = sheets.read(sheet), Autoencoder(run, device)

    def read(row: sheets.Row) -> np.ndarray:
        if row.fault:
            raise PipelineError(row.fault)
        return coder.read(row.path)

    encoded, errors = 0, []
    with (
        index_folder.claim(Path(os.path.expanduser(out)), coder.folder) as database,
        progress.bar("Indexing scans", len(rows)) as advance,
    ):
        grower = _Grower(database, coder)
        for row, volume in zip(rows, preparation.each(rows, read), strict=True):
            if not isinstance(volume, PipelineError):
                encoded += grower.add(row, volume)
            elif not grower.keep_without_file(row):
                errors.append(f"{row.place}: {volume}")
            advance()
        return Growth(encoded, len(rows) - encoded - len(errors), len(database), errors)
