"""Convolution, activation and pooling in one kernel, for a real layer with very few inputs.

Such a layer's result is many times the size of its input, so neither it nor its gradient is stored. A program
takes pooled pixels, and goes through their windows. Backward needs one byte for each pooled value, whose bit
`n` says that the activation was closed at the window's pixel `n`.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...products import REAL
from ..blocks import Block
from .epilogue import activated, gated
from .grids import Grid, area, coordinates, corner, from_corner, offsets, pool_window, pooled_place
from .launch import INT32_ROOM, Launch
from .lowering import Layout, window_axes
from .operands import locate, operand_axis
from .registers import rounded
from .specs import Mix, Operand

SIDE = tl.constexpr(32)  # of the weight as a matrix: a row per (tap, input), and a column per output
_SLABS = 1024


def is_thin(block: Block) -> bool:
    p = block.problem
    real = p.product.parts == p.groups == 1 and set(p.stride) == {1}
    # The bias's gradient takes a spare row.
    small = prod(p.weight_shape[1:]) < SIDE.value and p.weight_shape[0] <= SIDE.value
    return real and small and 1 < prod(block.pool) <= 8 and not block.dropout


@dataclass(frozen=True)
class _Spec(Grid):
    """The grid is the output's."""

    source: Operand
    slope: float
    precision: str
    pixels: int  # of a tile
    wide: bool
    has_bias: bool = False
    keeps_signs: bool = False


@triton.jit
def _windows(pixel: tl.tensor, sizes: tl.tuple, pooled: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """For a column of pooled pixels: the first pixel of each window, and the offsets of their channels."""
    at = coordinates(pixel, pooled, S.dims)
    sample = at[S.dims]
    offset = offsets(sample, pixel - sample * area(pooled, S.dims), tl.arange(0, SIDE)[None, :], pooled, S)
    return sample * area(sizes, S.dims) + corner(at, sizes, S), offset


@triton.jit
def _patches(source: tl.tuple, pixel: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """(pixels, rows) of the input."""
    offset, valid, _, _ = locate(source, pixel, tl.arange(0, SIDE)[None, :], S.source)
    return rounded(tl.load(source[0] + tl.where(valid, offset, 0), valid, 0.0), S.precision)


@triton.jit
def _forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    signs: tl.tensor,
    view: tl.tuple,
    sizes: tl.tuple,
    pooled: tl.tuple,
    batch: tl.tensor,
    S: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = S.source.channels
    program = tl.program_id(0).to(tl.int64 if S.wide else tl.int32)
    pixel = (program * S.pixels + tl.arange(0, S.pixels))[:, None]
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    place = column * S.source.rows + row % INPUTS * (S.source.rows // INPUTS) + row // INPUTS
    filters = rounded(
        tl.load(weight + place, (row < S.source.rows) & (column < S.channels), 0.0), S.precision
    )
    start = tl.load(bias + column, column < S.channels, 0.0).to(tl.float32) if S.has_bias else 0.0

    source = (x, view, sizes, batch * area(sizes, S.dims), 0)
    first, offset = _windows(pixel, sizes, pooled, S)
    total, closed = tl.zeros((S.pixels, SIDE), tl.float32), tl.zeros((S.pixels, SIDE), tl.int32)
    for index in tl.range(0, S.window):
        patches = _patches(source, first + from_corner(index, sizes, S), S)
        values = activated(tl.dot(patches, filters, input_precision=S.precision) + start, S.slope)
        total += values
        closed |= (values <= 0).to(tl.int32) << index
    inside = pixel < batch * area(pooled, S.dims)
    tl.store(y + offset, total * (1 / S.window), inside & (column < S.channels))
    if S.keeps_signs:
        tl.store(signs + (pixel * SIDE + column), closed.to(tl.uint8), inside)


@triton.jit
def _weight_grad(
    x: tl.tensor,
    dy: tl.tensor,
    signs: tl.tensor,
    partial: tl.tensor,
    view: tl.tuple,
    sizes: tl.tuple,
    pooled: tl.tuple,
    batch: tl.tensor,
    steps: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes (slab, row, column). A last row of ones among the patches gives the bias's gradient."""
    slab = tl.program_id(0).to(tl.int64 if S.wide else tl.int32)
    source, column = (x, view, sizes, batch * area(sizes, S.dims), 0), tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(steps):
        pixel = ((slab * steps + step) * S.pixels + tl.arange(0, S.pixels))[:, None]
        first, offset = _windows(pixel, sizes, pooled, S)
        inside = pixel < batch * area(pooled, S.dims)
        g = tl.load(dy + offset, inside & (column < S.channels), 0.0)
        closed = tl.load(signs + (pixel * SIDE + column), inside, 0)
        # Tensor cores cut their sums short, so each tile starts from zero.
        products = tl.zeros((SIDE, SIDE), tl.float32)
        for index in tl.range(0, S.window):
            patches = _patches(source, first + from_corner(index, sizes, S), S)
            patches = tl.where(column == SIDE - 1, 1.0, patches).to(g.dtype)
            dz = gated(g, (closed.to(tl.int32) >> index) & 1 != 0, S.slope).to(g.dtype)
            products = tl.dot(tl.trans(patches), rounded(dz, S.precision), products, S.precision)
        total += products
    tl.store(partial + (slab * SIDE + tl.arange(0, SIDE)[:, None]) * SIDE + column, total * (1 / S.window))


@triton.jit
def _input_grad(
    dy: tl.tensor,
    weight: tl.tensor,
    signs: tl.tensor,
    dx: tl.tensor,
    view: tl.tuple,
    pooled: tl.tuple,
    batch: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program gathers one channel of a tile of the input's pixels. Training has no need of this."""
    OP: tl.constexpr = S.source
    TAPS: tl.constexpr = OP.rows // OP.channels
    program = tl.program_id(0).to(tl.int64 if S.wide else tl.int32)
    input, column = program % OP.channels, tl.arange(0, SIDE)[None, :]
    at = coordinates((program // OP.channels * S.pixels + tl.arange(0, S.pixels))[:, None], view[2], S.dims)
    sample = at[S.dims]
    total = tl.zeros((S.pixels, SIDE), tl.float32)
    for tap in tl.range(0, TAPS):
        reader, rest, valid = (), tap, sample < batch
        for axis in tl.static_range(S.dims - 1, -1, -1):
            rest, along = rest // operand_axis(OP, axis).taps, rest % operand_axis(OP, axis).taps
            reach = along * operand_axis(OP, axis).step + operand_axis(OP, axis).start
            reader = (at[axis] - reach,) + reader  # type: ignore[assignment]
            valid &= at[axis] >= reach
        index = 0
        for axis in tl.static_range(S.dims):
            index = index * pool_window(S, axis) + (reader[axis] & (pool_window(S, axis) - 1))
        place, inside = pooled_place(reader, pooled, S)
        mask = valid & inside & (column < S.channels)
        g = tl.load(dy + offsets(sample, place, column, pooled, S), mask, 0.0).to(tl.float32)
        closed = tl.load(signs + ((sample * area(pooled, S.dims) + place) * SIDE + column), valid & inside, 0)
        filters = tl.load(weight + column * OP.rows + input * TAPS + tap, column < S.channels, 0.0)
        total += gated(g, (closed.to(tl.int32) >> index) & 1 != 0, S.slope) * filters.to(tl.float32)
    offset = sample * view[0] + input * view[1]
    for axis in tl.static_range(S.dims):
        offset += at[axis] * view[3][axis]
    tl.store(dx + offset, tl.sum(total, 1, keep_dims=True) * (1 / S.window), sample < batch)


class Thin(NamedTuple):
    """A block that `is_thin`, on an input `x`. The weight is contiguous, and the other tensors are dense."""

    block: Block
    x: Layout
    precision: str

    def _spec(self, **flags: bool) -> _Spec:
        b, p = self.block, self.block.problem
        inputs = p.input_shape[1]
        source = Operand(Mix(REAL.input_mix), 1, inputs, inputs, window_axes(p, False), True, 1)
        # A ragged last slab counts past the end.
        wide = 2 * max(self.x.extent, SIDE.value * b.pixels) >= INT32_ROOM
        pixels = 32 if wide else 64  # 64-bit offsets take twice the registers
        return _Spec(
            p.output_shape[1], p.channels_last, b.pool, source, b.slope, self.precision, pixels, wide, **flags
        )

    @property
    def _numbers(self) -> tuple:
        shape = self.block.output_shape
        return self.x.view, self.block.problem.output_shape[2:], shape[2:], shape[0]

    def _tiles(self, spec: _Spec) -> int:
        return triton.cdiv(prod(self.block.output_shape) // spec.channels, spec.pixels)

    def forward(self, has_bias: bool, keeps_signs: bool) -> tuple[Launch]:
        """Takes (x, weight, bias, y, signs)."""
        spec, dtype = self._spec(has_bias=has_bias, keeps_signs=keeps_signs), self.block.problem.dtype
        dtypes, aligned = (*[dtype] * 4, torch.uint8), (False, False, False, True, True)
        return (Launch(_forward, self._tiles(spec), dtypes, self._numbers, spec, aligned),)

    def weight_grad(self) -> tuple[Launch, int]:
        """Takes (x, dy, signs, partial sums). Also the number of slabs."""
        spec, dtype = self._spec(), self.block.problem.dtype
        steps = triton.cdiv(self._tiles(spec), _SLABS)
        slabs, dtypes = triton.cdiv(self._tiles(spec), steps), (dtype, dtype, torch.uint8, torch.float32)
        return Launch(
            _weight_grad, slabs, dtypes, (*self._numbers, steps), spec, (False, True, True, True), warps=8
        ), slabs

    def input_grad(self) -> tuple[Launch]:
        """Takes (dy, weight, signs, dx), where `x` is the layout of `dx`."""
        spec, dtype, (batch, inputs, *size) = self._spec(), self.block.problem.dtype, self.x.shape
        programs, numbers = (
            triton.cdiv(batch * prod(size), spec.pixels) * inputs,
            (self.x.view, *self._numbers[2:]),
        )
        return (
            Launch(
                _input_grad, programs, (dtype, dtype, torch.uint8, dtype), numbers, spec, (True, False, True)
            ),
        )
