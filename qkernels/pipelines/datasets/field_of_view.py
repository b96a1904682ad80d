"""The box that a classifier sees: its size, learnt from the training scans, and its place in each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..reading.scans import Scan

_WIDEST = 1.5  # times the median extent: one whole-body scan among heads must not cost them their detail
_OVERHANG = 0.1  # of the field: how far a scan in the training scans' space may stick out
_FAINTEST = 0.01  # of the range of values: what is nearer to the background is no content


class Box(NamedTuple):
    """In millimetres, from left to right, back to front and bottom to top."""

    centre: np.ndarray
    extent: np.ndarray


def box(shape: Sequence[int], affine: np.ndarray, first: Sequence[int] = (0, 0, 0)) -> Box:
    """Round a block of voxels."""
    return Box(affine[:3] @ [*np.add(first, (np.array(shape) - 1) / 2), 1], np.abs(affine[:3, :3]) @ shape)


def learnt(boxes: Sequence[Box]) -> dict[str, Any]:
    """`field_mm` holds the scans, so that a millimetre is the same in all. Aligned ones give `centre_mm`."""
    centres, extents = map(np.array, zip(*boxes, strict=True))
    field = np.minimum(extents.max(0), _WIDEST * np.median(extents, axis=0))
    settings = {"field_mm": [float(f"{edge:.5g}") for edge in field]}
    if (np.ptp(centres, axis=0) < 1e-3 * field).all():
        settings["centre_mm"] = np.median(centres, axis=0).round(3).tolist()
    return settings


def centre(scan: Scan, background: float, settings: dict[str, Any]) -> np.ndarray:
    """Where the field lies in a scan.

    It is not simply centred on the content, whose place can be what tells the classes apart.
    """
    field, whole = np.array(settings["field_mm"]), box(scan.voxels.shape, scan.affine)
    if np.allclose(whole.extent, field, rtol=1e-3):  # it needs no origin, which Analyze does not keep
        return whole.centre
    content = _content(scan, background)
    room = np.abs(field - content.extent) / 2  # within which the larger of the two holds the smaller
    if "centre_mm" in settings and _has_origin(scan):
        usual = np.array(settings["centre_mm"])
        if (np.abs(usual - content.centre) <= room + _OVERHANG * field).all():
            return usual
    return whole.centre.clip(content.centre - room, content.centre + room)


def _has_origin(scan: Scan) -> bool:
    """An array that was saved with no place in space has a corner voxel at zero."""
    zero = np.linalg.inv(scan.affine)[:3, 3]
    return bool(np.minimum(np.abs(zero), np.abs(zero + 1 - scan.voxels.shape)).max() > 1e-3)


def _content(scan: Scan, background: float) -> Box:
    faint = _FAINTEST * np.ptp(scan.voxels)
    shown = (scan.voxels > background + faint) | (scan.voxels < background - faint)
    planes = [np.flatnonzero(shown.any(others)) for others in ((1, 2), (0, 2), (0, 1))]
    return box([int(np.ptp(used)) + 1 for used in planes], scan.affine, [used[0] for used in planes])
