"""Operations on the four blocks of a quaternion tensor. In each, `dim` is the axis that holds the blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import check_channels
from ..dispatch import is_eager


def widened(input: Tensor) -> Tensor:
    """The same values in float32 or better."""
    return input.to(torch.promote_types(input.dtype, torch.float32))


def split_parts(input: Tensor, dim: int, groups: int = 1) -> tuple[Tensor, ...]:
    """Views of the r, i, j and k blocks, each in `groups` pieces."""
    check_channels(f"input.shape[{dim}]", input.shape[dim], groups)
    return input.chunk(4 * groups, dim)


def cat(tensors: Sequence[Tensor], dim: int = 1) -> Tensor:
    """Joins quaternion channels part by part, where `torch.cat` would put one tensor's j among the i.

    >>> cat([torch.tensor([[1, 2, 3, 4]]), torch.tensor([[5, 6, 7, 8]])])
    tensor([[1, 5, 2, 6, 3, 7, 4, 8]])
    """
    parts = [split_parts(tensor, dim) for tensor in tensors]
    return torch.cat([blocks[part] for part in range(4) for blocks in parts], dim)


def chunk(input: Tensor, chunks: int, dim: int = 1) -> tuple[Tensor, ...]:
    """Splits the quaternion channels into equal shares: the inverse of `cat`."""
    pieces = split_parts(input, dim, chunks)
    return tuple(torch.cat(pieces[share::chunks], dim) for share in range(chunks))


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """`torch.channel_shuffle` on the quaternion channels of `(N, C, *size)`."""
    check_channels("input.shape[1]", input.shape[1], groups)
    return input.unflatten(1, (4, groups, -1)).transpose(2, 3).flatten(1, 3)


def real_part(input: Tensor, dim: int = 1) -> Tensor:
    """A view of the r block."""
    return split_parts(input, dim)[0]


def squared_magnitude(input: Tensor, dim: int) -> Tensor:
    """In float32 or better: in 16 bits the squares would overflow, or round different lengths into ties."""
    r, i, j, k = split_parts(widened(input), dim)
    return (r * r).addcmul(i, i).addcmul(j, j).addcmul(k, k)


class _Magnitude(torch.autograd.Function):
    """One pass backward. `torch.linalg.vector_norm` is many times slower on an outer axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        lengths = squared_magnitude(x, dim).sqrt_()
        ctx.save_for_backward(x, lengths)
        ctx.dim = dim % x.dim()
        return lengths

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, lengths), dim = ctx.saved_tensors, ctx.dim
        slopes = grad / lengths.masked_fill(lengths == 0, torch.inf)
        return (x.unflatten(dim, (4, -1)) * slopes.unsqueeze(dim)).reshape(x.shape), None


def magnitude(input: Tensor, dim: int = 1) -> Tensor:
    """Each quaternion's length, so a quarter of the channels. Its gradient at zero is zero."""
    if is_eager(input):
        lengths = _Magnitude.apply(input, dim)
    else:
        squares = squared_magnitude(input, dim)
        zero = squares == 0
        lengths = squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
    return lengths.to(input.dtype) if input.is_floating_point() else lengths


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
