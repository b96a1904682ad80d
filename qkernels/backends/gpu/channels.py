"""One-pass kernels over a tensor's channels: a mix with its bias, and sums."""

from dataclasses import dataclass
from math import gcd, prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...problem import Problem, Sizes, dense_strides
from ...products import REAL, Matrix
from ..base import channel_sums
from .correlation import sum_channels
from .launch import ALIGNMENT, INT32_ROOM, Launch, Launches
from .lowering import Layout, laid_out
from .registers import mix_row
from .specs import Axis, Mix, Operand, Tile

FEW = 2**23  # elements below which an extra launch costs more than a slow pass
_BLOCK = tl.constexpr(1024)
_SUM_PROGRAMS = 512


@dataclass(frozen=True)
class _MixSpec:
    mix: Mix
    width: int  # channels of one part
    channels_last: bool
    run: int
    has_bias: bool
    factors_before: bool
    factors_after: bool
    wide: bool


@triton.jit
def _mix(
    source: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    result: tl.tensor,
    runs: tl.tensor,
    area: tl.tensor,
    total: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Both tensors are (outer, parts, `runs` runs); `total` counts one part's runs."""
    first = tl.program_id(0).to(tl.int64 if S.wide else tl.int32) * (_BLOCK // S.run)
    run, lane = first + tl.arange(0, _BLOCK // S.run)[:, None], tl.arange(0, S.run)
    start = run % runs * S.run
    offset = run // runs * runs * (S.mix.rows * S.run) + start + lane
    channel = start + lane if S.channels_last else start // area
    parts = ()
    for part in tl.static_range(S.mix.rows):
        values = tl.load(source + offset + runs * (part * S.run), run < total, 0.0).to(tl.float32)
        if S.factors_before:
            values *= tl.load(factors + part * S.width + channel).to(tl.float32)
        parts = parts + (values,)
    for part in tl.static_range(S.mix.rows):
        values = mix_row(parts, S.mix, part)
        if S.factors_after:
            values *= tl.load(factors + part * S.width + channel).to(tl.float32)
        if S.has_bias:
            values += tl.load(bias + part * S.width + channel).to(tl.float32)
        tl.store(result + offset + runs * (part * S.run), values, run < total)


def lower_mix(
    matrix: Matrix,
    shape: Sizes,
    channels_last: bool,
    dtype: torch.dtype,
    has_bias: bool,
    before: bool = False,
    after: bool = False,
) -> Launch:
    """For a square matrix of signs, and dense, aligned tensors."""
    width, area = shape[1] // len(matrix), 1 if channels_last else prod(shape[2:])
    run = gcd(width if channels_last else area, ALIGNMENT // dtype.itemsize)
    spec = _MixSpec(
        Mix(matrix), width, channels_last, run, has_bias, before, after, prod(shape) >= INT32_ROOM
    )
    count = prod(shape) // len(matrix)
    integers = (width * area // run, area, count // run)
    return Launch(
        _mix, triton.cdiv(count, _BLOCK.value), (dtype,) * 4, integers, spec, (True, False, False, True)
    )


@dataclass(frozen=True)
class _SumSpec:
    tile: Tile
    plain: Operand
    wide: bool
    siblings: int = 1


@triton.jit
def _sum(
    tensor: tl.tensor,
    partial: tl.tensor,
    view: tl.tuple,
    pixels: tl.tensor,
    steps: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes (slab, channel)."""
    T: tl.constexpr = S.tile
    COLUMN_TILES: tl.constexpr = (S.plain.channels + T.columns - 1) // T.columns
    program = tl.program_id(0).to(tl.int64 if S.wide else tl.int32)
    slab, first_column = program // COLUMN_TILES, (program % COLUMN_TILES).to(tl.int32) * T.columns
    source = (tensor, view, view[2], pixels, program * 0)
    sum_channels(source, partial + slab * S.plain.channels, slab * steps * T.pixels, steps, first_column, S)


def lower_sums(layout: Layout, dtype: torch.dtype) -> tuple[Launch, int]:
    """The launch, and the number of slabs that it writes."""
    channels, pixels, along_pixels = layout.shape[1], layout.shape[0] * prod(layout.size), layout.along_pixels
    tile = Tile(128, 0, 16, 4, 3) if along_pixels else Tile(32, 0, 64, 4, 3)
    run = layout.run(len(layout.shape) - 1 if along_pixels else 1, ALIGNMENT // dtype.itemsize)
    axes = (Axis(),) * len(layout.size)
    operand = Operand(Mix(REAL.input_mix), 1, channels, channels, axes, along_pixels, run, same=True)
    column_tiles = triton.cdiv(channels, tile.columns)
    steps = triton.cdiv(pixels * column_tiles, tile.pixels * _SUM_PROGRAMS)
    slabs = triton.cdiv(pixels, steps * tile.pixels)
    spec = _SumSpec(tile, operand, layout.extent + steps * tile.pixels >= INT32_ROOM)
    integers, aligned = (layout.view, pixels, steps), (layout.aligned, True)
    return Launch(_sum, slabs * column_tiles, (dtype, torch.float32), integers, spec, aligned), slabs


class ChannelKernels:
    """For tensors of a problem's dtype and device. Results have its layout."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._bound = Launches(problem.device)

    def mix(
        self,
        matrix: Matrix,
        tensor: Tensor,
        bias: Tensor | None,
        in_place: bool = False,
        before: Tensor | None = None,
        after: Tensor | None = None,
    ) -> Tensor:
        """`matrix` applied to the parts, plus `bias`. Each channel may be scaled `before` or `after` it."""
        p, factors = self.problem, after if before is None else before
        key = (matrix, tensor.shape, bias is not None, before is not None, after is not None)
        if (bound := self._bound.get(key)) is None:
            launch = lower_mix(
                matrix, tuple(tensor.shape), p.channels_last or not p.kernel, p.dtype, *key[2:]
            )
            bound = self._bound.add(key, launch, dense_strides(tensor.shape, p.channels_last))
        run, strides = bound
        tensor = laid_out(tensor, strides)
        result = tensor if in_place else tensor.new_empty_strided(tensor.shape, strides)
        run(tensor, *(result if t is None else t.contiguous() for t in (bias, factors)), result)
        return result

    def sums(self, tensor: Tensor) -> Tensor:
        if tensor.numel() < FEW:
            return channel_sums(tensor)
        run, slabs = self._bound.of(lower_sums, Layout.of(tensor), self.problem.dtype)
        partial = tensor.new_empty((slabs, tensor.shape[1]), dtype=torch.float32)
        run(tensor, partial)
        return partial.sum(0, dtype=torch.float32).to(tensor.dtype)
