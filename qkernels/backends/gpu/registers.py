"""Triton helpers that compute on values already loaded."""

import triton
import triton.language as tl

from .specs import Mix


@triton.constexpr_function
def entry(matrix: Mix, row: int, column: int) -> float:
    return matrix.entries[row][column]


@triton.constexpr_function
def _leading(matrix: Mix, row: int, first: int, count: int) -> float:
    return next((value for value in matrix.entries[row][first : first + count] if value), 0)


@triton.constexpr_function
def _terms(matrix: Mix, row: int) -> int:
    return sum(value != 0 for value in matrix.entries[row])


@triton.jit
def _combine(
    blocks: tl.tuple, MIX: tl.constexpr, ROW: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    # Sums by halves, each up to its leading sign, so that rows share their partial sums:
    # a 4×4 matrix of signs takes eight additions.
    HALF: tl.constexpr = COUNT // 2
    if COUNT == 1:
        total = blocks[FIRST]
    elif _leading(MIX, ROW, FIRST + HALF, HALF) == 0:
        total = _combine(blocks, MIX, ROW, FIRST, HALF)
    elif _leading(MIX, ROW, FIRST, HALF) == 0:
        total = _combine(blocks, MIX, ROW, FIRST + HALF, HALF)
    elif _leading(MIX, ROW, FIRST, HALF) == _leading(MIX, ROW, FIRST + HALF, HALF):
        total = _combine(blocks, MIX, ROW, FIRST, HALF) + _combine(blocks, MIX, ROW, FIRST + HALF, HALF)
    else:
        total = _combine(blocks, MIX, ROW, FIRST, HALF) - _combine(blocks, MIX, ROW, FIRST + HALF, HALF)
    return total


@triton.constexpr_function
def _copied(matrix: Mix, row: int) -> int:
    """The block that a row only copies, or -1."""
    entries = matrix.entries[row]
    return entries.index(1) if 1 in entries and entries.count(0) == len(entries) - 1 else -1


@triton.jit
def mix_row(blocks: tl.tuple, MIX: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """One row of a matrix of 0 and ±1 times the blocks. 16-bit values are added two at a time."""
    if _copied(MIX, ROW) >= 0:
        total = blocks[_copied(MIX, ROW)]
    else:
        total = _combine(blocks, MIX, ROW, 0, MIX.columns)
        if _leading(MIX, ROW, 0, MIX.columns) < 0:
            total = -total
    return total


@triton.jit
def unzip(runs: tl.tensor) -> tl.tuple:
    """(A, B, n) as n blocks of (A, B)."""
    A: tl.constexpr = runs.shape[0]
    B: tl.constexpr = runs.shape[1]
    HALF: tl.constexpr = runs.shape[2] // 2
    if HALF == 1:
        even, odd = tl.split(runs)
        lanes = (even, odd)
    else:
        even, odd = tl.split(tl.reshape(runs, (A, B, HALF, 2)))
        evens, odds = unzip(even), unzip(odd)
        lanes = ()
        for lane in tl.static_range(HALF):
            lanes = lanes + (evens[lane], odds[lane])
    return lanes


@triton.jit
def _interleave(lanes: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    if COUNT == 1:
        joined = lanes[FIRST].to(
            tl.int16 if lanes[0].dtype.primitive_bitwidth == 16 else tl.int32, bitcast=True
        )
    else:
        even = _interleave(lanes, FIRST, 2 * STEP, COUNT // 2)
        joined = tl.join(even, _interleave(lanes, FIRST + STEP, 2 * STEP, COUNT // 2))
    return joined


@triton.jit
def window(lanes: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`COUNT` blocks of (A, B), from `FIRST` on, zipped to (A, B * COUNT)."""
    bits = tl.reshape(_interleave(lanes, FIRST, 1, COUNT), (lanes[0].shape[0], lanes[0].shape[1] * COUNT))
    # Zipped as integers: Triton 3.6 fails on a reshape that feeds a matrix instruction directly.
    return bits.to(lanes[0].dtype, bitcast=True)


@triton.jit
def rounded(block: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Tensor cores cut float32 down to TF32, which shrinks every result. Half a step first makes it round."""
    if PRECISION == "tf32":
        nudged = (block.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
        block = tl.where(block == block, nudged, block)
    return block
