"""The forward pass and the input gradient: one implicit matrix product, with the mixes in registers."""

import triton
import triton.language as tl

from .epilogue import activated, store_moments
from .operands import channel_index, prefetch, tiles
from .registers import entry, mix_row, rounded

PACK_BLOCK = tl.constexpr(256)


@triton.jit
def pack_weight(weight: tl.tensor, packed: tl.tensor, strides: tl.tuple, S: tl.constexpr) -> None:
    """Writes (group, real convolution, shift, column, row), mixed, and padded with zeros to whole tiles."""
    ROWS: tl.constexpr = S.row_tiles * S.tile.rows
    COLUMNS: tl.constexpr = S.column_tiles * S.tile.columns
    index = tl.program_id(0).to(tl.int64 if S.wide else tl.int32) * PACK_BLOCK + tl.arange(0, PACK_BLOCK)
    row, column, matrix = index % ROWS, index // ROWS % COLUMNS, index // (ROWS * COLUMNS)
    shift, slot, group = matrix % S.shifts, matrix // S.shifts % S.rank, matrix // (S.shifts * S.rank)
    channel, tap = row % S.source.padded, row // S.source.padded * S.shifts + shift
    valid = (row < S.source.rows) & (channel < S.source.channels) & (column < S.other.channels)

    if S.tile.folded:
        slot = column // S.other.width * S.weight_mix.columns + channel // S.source.width
    channel, column = channel % S.source.width, column % S.other.width
    FILTERS: tl.constexpr = S.source.width if S.transposed else S.other.width
    output, input = (channel, column) if S.transposed else (column, channel)
    offset = (group * FILTERS + output) * strides[0] + input * strides[1] + tap * strides[2]

    total = tl.zeros((PACK_BLOCK,), tl.float32)
    for part in tl.static_range(S.weight_mix.columns):
        scale = tl.zeros((PACK_BLOCK,), tl.float32)
        for each in tl.static_range(S.weight_mix.rows):
            if entry(S.weight_mix, each, part) != 0:
                scale = tl.where(slot == each, entry(S.weight_mix, each, part), scale)
        filters = weight + (part * S.source.groups * FILTERS) * strides[0].to(index.dtype)
        total += scale * tl.load(filters + offset, valid & (scale != 0), other=0.0).to(tl.float32)
    tl.store(packed + index, rounded(total, S.precision))


@triton.jit
def _channels(target: tl.tuple, PART: tl.constexpr, OP: tl.constexpr) -> tl.tensor:
    _result, _bias, _moments, first_pixel, _end, _area, column, group = target
    return channel_index(column, group, OP).to(first_pixel.dtype) + PART * OP.groups * OP.width


@triton.jit
def _finished(values: tl.tensor, target: tl.tuple, PART: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """One part's (channels, pixels), as they will be stored."""
    result, bias, _moments, _first_pixel, _end, _area, column, _group = target
    if S.tile.flipped:
        values = tl.trans(values)
    if S.has_bias:
        channel = _channels(target, PART, S.other)
        values += tl.load(bias + channel, column < S.other.channels).to(tl.float32)[:, None]
    return activated(values, S.epilogue.slope).to(result.dtype.element_ty)


@triton.jit
def _store(values: tl.tensor, target: tl.tuple, PART: tl.constexpr, S: tl.constexpr) -> None:
    OP: tl.constexpr = S.other
    result, _bias, moments, first_pixel, end, area, column, _group = target
    pixel, channel = first_pixel + tl.arange(0, S.tile.pixels), _channels(target, PART, OP)
    if OP.along_pixels:
        by_channel, by_pixel = channel * area, pixel // area * area * S.outputs + pixel % area
        inside = pixel // OP.run * OP.run < end  # one mask per run
    else:
        by_channel, by_pixel, inside = channel, pixel * S.outputs, pixel < end
    if OP.pixels_last:
        offset, valid = by_channel[:, None] + by_pixel, (column < OP.channels)[:, None] & inside
    else:
        offset, valid = by_pixel[:, None] + by_channel, inside[:, None] & (column < OP.channels)
    offset = tl.max_contiguous(tl.multiple_of(offset, (1, OP.run)), (1, OP.run))
    tl.store(result + offset, values if OP.pixels_last else tl.trans(values), valid)
    if S.epilogue.moments:
        counts, real = True if S.epilogue.whole_tiles else pixel[None, :] < end, column[:, None] < OP.channels
        store_moments(moments, values, counts, first_pixel, end, channel[:, None], real, S.tile.pixels)


@triton.jit
def _products(
    source: tl.tuple,
    weights: tl.tensor,
    first_pixel: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """One tile of `COUNT` of the real convolutions. The compiler drops the loads that only others need."""
    T: tl.constexpr = S.tile
    sums = ()
    for _ in tl.static_range(COUNT):
        sums = sums + (tl.zeros((T.pixels, T.columns) if T.flipped else (T.columns, T.pixels), tl.float32),)
    ahead = prefetch(source, first_pixel, 0, S.source, T.rows, T.pixels)
    for row in range(0, S.row_tiles * T.rows, T.rows):
        inputs = tiles(ahead, source, first_pixel, row, S.source, T.rows, T.pixels, S.precision)
        ahead = prefetch(source, first_pixel, row + T.rows, S.source, T.rows, T.pixels)
        updated = ()
        for r in tl.static_range(COUNT):
            total = sums[r]
            for index in tl.static_range((FIRST + r) * S.shifts, (FIRST + r + 1) * S.shifts):
                filters = tl.load(weights + (index * S.packed_size + row))
                if T.flipped:
                    total = tl.dot(tl.trans(inputs[index]), tl.trans(filters), total, S.precision)
                else:
                    total = tl.dot(filters, inputs[index], total, S.precision)
            updated = updated + (total,)
        sums = updated
    return sums


@triton.jit
def convolve(
    tensor: tl.tensor,
    packed: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    moments: tl.tensor,
    view: tl.tuple,
    anchors: tl.tuple,
    area: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program computes a tile of pixels × channels. `end` counts the result's pixels."""
    T: tl.constexpr = S.tile

    # Programs that read the same pixels are neighbours. The grid has one axis, as only that passes 65,535.
    program = tl.program_id(0).to(tl.int64 if S.wide else tl.int32)
    share, program = program % S.shares, program // S.shares
    column = program % S.column_tiles * T.columns + tl.arange(0, T.columns)
    group = program // S.column_tiles % S.source.groups
    first_pixel = program // (S.column_tiles * S.source.groups) * T.pixels
    weights = packed + group * (S.rank * S.shifts * S.packed_size)
    weights += column[:, None] * (S.row_tiles * T.rows) + tl.arange(0, T.rows)

    source = (tensor, view, anchors, end, group)
    target = (result, bias, moments, first_pixel, end, area, column, group)
    if S.shares > 1:
        for part in tl.static_range(S.shares):
            if share == part:
                values = _products(source, weights, first_pixel, part, 1, S)[0]
                _store(_finished(values, target, part, S), target, part, S)
    else:
        sums = ()
        for first in tl.static_range(0, S.rank, S.together):
            sums = sums + _products(source, weights, first_pixel, first, S.together, S)
        # All parts are rounded first, which frees the sums' registers for the statistics.
        stored = ()
        for part in tl.static_range(S.output_mix.rows):
            stored = stored + (_finished(mix_row(sums, S.output_mix, part), target, part, S),)
        for part in tl.static_range(S.output_mix.rows):
            _store(stored[part], target, part, S)
