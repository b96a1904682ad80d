"""One-pass kernels over a tensor's channels: a mix with its bias, and sums."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...problem import Problem, Sizes, dense_strides
from ...products import REAL, Matrix
from .correlation import sum_channels
from .launch import ALIGNMENT, INT32_ROOM, Launch
from .lowering import Layout
from .registers import mix_row
from .specs import Axis, Mix, Operand, Tile

_BLOCK = tl.constexpr(1024)
_SUM_PROGRAMS = 512


@dataclass(frozen=True)
class _MixSpec:
    mix: Mix
    width: int  # channels of one part
    channels_last: bool
    run: int
    has_bias: bool
    wide: bool


@triton.jit
def _mix(
    source: tl.tensor,
    bias: tl.tensor,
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
        parts = parts + (tl.load(source + offset + runs * (part * S.run), run < total, 0.0).to(tl.float32),)
    for part in tl.static_range(S.mix.rows):
        values = mix_row(parts, S.mix, part)
        if S.has_bias:
            values += tl.load(bias + part * S.width + channel).to(tl.float32)
        tl.store(result + offset + runs * (part * S.run), values, run < total)


def lower_mix(
    matrix: Matrix, shape: Sizes, channels_last: bool, has_bias: bool, dtype: torch.dtype
) -> Launch:
    """For a square matrix of signs, and dense, aligned tensors."""
    width, area = shape[1] // len(matrix), 1 if channels_last else prod(shape[2:])
    run = gcd(width if channels_last else area, ALIGNMENT // dtype.itemsize)
    spec = _MixSpec(Mix(matrix), width, channels_last, run, has_bias, prod(shape) >= INT32_ROOM)
    count = prod(shape) // len(matrix)
    integers = (width * area // run, area, count // run)
    return Launch(_mix, triton.cdiv(count, _BLOCK.value), (dtype,) * 3, integers, spec, (True, False, True))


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
        self._bound: dict[tuple[Any, ...], tuple[Callable[..., None], Any]] = {}

    def mix(self, matrix: Matrix, tensor: Tensor, bias: Tensor | None, in_place: bool = False) -> Tensor:
        p, key = self.problem, (matrix, tensor.shape, bias is not None)
        if key not in self._bound:
            launch = lower_mix(
                matrix, tuple(tensor.shape), p.channels_last or not p.kernel, bias is not None, p.dtype
            )
            self._bound[key] = launch.bind(p.device), dense_strides(tensor.shape, p.channels_last)
        run, strides = self._bound[key]
        if tensor.stride() != strides or tensor.data_ptr() % ALIGNMENT:
            tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        result = tensor if in_place else tensor.new_empty_strided(tensor.shape, strides)
        run(tensor, result if bias is None else bias.contiguous(), result)
        return result

    def sums(self, tensor: Tensor) -> Tensor:
        key = (tensor.shape, tensor.stride(), tensor.data_ptr() % ALIGNMENT)
        if key not in self._bound:
            launch, slabs = lower_sums(Layout.of(tensor), self.problem.dtype)
            self._bound[key] = launch.bind(self.problem.device), (slabs, tensor.shape[1])
        run, shape = self._bound[key]
        partial = tensor.new_empty(shape, dtype=torch.float32)
        run(tensor, partial)
        return partial.sum(0, dtype=torch.float32).to(tensor.dtype)
