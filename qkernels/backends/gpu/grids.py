"""Triton helpers that number the pixels of a dense tensor, before and after pooling."""

from dataclasses import dataclass
from math import prod

import triton
import triton.language as tl

from ...problem import Sizes
from .operands import divide


@dataclass(frozen=True)
class Grid:
    """What these helpers read of a kernel's spec."""

    channels: int
    channels_last: bool
    pool: Sizes

    @property
    def dims(self) -> int:
        return len(self.pool)

    @property
    def window(self) -> int:
        return prod(self.pool)


@triton.constexpr_function
def pool_window(spec: Grid, axis: int) -> int:
    return spec.pool[axis]


@triton.jit
def coordinates(index: tl.tensor, sizes: tl.tuple, DIMS: tl.constexpr) -> tl.tuple:
    """The coordinate on each axis, and then the sample."""
    found = ()
    for axis in tl.static_range(DIMS - 1, -1, -1):
        index, coordinate = divide(index, sizes[axis])
        found = (coordinate,) + found  # type: ignore[assignment]
    return found + (index,)


@triton.jit
def corner(at: tl.tuple, sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The place in its image of the first pixel in the window of a pooled one."""
    place = at[0] * pool_window(S, 0)
    for axis in tl.static_range(1, S.dims):
        place = place * sizes[axis] + at[axis] * pool_window(S, axis)
    return place


@triton.jit
def from_corner(index: tl.tensor, sizes: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """How far a window's pixel number `index` lies from its first."""
    distance, stride = 0, 1
    for axis in tl.static_range(S.dims - 1, -1, -1):
        distance += index % pool_window(S, axis) * stride
        index, stride = index // pool_window(S, axis), stride * sizes[axis]
    return distance


@triton.jit
def pooled_place(at: tl.tuple, pooled: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """The place in the pooled image of a pixel's window, and whether it has one."""
    place = at[0] // pool_window(S, 0)
    inside = place < pooled[0]
    for axis in tl.static_range(1, S.dims):
        place = place * pooled[axis] + at[axis] // pool_window(S, axis)
        inside &= at[axis] // pool_window(S, axis) < pooled[axis]
    return place, inside


@triton.jit
def area(sizes: tl.tuple, DIMS: tl.constexpr) -> tl.tensor:
    total = sizes[0]
    for axis in tl.static_range(1, DIMS):
        total *= sizes[axis]
    return total


@triton.jit
def offsets(
    sample: tl.tensor, place: tl.tensor, channel: tl.tensor, sizes: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    if S.channels_last:
        found = (sample * area(sizes, S.dims) + place) * S.channels + channel
    else:
        found = (sample * S.channels + channel) * area(sizes, S.dims) + place
    return found
