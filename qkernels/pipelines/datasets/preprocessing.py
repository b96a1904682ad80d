"""From a scan to a classifier's cube of voxels. `run.json` stores the settings for `predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import PipelineError
from ..inference import NORMALISATION
from ..reading import scans
from ..reading.scan_formats import Unusable
from . import field_of_view

Settings = dict[str, Any]
SCAN_TYPE = np.int16
_AIR = (-1100, -900)  # Hounsfield units
_OPTIONAL = ("centre_mm", "zero_is_value")


def for_arrays(size: int) -> Settings:
    return {"input": "array", "shape": [size] * 3, "normalisation": NORMALISATION}


def for_scans(size: int, boxes: Sequence[field_of_view.Box]) -> Settings:
    return for_arrays(size) | {"input": "scan"} | field_of_view.learnt(boxes)


def zero_is_value(volumes: np.ndarray) -> bool:
    """Whether `(N, D, H, W)` are signed, with a background other than zero. In CT, zero is water."""
    zeros = (np.mean(np.nan_to_num(_faces(volume)) == 0) for volume in volumes)
    return bool(np.fmin.reduce(volumes, axis=None) < 0 and sum(zeros) < len(volumes) / 2)


def checked(settings: Settings) -> Settings:
    """A run's settings. A `KeyError` means that they are damaged."""
    if (kind := settings["input"]) not in ("array", "scan"):
        raise PipelineError(f"the run's input is {kind!r}, not 'array' or 'scan': upgrade qkernels")
    needed = ("input", "shape", "normalisation", *["field_mm"] * (kind == "scan"))
    return {key: settings[key] for key in (*needed, *filter(settings.__contains__, _OPTIONAL))}


def apply(settings: Settings, source: Path | np.ndarray) -> np.ndarray:
    """The volume as training stores it, before it is normalised."""
    name = source if isinstance(source, Path) else "the array"
    if isinstance(source, np.ndarray) or source.suffix.lower() == ".npy":
        with scans.blamed_on(name):
            if settings["input"] == "scan":
                raise Unusable("has no voxel size or orientation, which this run needs: give a scan's file")
            array = np.load(source, mmap_mode="r") if isinstance(source, Path) else source
            return from_array(array, settings)
    scan = scans.read(source)
    with scans.blamed_on(name):
        if settings["input"] == "scan":
            return _in_field(scan, settings)
        from nibabel import orientations

        in_ras_order = orientations.apply_orientation(scan.voxels, orientations.io_orientation(scan.affine))
        return from_array(in_ras_order, settings)


def from_array(array: np.ndarray, settings: Settings) -> np.ndarray:
    """Checked, in float32, and stretched to the run's shape if it has another."""
    scans.check_shape(array.shape)
    voxels = scans.checked_voxels(np.asarray(array).reshape(array.shape[:3]))
    if voxels.shape != tuple(settings["shape"]):
        voxels = _stretched(voxels, settings["shape"])
    if settings.get("zero_is_value"):  # the z-score passes over exact zeros
        return np.where(voxels == 0, 1e-7 * np.ptp(voxels), voxels).astype(np.float32, copy=False)
    return voxels


def _stretched(voxels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    grid = _grid(shape, *field_of_view.box(voxels.shape, np.eye(4)))
    stretched = scans.resample(scans.Scan(voxels, np.eye(4)), shape, grid, None).voxels
    low, high = voxels.min(), voxels.max()
    if ((voxels == low) | (voxels == high)).all():  # a mask stays one, for it is normalised differently
        return np.where(stretched > (low + high) / 2, high, low)
    return stretched


def _grid(shape: Sequence[int], centre: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """The affine of `shape` voxels that fill a box."""
    spacing = np.divide(extent, shape)
    affine = np.diag([*spacing, 1])
    affine[:3, 3] = centre - spacing * (np.array(shape) - 1) / 2
    return affine


def _faces(voxels: np.ndarray) -> np.ndarray:
    return np.concatenate([voxels.swapaxes(0, axis)[end].ravel() for axis in range(3) for end in (0, -1)])


def _unpadded(voxels: np.ndarray) -> np.ndarray:
    """CT scanners fill the corners outside their circle with one value of their own, such as -3024."""
    if (low := voxels.min()) >= _AIR[0]:
        return voxels
    air = voxels.min(where=voxels > low, initial=np.inf)
    is_ct = _AIR[0] <= air <= _AIR[1] and voxels.max() > air
    return np.maximum(voxels, air) if is_ct else voxels


def _in_field(scan: scans.Scan, settings: Settings) -> np.ndarray:
    shape, field = settings["shape"], settings["field_mm"]
    scan = scan._replace(voxels=_unpadded(scan.voxels))
    background = float(np.median(_faces(scan.voxels)))  # 0 round a masked brain, air in CT
    grid = _grid(shape, field_of_view.centre(scan, background, settings), field)
    voxels = scans.resample(scan, shape, grid, background).voxels.astype(float)
    low, high = voxels.min(), voxels.max()
    if high - low <= 1e-5 * max(abs(low), abs(high)):
        box = " × ".join(f"{edge:g}" for edge in field)
        raise Unusable(f"shows nothing in the run's field of {box} mm: check its voxel size")
    # From 1, so that the z-score takes every voxel. Leaving zeros out would punch holes in CT's water, and
    # tell a background of 0 from the same one stored as 0.0001.
    return (1 + (voxels - low) * ((np.iinfo(SCAN_TYPE).max - 1) / (high - low))).round().astype(SCAN_TYPE)
