"""The grids that scans are put on: each a shape, and an affine with its axes in RAS order."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from nibabel.orientations import inv_ornt_aff, io_orientation

Grid = tuple[tuple[int, ...], np.ndarray]

_EXTENT, _CORNER = np.array([160, 192, 160]), np.array([-80.0, -113.0, -74.0])  # in MNI millimetres


def prepared(voxel: int) -> Grid:
    """What `cae prepare` writes."""
    affine = np.diag([voxel, voxel, voxel, 1.0])
    affine[:3, 3] = _CORNER + voxel / 2
    return tuple((_EXTENT // voxel).tolist()), affine


def in_ras_order(shape: Sequence[int], affine: np.ndarray) -> Grid:
    """The same places, however a file orders them."""
    orientation = io_orientation(affine)
    turned = tuple(int(shape[axis]) for axis in orientation[:, 0].argsort())
    return turned, affine @ inv_ornt_aff(orientation, shape) + 0.0  # the sum leaves no negative zero


def commonest(grids: Sequence[Grid]) -> Grid:
    keys = [(shape, *affine.round(3).flat) for shape, affine in grids]
    return grids[keys.index(Counter(keys).most_common(1)[0][0])]
