"""Chooses each pass's form and cuts it into jobs, by a fixed estimate of its cycles. Nothing is timed."""

from collections.abc import Iterator
from itertools import product as cartesian
from math import prod
from typing import NamedTuple

from ...problem import Problem, Sizes
from .lowering import Convolution, lower

TILE, POINTS = 4, 36
CACHE = 768 << 10  # the part of a core's second-level cache that a box may fill
MOST_BYTES = 16 << 20  # of one box's scratch


class Tiling(NamedTuple):
    """The fields of its namesake in csrc/problem.h."""

    winograd: bool
    box: Sizes
    chunks: int
    splits: int
    slabs: int
    share_weights: bool
    stream: bool
    threads: int


def _ceil(n: int, d: int) -> int:
    return -(-n // d)


def _reach(c: Convolution, box: Sizes) -> list[int]:
    """The size of the source box that a box of results reads."""
    axes = zip(box, c.down, c.up, c.kernel, c.step, strict=True)
    return [((n - 1) * down + (taps - 1) * abs(step)) // up + 1 for n, down, up, taps, step in axes]


def too_large(problem: Problem) -> str | None:
    """The kernels' tables hold 32-bit offsets into the scratch of one box and one filter."""
    for c in (lower(problem, False), lower(problem, True)):
        floats = 16 * c.sources * max(prod(_reach(c, c.up)), prod(c.kernel))
        if floats >= 1 << 28:
            return f"one window of kernel={problem.kernel} over {c.sources} channels is too large to copy"
    return None


def _suits_winograd(c: Convolution) -> bool:
    return c.kernel[2:] == (3, 3) and prod(c.down + c.up) == abs(prod(c.step[2:])) == 1


def _lengths(size: int, unit: int) -> list[int]:
    """Box lengths that cut an axis evenly, in whole units."""
    units = _ceil(size, unit)
    limits = [limit for power in range(11) for limit in (2**power, 3 * 2**power)]
    return sorted({_ceil(units, _ceil(units, limit)) * unit for limit in limits})


def _boxes(c: Convolution, unit: Sizes) -> Iterator[Sizes]:
    """A box takes several samples only once it holds a whole one."""
    batch, *spatial = (_lengths(size, step) for size, step in zip(c.result_size, unit, strict=True))
    yield from cartesian([1], *spatial)
    yield from ((n, *(lengths[-1] for lengths in spatial)) for n in batch[1:])


def _estimate(
    c: Convolution, gradient: bool, channels_last: bool, lanes: int, threads: int, winograd: bool, box: Sizes
) -> tuple[float, Tiling]:
    parts, vector = len(c.source_mix[0]), 4 * lanes
    sheets = len(c.source_mix) // parts
    sources, results = (_ceil(channels * parts, lanes) for channels in (c.sources, c.results))
    chunks = _ceil(results, 64 // lanes if lanes < 16 else 4)
    reach, boxes = _reach(c, box), prod(map(_ceil, c.result_size, box))
    points, taps = (POINTS, c.kernel[1]) if winograd else (1, prod(c.kernel))
    items = prod(box) // (TILE * TILE if winograd else 1)
    source_items = items // box[1] * reach[1] if winograd else prod(reach)

    def moved(extent: Sizes | list[int], size: Sizes) -> float:
        run = 1
        for length, whole in zip(reversed(extent), reversed(size), strict=True):
            run *= min(length, whole)
            if length < whole:
                break
        return prod(extent) * (3 + 2 * sheets + (0 if channels_last else 48 / run))

    filters = sheets * points * results * c.sources * taps
    held = vector * sheets * points * (sources * source_items + _ceil(results, chunks) * items)
    read = sources * (moved(reach, c.source_size) + winograd * sheets * source_items * 100) + 1000
    rest = results * (moved(box, c.result_size) + winograd * sheets * items * 80)
    multiply = filters * (items / prod(c.up) / 2 + (3 if gradient else 2))
    rest += multiply * (1 + 0.1 * min(max(held / CACHE - 1, 0), 3))
    pack = filters * 4 + sheets * results * c.sources * prod(c.kernel) * 6

    best = None
    for splits in {1, min(chunks, 2), min(chunks, threads), min(chunks, _ceil(threads, boxes * c.groups))}:
        job = read + rest / chunks * _ceil(chunks, splits)
        slabs = min(boxes, _ceil(threads, splits * c.groups)) if gradient else 1
        if gradient:
            cycles = _ceil(slabs * splits * c.groups, threads) * (_ceil(boxes, slabs) * job + pack / splits)
        else:
            cycles = _ceil(boxes * splits * c.groups, threads) * job + pack * c.groups / threads
        stream = 4 * parts * c.groups * c.results * prod(c.result_size) > 16 << 20
        tiling = Tiling(
            winograd, box, chunks, splits, slabs, boxes > 1, stream, threads if cycles > 10000 else 1
        )
        if best is None or cycles < best[0]:
            best = cycles * max(1, held / MOST_BYTES), tiling
    assert best
    return best


def choose_tiling(c: Convolution, gradient: bool, channels_last: bool, lanes: int, threads: int) -> Tiling:
    forms = [(False, c.up), (True, (1, 1, TILE, TILE))][: 1 + _suits_winograd(c)]
    return min(
        _estimate(c, gradient, channels_last, lanes, threads, winograd, box)
        for winograd, unit in forms
        for box in _boxes(c, unit)
    )[1]
