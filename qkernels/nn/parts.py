"""Operations on the four blocks of a quaternion tensor. In each, `dim` is the axis that holds the blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..arguments import check_channels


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


def magnitude(input: Tensor, dim: int = 1) -> Tensor:
    """Each quaternion's length, so a quarter of the channels. Its gradient at zero is zero."""
    check_channels(f"input.shape[{dim}]", input.shape[dim])
    dim %= input.dim()
    return torch.linalg.vector_norm(input.unflatten(dim, (4, -1)), dim=dim)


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
