"""A sheet's scans, split, put on one grid and checked, ready for training."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..datasets import splits
from ..errors import PipelineError
from ..reading import preparation, scans
from ..storage import sheets, store
from ..storage.sheets import Row
from . import guard
from .trained import on_grid

SPLIT_SHEET = "split.csv"
_LEAST_EDGE = 8


class Cohort(NamedTuple):
    name: str
    volumes: np.ndarray  # (N, D, H, W) in the files' units: training, validation, then test
    sides: dict[str, slice]  # each split's place in `volumes`
    affine: np.ndarray
    scale: float
    guard: dict[str, Any]
    split_sheet: str

    def split(self, name: str) -> np.ndarray:
        return self.volumes[self.sides[name]]


def each_volume(volumes: np.ndarray) -> Iterator[np.ndarray]:
    for piece in store.pieces(volumes):
        yield from piece


def digest(volume: np.ndarray) -> str:
    """Knows a scan again under another name. The letter keeps a spreadsheet from reading a number."""
    return f"v{store.digest(volume)}"


def load(sheet: str | Path, seed: int = 0, folder: Path | None = None) -> Cohort:
    """The volumes wait in `folder` until `preparation.discard`, or else in a temporary file."""
    parts = splits.split(sheets.read(sheet), seed)
    rows = [row for part in parts.values() for row in part]
    sides, start = {}, 0
    for name, part in parts.items():
        sides[name], start = slice(start, start + len(part)), start + len(part)

    shape, affine = _usual_grid(parts["train"])
    paths, places = [row.path for row in rows], [row.place for row in rows]
    volumes = preparation.prepare(
        paths, lambda path: on_grid(path, shape, affine), shape, np.float32, places, folder, affine.tolist()
    )
    digests = list(map(digest, each_volume(volumes)))
    if repeats := splits.repeats(parts, digests):
        raise preparation.refusal(repeats)
    train = volumes[sides["train"]]
    learnt = guard.learn(each_volume(train))
    guard.check_all(learnt, each_volume(volumes), (f"{row.place}: {row.typed}" for row in rows))
    # The median, so that one scan's hot voxel does not darken them all.
    scale = float(np.median([volume.max() for volume in each_volume(train)]))

    names = [name for name, part in parts.items() for _ in part]
    cells = zip(paths, names, (row.subject for row in rows), digests, strict=True)
    split_sheet = sheets.as_csv(["path", "split", "subject", "digest"], cells)
    return Cohort(Path(sheet).name, volumes, sides, affine, scale, learnt, split_sheet)


def _usual_grid(rows: list[Row]) -> tuple[tuple[int, ...], np.ndarray]:
    """The commonest grid, with its axes in RAS order."""
    results = list(preparation.each([row.path for row in rows], _ras_grid))
    grids = [result for result in results if not isinstance(result, PipelineError)]
    if not grids:
        raise preparation.refusal([f"{row.place}: {error}" for row, error in zip(rows, results, strict=True)])
    keys = [(shape, *affine.round(3).flat) for shape, affine in grids]
    shape, affine = grids[keys.index(Counter(keys).most_common(1)[0][0])]
    if min(shape) < _LEAST_EDGE:
        raise PipelineError(
            f"the scans have {' × '.join(map(str, shape))} voxels, but each edge needs at least "
            f"{_LEAST_EDGE}: run them through `qkernels cae prepare`"
        )
    return shape, affine


def _ras_grid(path: Path) -> tuple[tuple[int, ...], np.ndarray]:
    from nibabel.orientations import inv_ornt_aff, io_orientation

    shape, affine = scans.grid(path)
    orientation = io_orientation(affine)
    turned = tuple(int(shape[axis]) for axis in orientation[:, 0].argsort())
    return turned, affine @ inv_ornt_aff(orientation, shape) + 0.0  # the sum leaves no negative zero
