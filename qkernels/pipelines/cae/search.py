"""`cae search`: the indexed scans that are nearest to a query."""

from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import PipelineError
from . import index_folder, outputs
from .index_folder import Entry
from .nearest import Nearest
from .trained import Autoencoder

MOST_DRAWN = 32


class Match(NamedTuple):
    path: str
    distance: float
    columns: dict[str, str]


class Archive:
    """An index folder with its codes in memory. Scans that are added later are not seen."""

    def __init__(self, folder: str | Path, device: str = "cpu") -> None:
        self.folder = Path(expanduser(folder))
        index_folder.check(self.folder)
        self.coder = Autoencoder(self.folder / index_folder.MODEL, device)
        with index_folder.opened(self.folder) as database:
            self._ids, codes = database.codes(self.coder.code_size)
        if not len(codes):
            raise PipelineError(f"{self.folder} holds no scans: add some with `qkernels cae index`")
        self._nearest = Nearest(codes)

    def __len__(self) -> int:
        return len(self._ids)

    def nearest(self, code: np.ndarray, count: int = 5) -> list[Match]:
        """By Euclidean distance from a code, exactly, and nearest first."""
        return [Match(entry.path, distance, entry.columns) for entry, distance in self._found(code, count)]

    def search(
        self, scan: str | Path, count: int = 5, picture: str | Path | None = None, overwrite: bool = False
    ) -> list[Match]:
        """The same from a scan. `picture` names a PNG in which to draw the matches beside it."""
        write = None if picture is None else outputs.picture_writer(picture, overwrite)
        volume = self.coder.read(scan)
        found = self._found(self.coder.code(volume), count)
        if write:
            write(self._drawn(Path(scan).name, volume, found[:MOST_DRAWN]))
        return [Match(entry.path, distance, entry.columns) for entry, distance in found]

    def _found(self, code: np.ndarray, count: int) -> list[tuple[Entry, float]]:
        size = self.coder.code_size
        if np.shape(code) != (size,) or not np.isfinite(code).all():
            raise PipelineError(f"the code has shape {np.shape(code)}, but must be {size} finite numbers")
        if count < 1:
            raise PipelineError(f"the count is {count}, but it must be at least 1")
        rows, distances = self._nearest.find(code, count)
        with index_folder.opened(self.folder) as database:
            entries = [next(database.entries(id=number)) for number in self._ids[rows].tolist()]
        return list(zip(entries, distances.tolist(), strict=True))

    def _drawn(self, name: str, volume: np.ndarray, found: list[tuple[Entry, float]]) -> bytes:
        from . import views  # matplotlib would slow every search's start

        with index_folder.opened(self.folder) as database:
            slices = [database.slices(entry.digest, volume.shape) for entry, _ in found]
        captions = [
            [Path(entry.path).name, f"distance {distance:.4g}", *map(": ".join, entry.columns.items())]
            for entry, distance in found
        ]
        query = index_folder.slices_of(volume, self.coder.scale)
        return views.neighbours([query, *slices], [[name, "the query"], *captions])


def search(
    archive: str | Path,
    scan: str | Path,
    count: int = 5,
    picture: str | Path | None = None,
    overwrite: bool = False,
    device: str = "cpu",
) -> list[Match]:
    """One query. For several, load an `Archive` once."""
    return Archive(archive, device).search(scan, count, picture, overwrite)
