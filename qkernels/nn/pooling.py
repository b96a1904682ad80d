"""Max pooling that keeps whole quaternions. Average pooling needs no layer of its own."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..arguments import is_channels_last, wrong_axes
from .parts import squared_magnitude


def _pick(input: Tensor, indices: Tensor) -> Tensor:
    """All four parts at `indices`, `(N, C / 4, *size)`, in the input's layout."""
    batch, quaternions, *size = indices.shape
    values = input.reshape(batch, 4, quaternions, prod(input.shape[2:]))
    places = indices.reshape(batch, 1, quaternions, prod(size)).expand(-1, 4, -1, -1)
    if is_channels_last(input):
        picked = values.movedim(3, 1).gather(1, places.movedim(3, 1))
        return picked.reshape(batch, *size, 4 * quaternions).movedim(-1, 1)
    return values.gather(3, places).reshape(batch, 4 * quaternions, *size)


def _pool(layer: Any, real: Callable[..., tuple[Tensor, Tensor]], dims: int, input: Tensor) -> Any:
    if input.dim() == dims + 1:
        found = _pool(layer, real, dims, input.unsqueeze(0))
        return tuple(each.squeeze(0) for each in found) if layer.return_indices else found.squeeze(0)
    if input.dim() != dims + 2:
        raise wrong_axes(input, dims)
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    indices = real(squared_magnitude(input.detach(), 1), *window)[1]
    output = _pick(input, indices)
    return (output, torch.cat([indices] * 4, 1)) if layer.return_indices else output


class QMaxPool1d(nn.MaxPool1d):
    """`QMaxPool2d` for signals."""

    def forward(self, input: Tensor) -> Any:
        return _pool(self, F.max_pool1d_with_indices, 1, input)


class QMaxPool2d(nn.MaxPool2d):
    """Takes from each window the quaternion of the largest magnitude, with all four of its parts.

    The indices of `return_indices=True` have the output's shape, as `nn.MaxUnpool2d` needs.

    >>> QMaxPool2d(2)(torch.randn(2, 8, 6, 6)).shape
    torch.Size([2, 8, 3, 3])
    """

    def forward(self, input: Tensor) -> Any:
        return _pool(self, F.max_pool2d_with_indices, 2, input)


class QMaxPool3d(nn.MaxPool3d):
    """`QMaxPool2d` for volumes."""

    def forward(self, input: Tensor) -> Any:
        return _pool(self, F.max_pool3d_with_indices, 3, input)
