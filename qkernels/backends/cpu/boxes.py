"""How a pass is cut up, and the facts about a core that the estimates of every form share."""

from enum import IntEnum
from itertools import product as cartesian
from math import prod
from typing import NamedTuple

from ...problem import Problem, Sizes
from .lowering import Convolution, lower

CACHE = 1 << 20  # a core's second-level cache
SHARED_CACHE = 4 << 20  # its fair part of the third; tensors larger than this come from memory
MOST_SCRATCH = 16 << 20  # for one box, unless even the smallest needs more
MOST_PIXELS = 1 << 13
WAKING_THREADS = 12_000  # cycles


class Form(IntEnum):
    DIRECT = 0
    PAIRED = 1
    WINOGRAD = 2
    THIN = 3


class Tiling(NamedTuple):
    """The fields of its namesake in csrc/problem.h."""

    form: Form
    aligned: bool
    trim: bool
    box: Sizes
    chunks: int
    splits: int
    slabs: int
    stream: bool
    prefetch: bool
    threads: int


class Layout(NamedTuple):
    """Of a pass's images."""

    channels_last: bool
    packed_source: bool = False
    packed_result: bool = False
    pool: Sizes = (1, 1, 1, 1)  # a box of results holds whole windows
    pairs: bool = False  # they are bfloat16, which this processor multiplies two at a time


def ceil(n: int, d: int) -> int:
    return -(-n // d)


def reach(c: Convolution, box: Sizes) -> Sizes:
    """The size of the box of sources that a box of results reads."""
    axes = zip(box, c.down, c.up, c.kernel, c.step, strict=True)
    return tuple(((n - 1) * down + (taps - 1) * abs(step)) // up + 1 for n, down, up, taps, step in axes)


def too_large(problem: Problem) -> str | None:
    """The kernels' tables hold 32-bit offsets into one box's scratch."""
    for c in (lower(problem, False), lower(problem, True)):
        if (c.sources + 4) * prod(reach(c, c.up)) >= 1 << 24:
            return (
                f"kernel={problem.kernel}, stride={problem.stride} and dilation={problem.dilation} over "
                f"{c.sources} channels make a window of more than 2²⁴ values"
            )
    return None


def _lengths(size: int, unit: int) -> list[int]:
    """Box lengths that cut an axis evenly, in whole units."""
    units = ceil(size, unit)
    limits = [limit for power in range(11) for limit in (2**power, 3 * 2**power)]
    return sorted({ceil(units, ceil(units, limit)) * unit for limit in limits})


def boxes_of(size: Sizes, unit: Sizes, shortest_row: int) -> list[Sizes]:
    """Short pieces of rows waste most of each load and each fetch from memory."""
    batch, depths, heights, widths = map(_lengths, size, unit)
    shortest = min(widths[-1], shortest_row)
    boxes = list(cartesian(batch[:1], depths, heights, [width for width in widths if width >= shortest]))
    # A box takes several samples only once it holds a whole one.
    boxes += [(n, *boxes[-1][1:]) for n in batch[1:]]
    return [box for box in boxes if prod(box) <= max(MOST_PIXELS, prod(boxes[0]))]
