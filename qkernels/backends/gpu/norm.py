"""Totals the tiles' statistics in a fixed order, and does batch norm's arithmetic in the same launch.

These kernels equal the defaults of `BlockPlan.normalise` and `BlockPlan.slopes`.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from .launch import INT32_ROOM, Launch


@dataclass(frozen=True)
class _Spec:
    channels: int
    tile_channels: int  # of one program
    at_once: int  # tiles that it reads in one step
    wide: bool
    has_gain: bool = False
    has_offset: bool = False
    tracks: bool = False


@triton.jit
def _channels(S: tl.constexpr) -> tl.tuple:
    """This program's channels, and which of them exist."""
    channel = tl.program_id(0).to(tl.int64 if S.wide else tl.int32) * S.tile_channels + tl.arange(
        0, S.tile_channels
    )
    return channel, channel < S.channels


@triton.jit
def _pairs(partial: tl.tensor, tile: tl.tensor, tiles: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Two blocks of (tiles, channels), for a column of tiles."""
    channel, real = _channels(S)
    place, valid = partial + channel * 2 * tiles + tile, real & (tile < tiles)
    return tl.load(place, valid, 0.0).to(tl.float64), tl.load(place + tiles, valid, 0.0).to(tl.float64)


@triton.jit
def _store_rows(table: tl.tensor, rows: tl.tuple, S: tl.constexpr) -> None:
    channel, real = _channels(S)
    for row in tl.static_range(len(rows)):
        tl.store(table + row * S.channels + channel, rows[row].to(tl.float32), real)


@triton.jit
def _track(running: tl.tensor, real: tl.tensor, seen: tl.tensor, momentum: tl.tensor) -> None:
    before = tl.load(running, real, 0.0).to(tl.float32)
    tl.debug_barrier()  # several threads may read a value that one of them writes
    tl.store(running, before * (1 - momentum) + seen.to(tl.float32) * momentum, real)


@triton.jit
def _normalise(
    moments: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    table: tl.tensor,
    strides: tl.tuple,
    eps: tl.tensor,
    momentum: tl.tensor,
    count: tl.tensor,
    pixels: tl.tensor,
    tiles: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes the affine, and below it the inverse of the deviation."""
    channel, real = _channels(S)
    origin = tl.load(moments + channel * 2 * tiles, real, 0.0).to(tl.float64)
    sums = tl.zeros((S.at_once, S.tile_channels), tl.float64)
    squares = tl.zeros_like(sums)
    for first in range(0, tiles, S.at_once):
        tile = first + tl.arange(0, S.at_once)[:, None]
        means, deviations = _pairs(moments, tile, tiles, S)
        weight = tl.minimum(tl.maximum(count - tile.to(tl.int64) * pixels, 0), pixels).to(tl.float64)
        sums += weight * (means - origin)
        squares += weight * (means - origin) * (means - origin) + deviations
    total = count.to(tl.float64)
    drift = tl.sum(sums, 0) / total
    mean, variance = origin + drift, tl.sum(squares, 0) / total - drift * drift

    inverse = (1 / tl.sqrt(variance + eps)).to(tl.float32)
    scale = (
        inverse * tl.load(gain + channel * strides[0], real, 0.0).to(tl.float32) if S.has_gain else inverse
    )
    shift = tl.load(offset + channel * strides[1], real, 0.0) if S.has_offset else tl.zeros_like(scale)
    _store_rows(table, (mean, scale, shift, inverse), S)
    if S.tracks:
        _track(running_mean + channel * strides[2], real, mean, momentum)
        _track(running_var + channel * strides[3], real, variance * total / (total - 1), momentum)


@triton.jit
def _slopes(
    partial: tl.tensor,
    affine: tl.tensor,
    inverses: tl.tensor,
    slopes: tl.tensor,
    gain_grad: tl.tensor,
    offset_grad: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    S: tl.constexpr,
) -> None:
    channel, real = _channels(S)
    sums = tl.zeros((S.at_once, S.tile_channels), tl.float64)
    products = tl.zeros_like(sums)
    for first in range(0, tiles, S.at_once):
        more = _pairs(partial, first + tl.arange(0, S.at_once)[:, None], tiles, S)
        sums, products = sums + more[0], products + more[1]
    centre, scale = tl.load(affine + channel, real, 0.0), tl.load(affine + S.channels + channel, real, 0.0)
    inverse = tl.load(inverses + channel, real, 0.0)
    of_offset, of_gain = tl.sum(sums, 0).to(tl.float32), tl.sum(products, 0).to(tl.float32) * inverse
    share = -scale / count.to(tl.float32)
    _store_rows(slopes, (centre, scale, of_offset * share, of_gain * inverse * share), S)
    tl.store(gain_grad + channel, of_gain, real)
    tl.store(offset_grad + channel, of_offset, real)


def _planned(channels: int, tiles: int, largest_index: int) -> tuple[_Spec, int]:
    """The spec, and the number of programs."""
    tile_channels, at_once = (1, 1024) if tiles > 16 else (64, 16)
    spec = _Spec(channels, tile_channels, at_once, channels * largest_index >= INT32_ROOM)
    return spec, triton.cdiv(channels, tile_channels)


def lower_normalise(
    channels: int,
    count: int,
    pixels: int,
    eps: float,
    momentum: float | None,
    *vectors: tuple[torch.dtype, int] | None,
) -> tuple[Launch]:
    """`vectors` has the dtype and stride of gain, offset, running mean and running variance, or None."""
    dtypes, strides = zip(*(vector or (torch.float32, 0) for vector in vectors), strict=True)
    tiles = triton.cdiv(count, pixels)
    spec, programs = _planned(channels, tiles, max(count, *strides))
    spec = replace(spec, has_gain=bool(vectors[0]), has_offset=bool(vectors[1]), tracks=momentum is not None)
    numbers = (strides, float(eps), float(momentum or 0), count, pixels, tiles)
    return (Launch(_normalise, programs, (torch.float32, *dtypes, torch.float32), numbers, spec, ()),)


def lower_slopes(channels: int, count: int, tiles: int) -> tuple[Launch]:
    spec, programs = _planned(channels, tiles, count)
    return (Launch(_slopes, programs, (torch.float32,) * 6, (count, tiles), spec, ()),)
