"""The Q-CNN's first layer, which turns a volume into a quaternion image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from ..arguments import check_matching
from ..dispatch import autocast_inputs, is_eager


def _view(volume: Tensor, axis: int) -> Tensor:
    """(N, S, S, S) as (N, S, S²), with `axis` first. Only the middle axis needs a copy."""
    return volume.movedim(axis + 1, 1).flatten(2)


def _projections(volume: Tensor, weight: Tensor, bias: Tensor, outs: Sequence[Tensor | None]) -> list[Tensor]:
    matrices = weight.unsqueeze(1).expand(-1, volume.shape[0], -1, -1).unbind()
    axes = enumerate(zip(bias.unsqueeze(2).unbind(), matrices, outs, strict=True))
    return [torch.baddbmm(offsets, maps, _view(volume, axis), out=out) for axis, (offsets, maps, out) in axes]


def _image(volume: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Writes each projection into its place, where `torch.cat` would allocate and copy them all again."""
    batch, size = volume.shape[:2]
    output = volume.new_empty(batch, 4 * size, size, size)
    real, *imaginary = output.flatten(2).chunk(4, 1)
    real.zero_()
    _projections(volume, weight, bias, imaginary)
    return output


class _Image(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, volume: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(volume, weight)
        return _image(volume, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (volume, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        batch, size = volume.shape[:2]
        parts = grad.reshape(batch, 4 * size, size * size).chunk(4, 1)[1:]
        dx = dw = db = None
        if needs[0]:
            maps = weight.unsqueeze(1).expand(-1, batch, -1, -1)
            dx = torch.bmm(maps[0].mT, parts[0]).view(volume.shape)
            dx += torch.bmm(maps[1].mT, parts[1]).view(volume.shape).transpose(1, 2)
            dx += torch.bmm(parts[2].mT, maps[2]).view(volume.shape)
        if needs[1]:
            dw = torch.stack([torch.bmm(part, _view(volume, n).mT) for n, part in enumerate(parts)]).sum(1)
        if needs[2]:
            db = grad[:, size:].sum((0, 2, 3)).view(3, size)
        return dx, dw, db


class QConverter(nn.Module):
    """Projects a cube along each of its axes, giving the i, j and k parts of an image. The r part is zero.

    Each axis has its own trainable linear map of `size` voxels to `size` channels.

    Shapes:
        input: `(N, 1, size, size, size)`.
        output: `(N, 4 * size, size, size)`.
        weight: `(3, size, size)`, as (axis, channel, voxel).
        bias: `(3, size)`.

    >>> QConverter(28)(torch.rand(2, 1, 28, 28, 28)).shape
    torch.Size([2, 112, 28, 28])
    """

    def __init__(self, size: int, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"size={size!r} must be a positive integer: the side of the cubic volumes")
        self.size = size
        self.weight = nn.Parameter(torch.empty(3, size, size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(3, size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As three `nn.Linear(size, size)`."""
        for parameter in (self.weight, self.bias):
            nn.init.uniform_(parameter, -(self.size**-0.5), self.size**-0.5)

    def forward(self, input: Tensor) -> Tensor:
        size = self.size
        if input.shape[1:] != (1, size, size, size):
            raise ValueError(
                f"input has shape {tuple(input.shape)}, but QConverter({size}) takes "
                f"(N, 1, {size}, {size}, {size}): resize the volumes, or build it for their size"
            )
        volume, weight, bias = autocast_inputs(input.squeeze(1), self.weight, self.bias)
        check_matching(volume, weight=weight)
        if is_eager(volume, weight, bias):
            return (_Image.apply if torch.is_grad_enabled() else _image)(volume, weight, bias)
        parts = _projections(volume, weight, bias, [None] * 3)
        return torch.cat([torch.zeros_like(parts[0]), *parts], 1).unflatten(2, (size, size))

    def extra_repr(self) -> str:
        return str(self.size)
