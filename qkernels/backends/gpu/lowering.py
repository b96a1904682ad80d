"""Turns a pass of a problem, its operands' strides and a tile into kernel launches."""

from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...problem import Problem, Sizes
from ...products import REAL, Product
from .convolution import PACK_BLOCK, convolve, pack_weight
from .correlation import correlate, sum_slabs
from .launch import ALIGNMENT, INT32_ROOM, Launch
from .specs import PLAIN, Axis, Epilogue, Mix, Operand, Spec, Tile

_MOST_SHIFTS = 7


class Layout(NamedTuple):
    """All that a kernel needs to know of a tensor besides its address."""

    shape: Sizes
    strides: Sizes
    aligned: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % ALIGNMENT == 0)

    @property
    def size(self) -> Sizes:
        """A linear layer has images of one pixel."""
        return self.shape[2:] or (1,)

    @property
    def view(self) -> tuple:
        return *self.strides[:2], self.size, self.strides[2:] or (0,)

    @property
    def filter_strides(self) -> Sizes:
        """Of a weight that is `evenly_tapped`: from one output, input and tap to the next."""
        steps = (step for n, step in zip(self.size[::-1], self.strides[::-1], strict=False) if n > 1)
        return *self.strides[:2], next(steps, 0)

    @property
    def extent(self) -> int:
        return max(
            prod(self.shape), sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        )

    @property
    def along_pixels(self) -> bool:
        return self.strides[1] != 1 or self.shape[1] == 1

    def run(self, axis: int, longest: int) -> int:
        """The longest aligned run of elements along an axis."""
        if not self.aligned or self.strides[axis] != 1:
            return 1
        others = [step for index, step in enumerate(self.strides) if index != axis and self.shape[index] > 1]
        return gcd(longest, self.shape[axis], *others)


class Lowered(NamedTuple):
    """Two launches, and the scratch tensor that passes from the first to the second."""

    first: Launch
    second: Launch
    scratch: int
    scratch_dtype: torch.dtype


def window_axes(p: Problem, transposed: bool) -> tuple[Axis, ...]:
    axes = zip(p.kernel, p.stride, p.padding, p.dilation, strict=True)
    if transposed:
        return tuple(Axis(taps, 1, -gap, pad, step) for taps, step, pad, gap in axes) or (Axis(),)
    return tuple(Axis(taps, step, gap, -pad) for taps, step, pad, gap in axes) or (Axis(),)


def _operand(
    p: Problem,
    layout: Layout,
    product: Product,
    tile: Tile,
    axes: tuple[Axis, ...],
    anchors: Sizes,
    rows: int,
) -> Operand:
    """The widest way to read a tensor through a window."""
    width = layout.shape[1] // (product.parts * p.groups)
    mix, channels = (REAL.input_mix, width * product.parts) if tile.folded else (product.input_mix, width)
    same = layout.size == anchors and all(axis.scale == 1 for axis in axes)
    operand = Operand(Mix(mix), p.groups, width, channels, axes, layout.along_pixels, 1, same=same)
    # Runs stay in registers only if each thread has a whole one.
    longest = max(1, min(ALIGNMENT // p.dtype.itemsize, rows * tile.pixels // (32 * tile.warps)))
    if not layout.along_pixels:
        run = layout.run(1, longest)
        return replace(operand, run=run if p.groups == 1 else gcd(run, width))

    last, run = axes[-1], layout.run(len(layout.shape) - 1, longest)
    reach = max(abs(last.start), abs(last.start + (last.taps - 1) * last.step))
    whole_rows = last.scale == last.divisor == 1 and layout.size[-1] == anchors[-1]
    if run == 1 or not whole_rows or reach > run or last.taps > _MOST_SHIFTS:
        return operand
    if reach == 0:
        return replace(operand, run=run)
    halo = 1 if reach == 1 and tile.pixels % anchors[-1] == 0 else max(2, next_power_of_2(reach))
    operand = replace(operand, axes=(*axes[:-1], Axis()), run=run, halo=halo)
    return replace(operand, shifts=last.taps, first_shift=last.start, shift_step=last.step)


def evenly_tapped(weight: Tensor) -> Tensor:
    """The weight with one stride between all its taps: itself or, if it is channels-last, a view."""
    return weight if weight.is_contiguous() or weight.dim() < 4 else weight.flatten(2)


def laid_out(tensor: Tensor, strides: Sizes) -> Tensor:
    """The tensor, or a copy of it, with these strides and an aligned start."""
    if tensor.stride() == strides and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def block_mix(product: Product) -> Mix:
    """Each block of the dense weight, from the weight's parts."""
    parts = range(product.parts)
    return Mix(tuple(tuple(sign * (part == used) for part in parts) for _, _, used, sign in product.blocks))


def _weight_mix(product: Product, tile: Tile) -> Mix:
    return block_mix(product) if tile.folded else Mix(product.weight_mix)


def convolution(
    p: Problem,
    transposed: bool,
    source: Layout,
    weight: Layout,
    has_bias: bool,
    tile: Tile,
    precision: str,
    epilogue: Epilogue = PLAIN,
) -> Lowered:
    """The forward pass or, `transposed`, the input gradient. The weight is `evenly_tapped`."""
    product = p.product.adjoint if transposed else p.product
    result = (
        Layout(p.input_shape, p.input_strides) if transposed else Layout(p.output_shape, p.output_strides)
    )
    area = prod(result.size)
    pixels = area * result.shape[0]

    reads = _operand(p, source, product, tile, window_axes(p, transposed), result.size, tile.rows)
    # The result is dense, so its runs of pixels may cross rows.
    flat = Layout((*result.shape[:2], area), (*result.strides[:2], result.strides[-1]))
    writes = _operand(p, flat, product, tile, (Axis(),), (area,), tile.columns)
    if writes.realigned:
        writes = replace(writes, run=gcd(writes.run, writes.width))
    epilogue = replace(epilogue, whole_tiles=epilogue.moments and area % tile.pixels == 0)
    output_mix = Mix((REAL if tile.folded else product).output_mix)
    spec = Spec(
        tile,
        reads,
        writes,
        output_mix,
        _weight_mix(product, tile),
        precision,
        transposed,
        has_bias,
        False,
        epilogue,
    )
    packed = p.groups * spec.rank * spec.shifts * spec.packed_size
    spec = replace(spec, wide=max(source.extent, result.extent, weight.extent, packed) >= INT32_ROOM)

    programs = cdiv(pixels, tile.pixels) * p.groups * spec.column_tiles * spec.shares
    integers = (source.view, result.size, area, pixels)
    dtypes, aligned = (*[p.dtype] * 4, torch.float32), (source.aligned, True, False, True)
    return Lowered(
        Launch(
            pack_weight,
            packed // PACK_BLOCK.value,
            (p.dtype,) * 2,
            (weight.filter_strides,),
            spec,
            (False, True),
        ),
        Launch(convolve, programs, dtypes, integers, spec, aligned, tile.warps, tile.stages),
        packed,
        p.dtype,
    )


def correlation(
    p: Problem, x: Layout, dy: Layout, has_bias: bool, tile: Tile, precision: str, processors: int
) -> Lowered:
    """The weight gradient."""
    axes, still = window_axes(p, False), (Axis(),) * len(dy.size)
    inputs = _operand(p, x, p.product, tile, axes, dy.size, tile.rows)
    gradients = _operand(p, dy, p.product.adjoint, tile, still, dy.size, tile.columns)
    if inputs.halo:
        # Shifting the output gradient the other way gives the same sums, and spares the taller operand.
        shifted = _operand(
            p, dy, p.product.adjoint, tile, (*still[:-1], window_axes(p, True)[-1]), dy.size, tile.columns
        )
        if shifted.halo:
            inputs, gradients = replace(inputs, shifts=1, halo=0), shifted
        else:
            inputs = replace(inputs, axes=axes, run=1, shifts=1, halo=0)
    spec = Spec(
        tile,
        inputs,
        gradients,
        Mix(REAL.output_mix),
        _weight_mix(p.product, tile),
        precision,
        False,
        has_bias,
        False,
    )

    # Enough slabs to fill the card, but no more scratch than the input gradient that follows will take.
    pixels, per_slab = prod(dy.size) * dy.shape[0], p.groups * spec.siblings * spec.column_tiles
    affordable = prod(x.shape) * p.dtype.itemsize // (4 * spec.slab_size)
    slabs = max(1, min(tile.waves * processors // per_slab, affordable))
    slab_pixels = cdiv(cdiv(pixels, slabs), tile.pixels) * tile.pixels
    slabs = cdiv(pixels, slab_pixels)
    scratch = slabs * spec.slab_size
    spec = replace(spec, wide=max(x.extent, dy.extent, pixels + slab_pixels, scratch) >= INT32_ROOM)

    integers = (x.view, dy.view, dy.size, pixels, slab_pixels // tile.pixels)
    dtypes, aligned = (p.dtype, p.dtype, torch.float32), (x.aligned, dy.aligned, True)
    sums = cdiv(prod(p.weight_shape) // p.product.parts, spec.sum_block) + spec.bias_programs
    return Lowered(
        Launch(correlate, slabs * per_slab, dtypes, integers, spec, aligned, tile.warps, tile.stages),
        Launch(sum_slabs, sums, dtypes[::-1], (slabs,), spec, (True,) * 3, warps=8),
        scratch,
        torch.float32,
    )
