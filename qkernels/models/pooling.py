"""Average poolings that keep a channels-last tensor and its gradient channels-last."""

import torch.nn.functional as F
from torch import Tensor, nn


class GlobalAverage(nn.Module):
    """`(N, C, *size)` to `(N, C)`. The gradient of `nn.AdaptiveAvgPool2d(1)` is always channels-first."""

    is_global_average = True  # lets a FusedBlock begin the pooling

    def forward(self, x: Tensor) -> Tensor:
        if x.stride(1) == 1:
            return x.movedim(1, -1).flatten(1, -2).mean(1)
        return x.flatten(2).mean(2)


def _by_reduction(voxels: Tensor) -> Tensor:
    n, d, h, w, c = voxels.shape
    return voxels.reshape(n, d // 2, 2, h // 2, 2, w // 2, 2, c).mean((2, 4, 6))


def _by_planes(voxels: Tensor) -> Tensor:
    """Pools each slice, then pairs of slices. A CPU does this faster than the reduction."""
    n, d, h, w, c = voxels.shape
    slices = F.avg_pool2d(voxels.reshape(n * d, h, w, c).movedim(-1, 1), 2).movedim(1, -1)
    pairs = F.avg_pool2d(slices.reshape(n, d, h * w // 4, c).movedim(-1, 1), (2, 1)).movedim(1, -1)
    return pairs.unflatten(2, (h // 2, w // 2))


def halve(x: Tensor, by_reduction: bool) -> Tensor:
    voxels, (d, h, w) = x.movedim(1, -1), x.shape[2:]  # (N, D, H, W, C)
    if d % 2 or h % 2 or w % 2:
        voxels = voxels[:, : d - d % 2, : h - h % 2, : w - w % 2]
    return (_by_reduction if by_reduction else _by_planes)(voxels).movedim(-1, 1)


class Halve3d(nn.Module):
    """Equals `nn.AvgPool3d(2)`, whose result and gradient are always channels-first."""

    def forward(self, x: Tensor) -> Tensor:
        return halve(x, by_reduction=x.is_cuda)
