"""From a scan to a classifier's cube of voxels. `run.json` stores the settings for `predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import scans
from .errors import PipelineError
from .inference import NORMALISATION
from .scan_formats import Unusable

Settings = dict[str, Any]
SCAN_TYPE = np.int16
_WIDEST = 1.5  # times the median extent: one whole-body scan among heads must not cost them their detail


def for_arrays(size: int) -> Settings:
    return {"input": "array", "shape": [size] * 3, "normalisation": NORMALISATION}


def for_scans(size: int, extents: Sequence[np.ndarray]) -> Settings:
    """The field is the box that holds the training scans, so that a millimetre is the same in all."""
    field = np.minimum(np.max(extents, axis=0), _WIDEST * np.median(extents, axis=0))
    return for_arrays(size) | {"input": "scan", "field_mm": [float(f"{edge:.5g}") for edge in field]}


def extent(path: Path) -> np.ndarray:
    """Millimetres from left to right, back to front and bottom to top."""
    shape, affine = scans.grid(path)
    return np.abs(affine[:3, :3]) @ shape


def checked(settings: Settings) -> Settings:
    """A run's settings. A `KeyError` means that they are damaged."""
    if (kind := settings["input"]) not in ("array", "scan"):
        raise PipelineError(f"the run's input is {kind!r}, not 'array' or 'scan': upgrade qkernels")
    return {
        key: settings[key] for key in ("input", "shape", "normalisation", *["field_mm"] * (kind == "scan"))
    }


def apply(settings: Settings, source: Path | np.ndarray) -> np.ndarray:
    """The volume as training stores it, before it is normalised."""
    name = source if isinstance(source, Path) else "the array"
    if isinstance(source, np.ndarray) or source.suffix.lower() == ".npy":
        with scans.blamed_on(name):
            if settings["input"] == "scan":
                raise Unusable("has no voxel size or orientation, which this run needs: give a scan's file")
            array = np.load(source, mmap_mode="r") if isinstance(source, Path) else source
            return from_array(array, settings["shape"])
    scan = scans.read(source)
    with scans.blamed_on(name):
        if settings["input"] == "scan":
            return _in_field(scan, settings["shape"], settings["field_mm"])
        from nibabel import orientations

        in_ras_order = orientations.apply_orientation(scan.voxels, orientations.io_orientation(scan.affine))
        return from_array(in_ras_order, settings["shape"])


def from_array(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Checked, in float32, and stretched to `shape` if it has another."""
    scans.check_shape(array.shape)
    voxels = scans.checked_voxels(np.asarray(array).reshape(array.shape[:3]))
    if voxels.shape == tuple(shape):
        return voxels
    scan = scans.Scan(voxels, np.eye(4))
    stretched = scans.resample(scan, shape, _centred_grid(scan, shape, voxels.shape), None).voxels
    low, high = voxels.min(), voxels.max()
    if ((voxels == low) | (voxels == high)).all():  # a mask stays one, for it is normalised differently
        return np.where(stretched > (low + high) / 2, high, low)
    return stretched


def _centred_grid(scan: scans.Scan, shape: Sequence[int], field: Sequence[float]) -> np.ndarray:
    """The affine of `shape` voxels that fill a box of size `field` about the scan's centre."""
    centre = scan.affine[:3] @ [*(np.array(scan.voxels.shape) - 1) / 2, 1]
    spacing = np.divide(field, shape)
    affine = np.diag([*spacing, 1])
    affine[:3, 3] = centre - spacing * (np.array(shape) - 1) / 2
    return affine


def _in_field(scan: scans.Scan, shape: Sequence[int], field: Sequence[float]) -> np.ndarray:
    faces = [scan.voxels.swapaxes(0, axis)[end].ravel() for axis in range(3) for end in (0, -1)]
    background = float(np.median(np.concatenate(faces)))  # 0 round a masked brain, air in CT
    voxels = scans.resample(scan, shape, _centred_grid(scan, shape, field), background).voxels.astype(float)
    low, high = voxels.min(), voxels.max()
    if high - low <= 1e-5 * max(abs(low), abs(high)):
        box = " × ".join(f"{edge:g}" for edge in field)
        raise Unusable(f"shows nothing in the run's field, {box} mm about its centre: check its voxel size")
    # From 1, so that the z-score takes every voxel. Leaving zeros out would punch holes in CT's water, and
    # tell a background of 0 from the same one stored as 0.0001.
    return (1 + (voxels - low) * ((np.iinfo(SCAN_TYPE).max - 1) / (high - low))).round().astype(SCAN_TYPE)
