"""A sheet's scans, split, put on one grid and checked, ready for training."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..datasets import splits
from ..errors import PipelineError
from ..reading import preparation, scans
from ..storage import sheets, store
from ..storage.sheets import Row
from . import grids, guard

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


def load(name: str, listed: list[Row], seed: int, folder: Path, check: bool) -> Cohort:
    """The volumes wait in `folder` until `preparation.discard`. If `check`, each must pass the guard."""
    parts = splits.split(listed, seed)
    rows = [row for part in parts.values() for row in part]
    sides, start = {}, 0
    for side, part in parts.items():
        sides[side], start = slice(start, start + len(part)), start + len(part)

    shape, affine = _usual_grid(parts["train"])
    paths, places = [row.path for row in rows], [row.place for row in rows]

    def read(path: Path) -> np.ndarray:
        return scans.resample(scans.read(path), shape, affine).voxels

    volumes = preparation.prepare(paths, read, shape, np.float32, places, folder, affine.tolist())
    digests = list(map(digest, each_volume(volumes)))
    if repeats := splits.repeats(parts, digests):
        raise preparation.refusal(repeats)
    train = volumes[sides["train"]]
    learnt = guard.learn(each_volume(train))
    if check:
        _check_all(guard.Guard(learnt), volumes, rows)
    # The median, so that one scan's hot voxel does not darken them all.
    scale = float(np.median([volume.max() for volume in each_volume(train)]))

    given = [side for side, part in parts.items() for _ in part]
    cells = zip(paths, given, (row.subject for row in rows), digests, strict=True)
    split_sheet = sheets.as_csv(["path", "split", "subject", "digest"], cells)
    return Cohort(name, volumes, sides, affine, scale, learnt, split_sheet)


def _check_all(check: guard.Guard, volumes: np.ndarray, rows: list[Row]) -> None:
    pairs = zip(each_volume(volumes), (f"{row.place}: {row.typed}" for row in rows), strict=True)
    if faults := [str(fault) for fault in preparation.each(pairs, lambda pair: check.check(*pair)) if fault]:
        raise preparation.refusal(faults)


def _usual_grid(rows: list[Row]) -> grids.Grid:
    results = list(preparation.each(rows, lambda row: grids.in_ras_order(*scans.grid(row.path))))
    found = [result for result in results if not isinstance(result, PipelineError)]
    if not found:
        raise preparation.refusal([f"{row.place}: {error}" for row, error in zip(rows, results, strict=True)])
    shape, affine = grids.commonest(found)
    if min(shape) < _LEAST_EDGE:
        raise PipelineError(
            f"the scans have {' × '.join(map(str, shape))} voxels, but each edge needs at least "
            f"{_LEAST_EDGE}: run them through `qkernels cae prepare`"
        )
    return shape, affine
