"""Smooth fields over a volume, held at coarse nodes, and the warp that a field of displacements makes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Lattice = tuple[slice, ...]  # the voxels to compute, along each axis
EVERY_VOXEL: Lattice = (slice(None),) * 3


def spline_weights(edge: int, spacing: int) -> Tensor:
    """`(edge, nodes)`: cubic B-splines on nodes that are `spacing` voxels apart, centred on the axis."""
    nodes = -(-edge // spacing) + 1
    voxels = (torch.arange(edge) - (edge - 1) / 2) / spacing
    gaps = (voxels[:, None] - (torch.arange(nodes) - (nodes - 1) / 2)).abs()
    weights = (2 - gaps).clamp(min=0) ** 3 - 4 * (1 - gaps).clamp(min=0) ** 3
    return weights / weights.sum(1, keepdim=True)


def along_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiplies each of the last three axes by its own matrix, `(new length, old length)`."""
    values = matrices[1] @ (values @ matrices[2].T)
    return (matrices[0] @ values.flatten(-2)).unflatten(-1, values.shape[-2:])


def sample(volume: Tensor, places: Tensor) -> Tensor:
    """A `(D, H, W)` volume at `places`, `(N, 3, d, h, w)` in voxel indices. Trilinear, and 0 outside."""
    axes = [(places[:, axis] + 0.5) * (2 / volume.shape[axis]) - 1 for axis in (2, 1, 0)]
    volumes = volume.expand(len(places), 1, *volume.shape)
    return F.grid_sample(volumes, torch.stack(axes, -1), align_corners=False)[:, 0]


def voxel_indices(shape: Sequence[int], lattice: Lattice = EVERY_VOXEL, like: Tensor | None = None) -> Tensor:
    """`(3, d, h, w)`, with the type and device of `like`."""
    axes = [torch.arange(edge)[part].float() for edge, part in zip(shape, lattice, strict=True)]
    return torch.stack(
        torch.meshgrid(*(axis if like is None else axis.to(like) for axis in axes), indexing="ij")
    )
