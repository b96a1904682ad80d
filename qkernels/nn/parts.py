"""Operations on the four blocks of a quaternion tensor. In each, `dim` is the axis that holds the blocks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..arguments import check_channels
from ..dispatch import is_eager, plain_apply

_SMALL = 2**14  # values, below which each operator's call costs more than its pass over memory


def widened(input: Tensor) -> Tensor:
    """The same values in float32 or better."""
    if input.dtype in (torch.float32, torch.float64):
        return input
    return input.to(torch.promote_types(input.dtype, torch.float32))


def _check_blocks(input: Tensor, dim: int, groups: int = 1) -> None:
    channels = input.size(dim)
    if type(groups) is not int or groups < 1 or not channels or channels % (4 * groups):
        check_channels(f"input.shape[{dim}]", channels, groups)


def _by_part(input: Tensor, dim: int) -> Tensor:
    """A view with `dim` split into (part, quaternion channel)."""
    try:
        return torch.unflatten(input, dim, (4, -1))
    except RuntimeError:  # checking first would slow a small call by a tenth
        _check_blocks(input, dim)
        raise


def cat(tensors: Iterable[Tensor], dim: int = 1) -> Tensor:
    """Joins quaternion channels part by part, where `torch.cat` would put one tensor's j among the i.

    >>> cat([torch.tensor([[1, 2, 3, 4]]), torch.tensor([[5, 6, 7, 8]])])
    tensor([[1, 5, 2, 6, 3, 7, 4, 8]])
    """
    if not (tensors := list(tensors)):
        raise ValueError("there are no tensors to join: give at least one")
    parts, dim = [_by_part(tensor, dim) for tensor in tensors], dim % tensors[0].dim()
    if tensors[0].is_contiguous():
        try:
            return torch.cat(parts, dim + 1).flatten(dim, dim + 1)
        except RuntimeError:
            pass  # the error below names the caller's axes
    blocks = [each.unbind(dim) for each in parts]  # a `cat` of these keeps channels-last
    return torch.cat([each[part] for part in range(4) for each in blocks], dim)


def chunk(input: Tensor, chunks: int, dim: int = 1) -> tuple[Tensor, ...]:
    """Splits the quaternion channels into equal shares: the inverse of `cat`."""
    _check_blocks(input, dim, chunks)
    dim %= input.dim()
    # Flattening a share copies it, unless it is one quaternion or all of them.
    if 4 < 4 * chunks < input.size(dim) and input.is_contiguous():
        shares = _by_part(input, dim).chunk(chunks, dim + 1)
        return tuple([share.flatten(dim, dim + 1) for share in shares])
    pieces = input.chunk(4 * chunks, dim)
    return tuple([torch.cat(pieces[share::chunks], dim) for share in range(chunks)])


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """`torch.channel_shuffle` on the quaternion channels of `(N, C, *size)`."""
    _check_blocks(input, 1, groups)
    return input.unflatten(1, (4, groups, -1)).transpose(2, 3).flatten(1, 3)


def real_part(input: Tensor, dim: int = 1) -> Tensor:
    """A view of the r block."""
    _check_blocks(input, dim)
    return input.narrow(dim, 0, input.shape[dim] // 4)


def squared_magnitude(input: Tensor, dim: int) -> Tensor:
    """In float32 or better: in 16 bits the squares would overflow, or round different lengths into ties."""
    r, i, j, k = _by_part(widened(input), dim).unbind(dim % input.dim())
    return (r * r).addcmul(i, i).addcmul(j, j).addcmul(k, k)


def _lengths(input: Tensor, dim: int) -> Tensor:
    if input.numel() >= _SMALL:
        return squared_magnitude(input, dim).sqrt_()
    parts = _by_part(widened(input), dim)
    return parts.mul(parts).sum(dim % input.dim()).sqrt_()


class _Magnitude(torch.autograd.Function):
    """One pass backward. `torch.linalg.vector_norm` is many times slower on an outer axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        lengths = _lengths(x, dim)
        ctx.save_for_backward(x, lengths)
        ctx.dim = dim % x.dim()
        return lengths

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, lengths), dim = ctx.saved_tensors, ctx.dim
        slopes = grad / torch.threshold(lengths, 0, torch.inf)
        return (_by_part(x, dim) * slopes.unsqueeze(dim)).reshape(x.shape), None


_apply_magnitude = plain_apply(_Magnitude)


def magnitude(input: Tensor, dim: int = 1) -> Tensor:
    """Each quaternion's length, so a quarter of the channels. Its gradient at zero is zero."""
    if not is_eager(input):
        squares = squared_magnitude(input, dim)
        zero = squares == 0
        lengths = squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
    elif input.requires_grad and torch.is_grad_enabled():
        lengths = _apply_magnitude(input, dim)
    else:
        lengths = _lengths(input, dim)
    return lengths.to(input.dtype) if lengths.dtype != input.dtype and input.is_floating_point() else lengths


def from_rgb(image: Tensor, dim: int = 1) -> Tensor:
    """Three colour channels as one pure quaternion, `0 + R i + G j + B k`."""
    if image.shape[dim] != 3:
        raise ValueError(
            f"image has shape {tuple(image.shape)}, but axis {dim} must hold 3 colours: "
            "give the colour axis as dim"
        )
    return torch.nn.functional.pad(image, (0, 0) * (image.dim() - 1 - dim % image.dim()) + (1, 0))


def to_rgb(input: Tensor, dim: int = 1) -> Tensor:
    """A view of one quaternion channel's i, j and k parts: the inverse of `from_rgb`."""
    if input.shape[dim] != 4:
        raise ValueError(
            f"input has shape {tuple(input.shape)}, but axis {dim} must hold one quaternion: "
            "end the network with 4 channels, or give their axis as dim"
        )
    return input.narrow(dim, 1, 3)
