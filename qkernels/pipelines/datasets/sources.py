"""Whatever `train` is given, as a `Dataset`: a MedMNIST name, a CSV, a folder of classes or an `.npz`."""

from functools import partial
from itertools import accumulate, pairwise
from os.path import expanduser
from pathlib import Path

import numpy as np

from .. import medmnist_files, progress
from ..errors import PipelineError
from ..published import catalogue, paper
from ..reading import preparation, scan_formats, scans
from ..storage import sheets, store
from ..storage.data import Dataset, Split
from ..storage.sheets import Row
from . import class_folders, field_of_view, npz_files, preprocessing, splits

_NOT_SHEETS = (".xls", ".xlsx", ".ods", ".numbers")


def listed(source: str | Path, label: str | None = None) -> list[Row] | None:
    """The scans of a CSV or a folder of classes, unopened. None for a source of arrays."""
    path, named = _path(source), _is_name(source)
    if not named and not path.exists():
        raise PipelineError(
            f"{str(source)!r} is neither a file or folder nor a MedMNIST3D set: give a CSV, a folder of "
            f"classes, an .npz, or one of {', '.join(catalogue.SETS)}"
        )
    if named or path.is_dir() or path.suffix.lower() == ".npz":
        if label is not None:
            raise PipelineError(
                f"--label names a CSV's column, but {source} has its own classes: leave it out"
            )
        return class_folders.read(path) if path.is_dir() and not named else None
    if scan_formats.suffix(path) or path.suffix.lower() in _NOT_SHEETS:
        raise PipelineError(f"{source} is not a CSV: list the scans in a sheet, and save it as CSV UTF-8")
    return sheets.read(path, label or "label")


def load(
    source: str | Path,
    label: str | None = None,
    size: int | None = None,
    root: str | Path = catalogue.DEFAULT_ROOT,
    seed: int = 0,
    test: bool = True,
    folder: Path | None = None,
    rows: list[Row] | None = None,
) -> Dataset:
    """Checks every scan, and prepares it.

    Args:
        source: a MedMNIST3D name or a path. `./NAME` is always a path.
        label: a CSV's column of classes; "label" if None.
        size: the cubes' edge; if None, 64, or that of an `.npz`.
        root: the folder of MedMNIST's files.
        seed: for a split that the source does not give.
        test: if False, the test split is not even read.
        folder: where prepared scans stay for a second call, until `preparation.discard`.
        rows: what `listed` gave, if the caller has it.
    """
    if rows := rows or listed(source, label):
        return _from_rows(_path(source).resolve().stem, rows, size or paper.SIZE, seed, test, folder)
    if _is_name(source):
        return medmnist_files.load(str(source).lower(), size or paper.SIZE, root, test)
    return npz_files.load(_path(source), size, test)


def _path(source: str | Path) -> Path:
    return Path(expanduser(source)).absolute()


def _is_name(source: str | Path) -> bool:
    return isinstance(source, str) and source.lower() in catalogue.SETS


def _from_rows(name: str, rows: list[Row], size: int, seed: int, test: bool, folder: Path | None) -> Dataset:
    parts = splits.split(rows, seed)
    classes = tuple(sorted({row.label or "" for row in rows}))
    if len(classes) < 2:
        raise PipelineError(
            f"every scan is of class {classes[0]!r}, but training needs two classes or more: give a CSV "
            "whose --label column has them, or a folder with a subfolder for each"
        )
    counts = ", ".join(f"{len(part)} {side}" for side, part in parts.items())
    progress.say(f"Scans: {counts}. Classes: {', '.join(classes)}")
    used = [part for side, part in parts.items() if part and (test or side != "test")]
    ordered = [row for part in used for row in part]

    paths, places = [row.path for row in ordered], [row.place for row in ordered]

    grids = preparation.each([row.path for row in parts["train"]], scans.grid)
    boxes = [field_of_view.box(*grid) for grid in grids if not isinstance(grid, PipelineError)]
    if len(boxes) < len(parts["train"]):
        raise preparation.refusal(preparation.faults(paths, scans.read, places))
    settings = preprocessing.for_scans(size, boxes)
    if cropped := sum((box.extent > 1.001 * np.array(settings["field_mm"])).any() for box in boxes):
        progress.say(f"{cropped} training scans are far larger than most, and are cropped")
    prepare = partial(preprocessing.apply, settings)
    volumes = preparation.prepare(
        paths, prepare, settings["shape"], preprocessing.SCAN_TYPE, places, folder, settings
    )
    digests = [store.digest(volume) for piece in store.pieces(volumes) for volume in piece]
    if repeats := splits.repeats(parts, digests):
        if folder:
            preparation.discard(folder)
        raise preparation.refusal(repeats)
    labels = np.array([classes.index(row.label) for row in ordered], np.int64)
    ends = pairwise(accumulate(map(len, used), initial=0))
    train, val, *rest = (Split(volumes[start:end], labels[start:end]) for start, end in ends)
    return Dataset(name, classes, False, train, val, next(iter(rest), None), settings, splits.as_csv(parts))
