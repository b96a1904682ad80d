"""A fused block's passes over its activations: norm, dropout and pooling, forward and backward.

`backends/blocks.py` has the formulas. Tensors are dense and aligned. A program takes a tile of
(strips, channels, lanes), where a strip is a few neighbouring pixels of a row:
one wide load, and whole windows.
"""

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...problem import Sizes
from .. import blocks
from .epilogue import activated, gated, over_pixels, store_moments, store_pair
from .grids import Grid, area, coordinates, corner, from_corner, offsets, pooled_place
from .launch import ALIGNMENT, INT32_ROOM, Launch
from .specs import Epilogue

_SPREAD, _FIRST, _SECOND = map(tl.constexpr, (blocks.SPREAD, blocks.FIRST_FACTOR, blocks.SECOND_FACTOR))
_THREADS = 128
_SMALL_IMAGE = 64  # pixels; a tile of such images takes more channels, or a small batch would not fill it
_ALIGNED = (True, False, False, True, True)


@dataclass(frozen=True)
class _Spec(Grid):
    lanes: int
    ragged: bool  # rows end inside a strip, so strips are not aligned
    tile_strips: int
    tile_channels: int
    wide: bool
    slope: float = 1.0
    dropout: bool = False
    has_table: bool = False  # the bias, the affine or the slopes
    moments: bool = False

    @property
    def window_width(self) -> int:
        return self.pool[-1]

    @property
    def pooled_lanes(self) -> int:
        return self.lanes // self.pool[-1]

    @property
    def channel_tiles(self) -> int:
        return -(-self.channels // self.tile_channels)


@triton.jit
def _tile(S: tl.constexpr) -> tl.tuple:
    """This program's number along the strips, its strips as a column, and its channels as a row."""
    program = tl.program_id(0).to(tl.int64 if S.wide else tl.int32)
    tile = program // S.channel_tiles
    strip = tile * S.tile_strips + tl.arange(0, S.tile_strips)
    channel = program % S.channel_tiles * S.tile_channels + tl.arange(0, S.tile_channels)
    return tile, strip[:, None], channel[None, :]


@triton.jit
def _lanes(start: tl.tensor, LANES: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The offsets of whole strips, from those of their first pixels."""
    if S.channels_last:
        found = start[:, :, None] + tl.arange(0, LANES) * S.channels
    elif S.ragged:
        found = start[:, :, None] + tl.arange(0, LANES)
    else:
        found = (start // LANES * LANES)[:, :, None] + tl.arange(
            0, LANES
        )  # written so as to show its alignment
    return found


@triton.jit
def _row(table: tl.tensor, ROW: tl.constexpr, channel: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """One value for each channel. Those past the last repeat it, and nothing of them is stored."""
    return tl.load(table + ROW * S.channels + tl.minimum(channel, S.channels - 1))[:, :, None]


@triton.jit
def _survivors(first_pixel: tl.tensor, key: tl.tensor, threshold: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`Block.survivors`, as factors: a product keeps a NaN, as the stock layer does."""
    pixel = (first_pixel[:, :, None] + tl.arange(0, S.lanes)).to(tl.uint32)
    bits = tl.mul(pixel, _SPREAD, sanitize_overflow=False) ^ key.to(tl.uint32, bitcast=True)
    bits = tl.mul(bits ^ (bits >> 16), _FIRST, sanitize_overflow=False)
    bits = tl.mul(bits ^ (bits >> 15), _SECOND, sanitize_overflow=False)
    return tl.where((bits >> 8).to(tl.int32) >= threshold, 1.0, 0.0)


@triton.jit
def _activate(
    tensor: tl.tensor, bias: tl.tensor, moments: tl.tensor, sizes: tl.tuple, end: tl.tensor, S: tl.constexpr
) -> None:
    """The convolution's epilogue, in place. The image is one row, and `end` counts the batch's pixels."""
    PIXELS: tl.constexpr = S.tile_strips * S.lanes
    tile, strip, channel = _tile(S)
    pixel = strip * S.lanes
    place, sample = coordinates(pixel, sizes, 1)
    pointers = tensor + _lanes(offsets(sample, place, channel, sizes, S), S.lanes, S)
    valid = ((pixel < end) & (channel < S.channels))[:, :, None]
    values = tl.load(pointers, valid, 0.0).to(tl.float32)
    if S.has_table:
        values += _row(bias, 0, channel, S).to(tl.float32)
    stored = activated(values, S.slope).to(tensor.dtype.element_ty)
    if S.has_table or S.slope != 1:
        tl.store(pointers, stored, valid)
    if S.moments:
        each = channel[:, :, None]
        store_moments(
            moments, stored, (pixel < end)[:, :, None], tile * PIXELS, end, each, each < S.channels, PIXELS
        )


@triton.jit
def _by_window(values: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.window_width > 1:
        values = tl.sum(
            tl.reshape(values, (S.tile_strips, S.tile_channels, S.pooled_lanes, S.window_width)), 3
        )
    return values


@triton.jit
def _windows(source: tl.tuple, SCALED: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """For a tile of pooled pixels, which `end` counts: each window's sum of the values that survive, centred
    or also `SCALED` and shifted; their number; and the pooled pixels' offsets and validity."""
    kept, affine, keys, sizes, pooled, threshold, end = source
    _, strip, channel = _tile(S)
    at = coordinates(strip * S.pooled_lanes, pooled, S.dims)
    sample, first = at[S.dims], corner(at, sizes, S)
    valid = ((strip * S.pooled_lanes < end) & (channel < S.channels))[:, :, None]
    total = tl.zeros((S.tile_strips, S.tile_channels, S.lanes), tl.float32)
    count = tl.zeros_like(total)
    for row in tl.range(0, S.window, S.window_width):
        place = first + from_corner(row, sizes, S)
        pointers = kept + _lanes(offsets(sample, place, channel, sizes, S), S.lanes, S)
        values = tl.load(pointers, valid, 0.0).to(tl.float32)
        if S.has_table:
            values -= _row(affine, 0, channel, S)
            if SCALED:
                values = values * _row(affine, 1, channel, S) + _row(affine, 2, channel, S)
        if S.dropout:
            survives = _survivors(
                sample * area(sizes, S.dims) + place, _row(keys, 0, channel, S), threshold, S
            )
            values *= survives
            # Unless the count depends on the values, Triton lays it out apart and computes the hash twice.
            count += tl.where(values != 0, 1.0, survives)
        total += values
    start = offsets(sample, strip * S.pooled_lanes - sample * area(pooled, S.dims), channel, pooled, S)
    count = _by_window(count, S) if S.dropout else tl.full((1, 1, 1), S.window, tl.float32)
    return _by_window(total, S), count, _lanes(start, S.pooled_lanes, S), valid


@triton.jit
def _finish(
    kept: tl.tensor,
    affine: tl.tensor,
    keys: tl.tensor,
    result: tl.tensor,
    sizes: tl.tuple,
    pooled: tl.tuple,
    threshold: tl.tensor,
    factor: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
) -> None:
    total, _, offset, valid = _windows((kept, affine, keys, sizes, pooled, threshold, end), True, S)
    tl.store(result + offset, total * factor, valid)


@triton.jit
def _sums(
    kept: tl.tensor,
    affine: tl.tensor,
    keys: tl.tensor,
    dy: tl.tensor,
    partial: tl.tensor,
    sizes: tl.tuple,
    pooled: tl.tuple,
    threshold: tl.tensor,
    factor: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes (channel, 2, tile). A window's pixels share their gradient, so they are summed first."""
    total, count, offset, valid = _windows((kept, affine, keys, sizes, pooled, threshold, end), False, S)
    g = tl.load(dy + offset, valid, 0.0).to(tl.float32)
    pair = (over_pixels(g * count) * factor, over_pixels(g * total) * factor)
    tile, _, channel = _tile(S)
    each = channel[:, :, None]
    store_pair(partial, pair, tile, tl.num_programs(0) // S.channel_tiles, each, each < S.channels)


@triton.jit
def _gradient(
    kept: tl.tensor,
    slopes: tl.tensor,
    keys: tl.tensor,
    dy: tl.tensor,
    dz: tl.tensor,
    sizes: tl.tuple,
    pooled: tl.tuple,
    threshold: tl.tensor,
    factor: tl.tensor,
    grid: tl.tuple,
    strips: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Strips are those of `dz`, and `grid` is an image's size in them."""
    _, strip, channel = _tile(S)
    cell = coordinates(strip, grid, S.dims)
    at, sample = cell[: S.dims - 1] + (cell[S.dims - 1] * S.lanes,), cell[S.dims]
    valid = (strip < strips) & (channel < S.channels)
    window, inside = pooled_place(at, pooled, S)
    pointers = dy + _lanes(offsets(sample, window, channel, pooled, S), S.pooled_lanes, S)
    g = tl.load(pointers, (valid & inside)[:, :, None], 0.0).to(tl.float32) * factor
    if S.window_width > 1:
        g = tl.broadcast_to(
            g[:, :, :, None], (S.tile_strips, S.tile_channels, S.pooled_lanes, S.window_width)
        )
        g = tl.reshape(g, (S.tile_strips, S.tile_channels, S.lanes))

    place = at[0]
    for axis in tl.static_range(1, S.dims):
        place = place * sizes[axis] + at[axis]
    offset, mask = _lanes(offsets(sample, place, channel, sizes, S), S.lanes, S), valid[:, :, None]
    if S.ragged:
        mask &= at[S.dims - 1][:, :, None] + tl.arange(0, S.lanes) < sizes[S.dims - 1]
    if S.dropout:
        g *= _survivors(sample * area(sizes, S.dims) + place, _row(keys, 0, channel, S), threshold, S)
    if S.has_table or S.slope != 1:
        values = tl.load(kept + offset, mask, 0.0).to(tl.float32)
        if S.has_table:
            g = g * _row(slopes, 1, channel, S) + _row(slopes, 2, channel, S)
            g += (values - _row(slopes, 0, channel, S)) * _row(slopes, 3, channel, S)
        if S.slope != 1:
            g = gated(g, values <= 0, S.slope)
    tl.store(dz + offset, g, mask)


class Activations(NamedTuple):
    """A dense tensor and the layers after it. Each method gives a launch, and what its caller must know."""

    shape: Sizes
    channels_last: bool
    dtype: torch.dtype
    pool: Sizes = (1,)
    slope: float = 1.0
    threshold: int = 0
    dropout: float = 0.0

    def _tiled(self) -> tuple[_Spec, Sizes, Sizes]:
        """The spec, and an image's size before and after pooling."""
        channels, size, pool = self.shape[1], self.shape[2:], self.pool
        if prod(pool) == 1:  # strips may cross rows
            size, pool = (prod(size),), (1,)
        longest, ragged = ALIGNMENT // self.dtype.itemsize, size[-1] % pool[-1] != 0
        if self.channels_last:
            lanes, most, load = pool[-1], 32, gcd(channels, longest)
        else:
            lanes, most = max(pool[-1], gcd(size[-1], longest)), 4 if prod(size) > _SMALL_IMAGE else 32
            load = 1 if ragged else lanes
        # Each load holds an address, so narrow loads and 64-bit offsets leave registers for fewer values.
        wide = prod(self.shape) >= INT32_ROOM
        values = _THREADS * (32 if load >= 4 else 16) // (2 if wide else 1)
        tile_channels = min(most, triton.next_power_of_2(channels))
        strips = values // (tile_channels * lanes)
        spec = _Spec(channels, self.channels_last, pool, lanes, ragged, strips, tile_channels, wide)
        pooled = tuple(n // window for n, window in zip(size, pool, strict=True))
        return replace(spec, slope=self.slope, dropout=self.dropout > 0), size, pooled

    @property
    def _scaling(self) -> tuple[int, float]:
        return self.threshold, 1 / ((1 - self.dropout) * prod(self.pool))

    def activate(self, has_bias: bool, epilogue: Epilogue) -> tuple[Launch, int]:
        """Takes (tensor, bias, moments). Also the pixels of a tile."""
        spec, size, _ = Activations(*self[:3], slope=epilogue.slope)._tiled()
        spec = replace(spec, has_table=has_bias, moments=epilogue.moments)
        end, pixels = self.shape[0] * size[0], spec.tile_strips * spec.lanes
        programs, dtypes = (
            triton.cdiv(end, pixels) * spec.channel_tiles,
            (self.dtype, self.dtype, torch.float32),
        )
        return Launch(_activate, programs, dtypes, (size, end), spec, (True,)), pixels

    def _by_windows(self, kernel: Any, has_affine: bool, *results: torch.dtype) -> tuple[Launch, int]:
        spec, size, pooled = self._tiled()
        spec, end = replace(spec, has_table=has_affine, slope=1.0), self.shape[0] * prod(pooled)
        tiles, numbers = (
            triton.cdiv(end, spec.tile_strips * spec.pooled_lanes),
            (size, pooled, *self._scaling, end),
        )
        dtypes = (self.dtype, torch.float32, torch.int32, self.dtype, *results)
        return Launch(kernel, tiles * spec.channel_tiles, dtypes, numbers, spec, _ALIGNED[:4]), tiles

    def finish(self, has_affine: bool) -> tuple[Launch]:
        """Takes (kept, affine, keys, y)."""
        return self._by_windows(_finish, has_affine)[:1]

    def sums(self) -> tuple[Launch, int]:
        """Takes (kept, affine, keys, dy, partial sums). Also the number of tiles."""
        return self._by_windows(_sums, True, torch.float32)

    def gradient(self, has_slopes: bool) -> tuple[Launch]:
        """Takes (kept, slopes, keys, dy, dz)."""
        spec, size, pooled = self._tiled()
        grid = (*size[:-1], triton.cdiv(size[-1], spec.lanes))
        strips = self.shape[0] * prod(grid)
        programs = triton.cdiv(strips, spec.tile_strips) * spec.channel_tiles
        dtypes = (self.dtype, torch.float32, torch.int32, self.dtype, self.dtype)
        numbers = (size, pooled, *self._scaling, grid, strips)
        return (Launch(_gradient, programs, dtypes, numbers, replace(spec, has_table=has_slopes), _ALIGNED),)
