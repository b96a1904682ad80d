"""Max pooling that keeps whole quaternions. Average pooling needs no layer of its own."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..arguments import is_channels_last, wrong_axes
from .parts import squared_magnitude


def _pick(input: Tensor, indices: Tensor) -> Tensor:
    """All four parts at `indices`, `(N, C / 4, *size)`, in the input's layout."""
    values, places = input.flatten(2).unflatten(1, (4, -1)), indices.flatten(2).unsqueeze(1)
    places = places.expand(-1, 4, -1, -1)
    if is_channels_last(input):
        picked = values.movedim(3, 1).gather(1, places.movedim(3, 1))
        return picked.flatten(2).unflatten(1, indices.shape[2:]).movedim(-1, 1)
    return values.gather(3, places).flatten(1, 2).unflatten(2, indices.shape[2:])


def _pool(layer: Any, real: Callable[..., tuple[Tensor, Tensor]], dims: int, input: Tensor) -> Any:
    if input.dim() not in (dims + 1, dims + 2):
        raise wrong_axes(input, dims)
    batched = input if input.dim() == dims + 2 else input.unsqueeze(0)
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    indices = real(squared_magnitude(batched.detach(), 1), *window)[1]
    results = [_pick(batched, indices)]
    if layer.return_indices:
        results.append(torch.cat([indices] * 4, 1))
    if batched is not input:
        results = [result.squeeze(0) for result in results]
    return tuple(results) if layer.return_indices else results[0]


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
