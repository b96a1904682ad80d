"""The weight and bias gradients. Slabs of pixels are reduced apart and then summed in a fixed order,
so that there are no atomics and results repeat bit for bit."""

import triton
import triton.language as tl

from .operands import channel_index, fetch, prefetch, tiles
from .registers import entry
from .specs import BIAS_BLOCK

_BIASES = tl.constexpr(BIAS_BLOCK)
_AT_ONCE = tl.constexpr(1024)  # partial sums that a program reads in one step


@triton.jit
def sum_channels(
    dy: tl.tuple,
    biases: tl.tensor,
    start: tl.tensor,
    steps: tl.tensor,
    first_column: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Sums every `S.siblings`-th tile of pixels from `start` on."""
    T: tl.constexpr = S.tile
    OP: tl.constexpr = S.plain
    sums = ()
    for _ in tl.static_range(OP.mix.columns):
        sums = sums + (tl.zeros((T.columns, T.pixels), tl.float32),)
    for step in tl.range(0, steps, S.siblings, num_stages=T.stages):
        parts = fetch(dy, start + step * T.pixels, first_column, OP, T.columns, T.pixels)
        updated = ()
        for part in tl.static_range(OP.mix.columns):
            updated = updated + (sums[part] + parts[part].to(tl.float32),)
        sums = updated
    column = first_column + tl.arange(0, T.columns)
    for part in tl.static_range(OP.mix.columns):
        channel = channel_index(column, dy[4], OP) + part * OP.groups * OP.width
        tl.store(biases + channel, tl.sum(sums[part], 1), column < OP.channels)


@triton.jit
def _sum_products(
    x: tl.tuple,
    dy: tl.tuple,
    partial: tl.tensor,
    start: tl.tensor,
    steps: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    FIRST: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """One tile of `S.together` of the real convolutions, for each shift."""
    T: tl.constexpr = S.tile
    totals = ()
    for _ in tl.static_range(S.together * S.shifts):
        totals = totals + (tl.zeros((T.rows, T.columns), tl.float32),)
    x_ahead = prefetch(x, start, first_row, S.source, T.rows, T.pixels)
    dy_ahead = prefetch(dy, start, first_column, S.other, T.columns, T.pixels)
    for step in range(steps):
        pixel = start + step * T.pixels
        inputs = tiles(x_ahead, x, pixel, first_row, S.source, T.rows, T.pixels, S.precision)
        gradients = tiles(dy_ahead, dy, pixel, first_column, S.other, T.columns, T.pixels, S.precision)
        x_ahead = prefetch(x, pixel + T.pixels, first_row, S.source, T.rows, T.pixels)
        dy_ahead = prefetch(dy, pixel + T.pixels, first_column, S.other, T.columns, T.pixels)
        updated = ()
        for index in tl.static_range(S.together * S.shifts):
            input, gradient = inputs[FIRST + index // S.shifts], gradients[FIRST * S.shifts + index]
            updated = updated + (tl.dot(input, tl.trans(gradient), totals[index], S.precision),)
        totals = updated

    MATRIX: tl.constexpr = S.source.rows * S.other.channels
    row, column = first_row + tl.arange(0, T.rows), first_column + tl.arange(0, T.columns)
    results = (
        partial + (x[4] * S.rank + FIRST) * (S.shifts * MATRIX) + row[:, None] * S.other.channels + column
    )
    valid = (row < S.source.rows)[:, None] & (column < S.other.channels)
    for index in tl.static_range(S.together * S.shifts):
        tl.store(results + index * MATRIX, totals[index], valid)


@triton.jit
def correlate(
    x: tl.tensor,
    dy: tl.tensor,
    partial: tl.tensor,
    x_view: tl.tuple,
    dy_view: tl.tuple,
    anchors: tl.tuple,
    pixels: tl.tensor,
    steps: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program sums a tile of the weight's gradient over one slab of `steps` tiles of pixels.

    A slab of `partial` is (group, real convolution, shift, row, column), then the bias's (sibling, channel).
    """
    T: tl.constexpr = S.tile
    program = tl.program_id(0).to(tl.int64 if S.wide else tl.int32)
    sibling, program = (program % S.siblings).to(tl.int32), program // S.siblings
    first_column = (program % S.column_tiles).to(tl.int32) * T.columns
    group = program // S.column_tiles % S.source.groups
    slab = program // (S.column_tiles * S.source.groups)
    start, end = slab * steps * T.pixels, tl.minimum((slab + 1) * steps * T.pixels, pixels)
    partial += slab * S.slab_size

    inputs, gradients = (x, x_view, anchors, end, group), (dy, dy_view, anchors, end, group)
    if S.has_bias:
        biases = partial + S.weight_size + sibling * S.outputs
        sum_channels(gradients, biases, start + sibling * T.pixels, steps, first_column, S)
    first_row = sibling // S.shares * T.rows
    for share in tl.static_range(S.shares):
        if sibling % S.shares == share:
            _sum_products(
                inputs, gradients, partial, start, steps, first_row, first_column, share * S.together, S
            )


@triton.jit
def sum_slabs(partial: tl.tensor, dw: tl.tensor, db: tl.tensor, slabs: tl.tensor, S: tl.constexpr) -> None:
    """Sums the slabs and undoes the weight's mix or folding. The last programs take the bias."""
    SUM_BLOCK: tl.constexpr = S.sum_block
    SUM_SLABS: tl.constexpr = _AT_ONCE // SUM_BLOCK
    INPUTS: tl.constexpr = S.source.width
    FILTERS: tl.constexpr = S.other.width
    PARTS: tl.constexpr = S.weight_mix.columns
    PART_SIZE: tl.constexpr = S.source.groups * FILTERS * INPUTS * S.taps
    MATRIX: tl.constexpr = S.source.rows * S.other.channels
    WEIGHT_PROGRAMS: tl.constexpr = (PART_SIZE + SUM_BLOCK - 1) // SUM_BLOCK
    program = tl.program_id(0).to(tl.int64 if S.wide else tl.int32)

    if program < WEIGHT_PROGRAMS:
        lane = tl.arange(0, SUM_SLABS).to(program.dtype)[:, None]
        index = program * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
        column, channel = index % FILTERS, index // FILTERS % INPUTS
        tap, group = index // (FILTERS * INPUTS) % S.taps, index // (FILTERS * INPUTS * S.taps)
        row = tap // S.shifts * S.source.padded + channel
        offset = (group * (S.rank * S.shifts) + tap % S.shifts) * MATRIX + row * S.other.channels + column
        totals = ()
        for _ in tl.static_range(PARTS):
            totals = totals + (tl.zeros((SUM_SLABS, SUM_BLOCK), tl.float32),)
        for first in range(0, slabs, SUM_SLABS):
            values = partial + (first + lane) * S.slab_size + offset
            valid = (first + lane < slabs) & (index < PART_SIZE)
            updated = ()
            for part in tl.static_range(PARTS):
                total = totals[part]
                for slot in tl.static_range(S.weight_mix.rows):
                    if entry(S.weight_mix, slot, part) != 0:
                        if S.tile.folded:
                            block = values + (
                                slot // PARTS * FILTERS + slot % PARTS * INPUTS * S.other.channels
                            )
                        else:
                            block = values + slot * S.shifts * MATRIX
                        total += entry(S.weight_mix, slot, part) * tl.load(block, valid, other=0.0)
                updated = updated + (total,)
            totals = updated
        weights = dw + ((group * FILTERS + column) * INPUTS + channel) * S.taps + tap
        for part in tl.static_range(PARTS):
            tl.store(weights + part * PART_SIZE, tl.sum(totals[part], 0), index < PART_SIZE)
    elif S.has_bias:
        output = (program - WEIGHT_PROGRAMS) * _BIASES + tl.arange(0, _BIASES)
        sums = tl.zeros((_AT_ONCE // _BIASES, _BIASES), tl.float32)
        for first in range(0, slabs * S.siblings, _AT_ONCE // _BIASES):
            share = tl.arange(0, _AT_ONCE // _BIASES).to(program.dtype)[:, None] + first
            biases = (
                partial
                + share // S.siblings * S.slab_size
                + S.weight_size
                + share % S.siblings * S.outputs
                + output
            )
            sums += tl.load(biases, (share // S.siblings < slabs) & (output < S.outputs), other=0.0)
        tl.store(db + output, tl.sum(sums, 0), output < S.outputs)
