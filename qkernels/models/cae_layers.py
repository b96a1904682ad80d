"""The autoencoder's decoder layers. Each takes its encoder layer's weight, `(inputs, outputs, 3, 3, 3)`."""

import torch.nn.functional as F
from torch import Tensor


def tied_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A 3×3×3 convolution with the weight's channel axes swapped and each filter left as it is."""
    return F.conv3d(x, weight.transpose(0, 1), bias, padding=1)


def unpool_tied_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Equals `tied_conv(F.interpolate(x, scale_factor=2), weight, bias)`, without the repeated voxels."""
    return F.conv_transpose3d(x, _folded(weight), bias, stride=2, padding=1)


def _folded(weight: Tensor) -> Tensor:
    """Along each axis, a voxel and its repeat spread the taps (a, b, c) as (c, b + c, a + b, a)."""
    weight = weight.flip(2, 3, 4)
    for axis in range(3):
        weight = F.pad(weight, (0, 0) * axis + (0, 1)) + F.pad(weight, (0, 0) * axis + (1, 0))
    return weight
