"""Triton helpers that read an activation tensor as tiles of an implicit matrix; see `specs.Operand`.

A `source` is (pointer, view, anchors, end, group). Its `view` is (batch stride, channel stride, sizes,
strides), `anchors` are the sizes of the grid whose pixels are the columns, and pixels from `end` on are zero.
"""

import triton
import triton.language as tl

from .registers import mix_row, rounded, unzip, window
from .specs import Axis, Operand


@triton.constexpr_function
def operand_axis(operand: Operand, index: int) -> Axis:
    return operand.axes[index]


@triton.jit
def _unsigned(index: tl.tensor) -> tl.tensor:
    return index.to(tl.uint64 if index.dtype == tl.int64 else tl.uint32)


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Quotient and remainder of an index. Unsigned division takes half the instructions."""
    quotient = (_unsigned(index) // _unsigned(tl.cast(size, index.dtype))).to(index.dtype)
    return quotient, index - quotient * size


@triton.jit
def channel_index(channel: tl.tensor, group: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    """Where a group's channel lies in the tensor, in its first part unless the parts are folded."""
    if OP.groups > 1:
        if OP.channels > OP.width:
            channel = channel // OP.width * (OP.groups * OP.width) + channel % OP.width
        channel += group * OP.width
    return channel


@triton.jit
def locate(source: tl.tuple, pixel: tl.tensor, row: tl.tensor, OP: tl.constexpr) -> tl.tuple:
    """Offsets and validity for rows × pixels, and the coordinate on the last axis."""
    _pointer, view, anchors, end, group = source
    tap, channel = divide(row, OP.padded)
    valid = (pixel < end) & (row < OP.rows)
    by_row = channel_index(channel, group, OP).to(pixel.dtype)
    if OP.along_pixels:
        by_row *= view[1]
    by_pixel = tl.zeros_like(pixel)
    by_both = 0
    for index in tl.static_range(OP.dims - 1, -1, -1):
        pixel, anchor = divide(pixel, anchors[index])
        anchor *= operand_axis(OP, index).scale
        if index > 0:
            tap, reach = divide(tap, operand_axis(OP, index).taps)
        else:
            reach = tap
        reach = reach * operand_axis(OP, index).step + operand_axis(OP, index).start
        if index == OP.dims - 1:
            last = anchor
        stride = 1 if OP.along_pixels and OP.run > 1 and index == OP.dims - 1 else view[3][index]
        if operand_axis(OP, index).divisor > 1:
            place = (anchor + reach) // operand_axis(OP, index).divisor
            valid &= (
                (place * operand_axis(OP, index).divisor == anchor + reach)
                & (place >= 0)
                & (place < view[2][index])
            )
            by_both += place * stride
        else:
            if operand_axis(OP, index).taps > 1 or operand_axis(OP, index).start != 0 or not OP.same:
                valid &= _unsigned(anchor + reach) < _unsigned(view[2][index])  # negative is huge
            by_pixel += anchor * stride
            by_row += reach.to(pixel.dtype) * stride
    return by_row + (by_pixel + pixel * view[0]) + by_both, valid, last, channel


@triton.jit
def _load_runs(pointer: tl.tensor, offset: tl.tensor, valid: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """(B, A, RUN), from aligned offsets of shape (A, B). Neighbouring threads take neighbours along A."""
    # Masked offsets are clamped too: a pipelined load may still form their addresses.
    start = tl.multiple_of(tl.where(valid, offset, 0), (RUN, RUN))
    runs = tl.load(pointer + (start[:, :, None] + tl.arange(0, RUN)), valid[:, :, None], other=0.0)
    return tl.permute(runs, (1, 0, 2))


@triton.jit
def fetch(
    source: tl.tuple,
    first_pixel: tl.tensor,
    first_row: tl.tensor,
    OP: tl.constexpr,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> tl.tuple:
    """Loads each part: as a (ROWS, PIXELS) tile, or, when shifting, as runs followed by their halos."""
    RUN: tl.constexpr = OP.run
    PART: tl.constexpr = OP.groups * OP.width
    pointer, view, anchors = source[:3]
    part_stride = view[1].to(first_pixel.dtype) // RUN * PART * RUN  # written so as to show its alignment
    parts, before, after = (), (), ()
    if OP.halo > 0:
        pixel, row = first_pixel + tl.arange(0, PIXELS // RUN) * RUN, first_row + tl.arange(0, ROWS)
        offset, valid, last, _ = locate(source, pixel[:, None], row[None, :], OP)
        for part in tl.static_range(OP.mix.columns):
            base = pointer + part * part_stride
            parts = parts + (_load_runs(base, offset, valid, RUN),)
            if OP.halo > 1:
                before = before + (_load_runs(base, offset - OP.halo, valid & (last > 0), OP.halo),)
                after = after + (
                    _load_runs(base, offset + RUN, valid & (last + RUN < anchors[OP.dims - 1]), OP.halo),
                )
    elif OP.realigned:
        pixel, row = first_pixel + tl.arange(0, PIXELS), first_row + tl.arange(0, ROWS // RUN) * RUN
        offset, valid, _, channel = locate(source, pixel[None, :], row[:, None], OP)
        for part in tl.static_range(OP.mix.columns):
            base = pointer + part * PART // RUN * RUN
            lanes = unzip(_load_runs(base, offset, valid, RUN))
            if part * PART % RUN > 0:
                # Past the part's end lie the next part's channels, which meet zero weights.
                inside = channel + RUN < OP.width + part * PART % RUN
                lanes = lanes + unzip(_load_runs(base, offset + RUN, valid & inside, RUN))
            parts = parts + (tl.trans(window(lanes, part * PART % RUN, RUN)),)
    else:
        # Every element is located by the start of its run, so that the compiler sees one mask per run.
        lane = tl.arange(0, PIXELS if OP.pixels_last else ROWS)[None, :]
        if OP.pixels_last:
            pixel, row = first_pixel + lane // RUN * RUN, first_row + tl.arange(0, ROWS)[:, None]
        else:
            pixel, row = first_pixel + tl.arange(0, PIXELS)[:, None], first_row + lane // RUN * RUN
        offset, valid, _, _ = locate(source, pixel, row, OP)
        offset = tl.multiple_of(tl.where(valid, offset, 0), (RUN, RUN)) + lane % RUN
        for part in tl.static_range(OP.mix.columns):
            tile = tl.load(
                pointer + part * (part_stride if OP.along_pixels else PART) + offset, valid, other=0.0
            )
            parts = parts + (tile if OP.pixels_last else tl.trans(tile),)
    return parts + before + after


@triton.jit
def prefetch(
    source: tl.tuple,
    first_pixel: tl.tensor,
    first_row: tl.tensor,
    OP: tl.constexpr,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> tl.tuple:
    """Fetches a step ahead what registers must rework. Triton itself pipelines the other loads."""
    nothing = (source[3],)  # a loop cannot carry an empty tuple
    return fetch(source, first_pixel, first_row, OP, ROWS, PIXELS) if OP.reworked else nothing


@triton.jit
def _neighbours(lanes: tl.tuple, row_length: tl.tensor) -> tl.tuple:
    """The pixels before and after each run of a tile of whole rows, whose length is a power of two."""
    RUNS: tl.constexpr = lanes[0].shape[1]
    RUN: tl.constexpr = len(lanes)
    run = tl.broadcast_to(tl.arange(0, RUNS)[None, :], lanes[0].shape)
    place, zero = (run * RUN) & (row_length - 1), tl.zeros_like(lanes[0])
    before = tl.where(place > 0, tl.gather(lanes[RUN - 1], (run - 1) & (RUNS - 1), 1), zero)
    return before, tl.where(place + RUN < row_length, tl.gather(lanes[0], (run + 1) & (RUNS - 1), 1), zero)


@triton.jit
def tiles(
    loaded: tl.tuple,
    source: tl.tuple,
    first_pixel: tl.tensor,
    first_row: tl.tensor,
    OP: tl.constexpr,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """A (ROWS, PIXELS) tile per real convolution and shift. `loaded` is what `prefetch` gave for it."""
    PARTS: tl.constexpr = OP.mix.columns
    if not OP.reworked:
        loaded = fetch(source, first_pixel, first_row, OP, ROWS, PIXELS)
    result = ()
    for r in tl.static_range(OP.mix.rows):
        mixed = rounded(mix_row(loaded[:PARTS], OP.mix, r), PRECISION)
        if OP.halo == 0:
            result = result + (mixed,)
        else:
            lanes = unzip(mixed)
            if OP.halo == 1:
                before, after = _neighbours(lanes, source[2][OP.dims - 1])
                lanes = (before,) + lanes + (after,)
            else:
                before = rounded(mix_row(loaded[PARTS : 2 * PARTS], OP.mix, r), PRECISION)
                after = rounded(mix_row(loaded[2 * PARTS :], OP.mix, r), PRECISION)
                lanes = unzip(before) + lanes + unzip(after)
            for shift in tl.static_range(OP.shifts):
                result = result + (window(lanes, OP.halo + OP.first_shift + shift * OP.shift_step, OP.run),)
    return result
