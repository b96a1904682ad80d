"""Reads a user's `.npz` in MedMNIST's layout: `train_images`, `train_labels`, and so for `val` and `test`."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import PipelineError
from ..published import paper
from ..reading import preparation, scans
from ..reading.scan_formats import Unusable
from ..storage import store
from ..storage.data import Dataset, Split
from ..storage.sheets import Row
from . import preprocessing, splits

_KEPT_TYPES = (np.dtype(np.uint8), np.dtype(np.int16))  # small, always finite, and known to PyTorch


def load(path: Path, size: int | None = None, test: bool = True) -> Dataset:
    """Cubes keep their size unless one is given. Unless `test`, the test split is not even read."""
    with scans.blamed_on(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        names = ["train", "val", *["test"] * (test and "test_images" in arrays)]
        stored = {name: _split(arrays, name) for name in names}
        classes = np.unique(stored["train"][1])
        if len(classes) < 2:
            raise Unusable(f"train_labels holds only {classes.tolist()}, but must hold two classes or more")
        for name, (_, labels) in stored.items():
            # AUC is undefined for a class with no volume.
            if (found := np.unique(labels).tolist()) != classes.tolist():
                raise Unusable(f"{name}_labels holds {found}, but must hold each of {classes.tolist()} only")
    edges = set(stored["train"][0].shape[1:4])
    settings = preprocessing.for_arrays(size or (edges.pop() if len(edges) == 1 else paper.SIZE))
    if preprocessing.zero_is_value(stored["train"][0]):
        settings["zero_is_value"] = True
    parts, faults = [], list[str]()
    for name, (volumes, labels) in stored.items():
        prepared = _prepared(volumes, settings, f"{path}, {name}_images", faults)
        parts.append(Split(prepared, np.searchsorted(classes, labels).astype(np.int64)))
    if faults := faults or _repeats(path, dict(zip(stored, parts, strict=True))):
        raise preparation.refusal(faults)
    train, val, *rest = parts
    return Dataset(
        path.stem, tuple(map(str, classes)), False, train, val, next(iter(rest), None), preprocessing=settings
    )


def _repeats(path: Path, parts: dict[str, Split]) -> list[str]:
    rows = {
        name: [Row(path, f"{name}_images[{n}]", {}, path.name) for n in range(len(part))]
        for name, part in parts.items()
    }
    # In one type, since each split keeps its own.
    volumes = (volume.astype(np.float32) for part in parts.values() for volume in part.volumes)
    return splits.repeats(rows, list(map(store.digest, volumes)))


def _split(arrays: np.lib.npyio.NpzFile, name: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = f"{name}_images", f"{name}_labels"
    if missing := [key for key in (images, labels) if key not in arrays]:
        raise Unusable(
            f"has no {missing[0]}: save train_images, train_labels, val_images and val_labels, "
            "and optionally test_images and test_labels"
        )
    shape, label_shape = _shape(arrays, images), _shape(arrays, labels)
    try:
        scans.check_shape(shape[1:])
    except Unusable as error:
        raise Unusable(f"each of {images} {error}") from None
    if label_shape not in ((shape[0],), (shape[0], 1)):
        raise Unusable(f"{labels} has shape {label_shape}, but must hold one label for each of {shape[0]}")
    values = arrays[labels].reshape(-1)
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == values.round())).all():
            raise Unusable(f"{labels} holds fractions or NaN, but a label must be a whole number or text")
        values = values.astype(np.int64)
    volumes = arrays[images]
    if volumes.dtype.kind not in "buif":
        raise Unusable(f"{images} has type {volumes.dtype}, but each voxel must be one real number")
    return volumes, values.astype(str) if values.dtype.kind == "S" else values


def _shape(arrays: Any, key: str) -> tuple[int, ...]:
    """From the array's header, before its values are unpacked."""
    with arrays.zip.open(f"{key}.npy") as member:
        first = np.lib.format.read_magic(member) == (1, 0)
        shape, _, dtype = (
            np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        )(member)
    if dtype.hasobject:
        raise Unusable(f"{key} holds pickled objects, which could run code: save numbers or text")
    return shape


def _prepared(
    volumes: np.ndarray, settings: preprocessing.Settings, name: str, faults: list[str]
) -> np.ndarray:
    shape = settings["shape"]
    kept = list(volumes.shape[1:]) == shape and volumes.dtype in _KEPT_TYPES
    kept &= "zero_is_value" not in settings
    prepared = np.ascontiguousarray(volumes) if kept else np.empty((len(volumes), *shape), np.float32)
    for n, volume in enumerate(volumes):
        try:
            with scans.blamed_on(f"{name}[{n}]"):
                prepared[n] = preprocessing.from_array(volume, settings)
        except PipelineError as error:
            faults.append(str(error))
    return prepared
