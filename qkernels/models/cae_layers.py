"""The autoencoder's decoder layers. Each takes its encoder layer's weight, `(inputs, outputs, 3, 3, 3)`."""

import torch.nn.functional as F
from torch import Tensor

from ..functional import qconv3d, qconv_transpose3d


def tied_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A 3×3×3 convolution with the weight's channel axes swapped and each filter left as it is."""
    return qconv3d(x, weight.transpose(0, 1), bias, padding=1, product="real")


def unpool_tied_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Equals `tied_conv(F.interpolate(x, scale_factor=2), weight, bias)`, without the repeated voxels."""
    if weight.shape[1] > 1:
        return qconv_transpose3d(x, folded_filters(weight), bias, stride=2, padding=1, product="real")
    # One output channel would leave the kernels' vectors almost empty.
    return shuffled_corners(qconv3d(x, corner_filters(weight), bias.expand(8), padding=1, product="real"))


def folded_filters(weight: Tensor) -> Tensor:
    """Along each axis, a voxel and its repeat spread the taps (a, b, c) as (c, b + c, a + b, a)."""
    weight = weight.flip(2, 3, 4)
    for axis in range(3):
        weight = F.pad(weight, (0, 0) * axis + (0, 1)) + F.pad(weight, (0, 0) * axis + (1, 0))
    return weight


def corner_filters(weight: Tensor) -> Tensor:
    """`(8, inputs, 2, 2, 2)`: the eight outputs round a corner of the input's grid, from the voxels there."""
    taps = folded_filters(weight).reshape(-1, 2, 2, 2, 2, 2, 2).flip(1, 3, 5)
    return taps.permute(2, 4, 6, 0, 1, 3, 5).flatten(0, 2)


def shuffled_corners(corners: Tensor) -> Tensor:
    """`(N, 8, D + 1, H + 1, W + 1)` to `(N, 1, 2 D, 2 H, 2 W)`."""
    shuffled = corners.unflatten(1, (2, 2, 2)).permute(0, 4, 1, 5, 2, 6, 3)
    voxels = shuffled.reshape(corners.shape[0], 1, *(2 * edge for edge in corners.shape[2:]))
    return voxels[..., 1:-1, 1:-1, 1:-1].contiguous()
