"""The activation and the norm's statistics, for the convolution's epilogue and for the pass after cuDNN."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Moments(NamedTuple):
    """Each tile's statistics about its own mean, which lose nothing where the mean dwarfs the deviation."""

    tiles: Tensor  # float32 (channel, 2, tile): the mean, and the sum of squared deviations from it
    pixels: int  # of each tile but the last

    @classmethod
    def empty(cls, values: Tensor, pixels: int) -> "Moments":
        channels = values.shape[1]
        count = -(-values.numel() // (channels * pixels))
        return cls(values.new_empty((channels, 2, count), dtype=torch.float32), pixels)


@triton.jit
def activated(values: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """A comparison keeps a NaN, where `tl.maximum` would drop it."""
    if SLOPE == 0:
        values = tl.where(values < 0, 0.0, values)
    elif SLOPE != 1:
        values = tl.where(values < 0, values * SLOPE, values)
    return values


@triton.jit
def gated(gradient: tl.tensor, closed: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """The gradient before the activation. `closed` is `activated(...) <= 0`."""
    return tl.where(closed, 0.0 if SLOPE == 0 else gradient * SLOPE, gradient)


@triton.jit
def over_pixels(values: tl.tensor) -> tl.tensor:
    """Sums a tile of (channels, pixels) or of (strips, channels, lanes), and keeps its axes."""
    if len(values.shape) == 2:
        total = tl.sum(values, 1, keep_dims=True)
    else:
        total = tl.sum(tl.sum(values, 2, keep_dims=True), 0, keep_dims=True)
    return total


@triton.jit
def store_pair(
    partial: tl.tensor, pair: tl.tuple, tile: tl.tensor, tiles: tl.tensor, channel: tl.tensor, real: tl.tensor
) -> None:
    """Writes two values for each `real` channel into (channel, 2, tile)."""
    place = partial + channel * 2 * tiles + tile
    tl.store(place, pair[0], real)
    tl.store(place + tiles, pair[1], real)


@triton.jit
def store_moments(
    moments: tl.tensor,
    values: tl.tensor,
    counts: tl.tensor,
    first_pixel: tl.tensor,
    end: tl.tensor,
    channel: tl.tensor,
    real: tl.tensor,
    PIXELS: tl.constexpr,
) -> None:
    """One tile of `Moments`, of the values as they are stored. `counts` marks the pixels before `end`."""
    values = tl.where(counts, values.to(tl.float32), 0.0)
    mean = over_pixels(values) * (1 / tl.minimum(end - first_pixel, PIXELS).to(tl.float32))
    deviations = tl.where(counts, values - mean, 0.0)
    pair = (mean, over_pixels(deviations * deviations))
    store_pair(moments, pair, first_pixel // PIXELS, (end + (PIXELS - 1)) // PIXELS, channel, real)
