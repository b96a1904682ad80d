"""Chooses each pass's form and cuts it into jobs, by a fixed estimate of its cycles. Nothing is timed."""

from collections.abc import Iterator
from itertools import product as cartesian
from math import lcm, prod
from typing import NamedTuple

from ...problem import Problem, Sizes
from .lowering import Convolution, lower

TILE, POINTS = 4, 36
CACHE = 1 << 20  # a core's second-level cache
SHARED_CACHE = 4 << 20  # its fair part of the third; tensors larger than this come from memory
MOST_SCRATCH = 16 << 20  # for one box, unless even the smallest needs more
MOST_PIXELS = 1 << 13
# Cycles, measured with AVX-512 on Zen 5.
WAKING_THREADS = 12_000
PLACING_A_BOX = 1_500
RUN, RUN_FROM_MEMORY = 250, 900  # starting on one vector's rows of pixels
PACKED_RUN = 120
TRANSFORM = 90  # of one vector of one tile


class Tiling(NamedTuple):
    """The fields of its namesake in csrc/problem.h."""

    winograd: bool
    aligned: bool
    trim: bool
    box: Sizes
    chunks: int
    splits: int
    slabs: int
    stream: bool
    prefetch: bool
    threads: int


def _ceil(n: int, d: int) -> int:
    return -(-n // d)


def _reach(c: Convolution, box: Sizes) -> Sizes:
    """The size of the box of sources that a box of results reads."""
    axes = zip(box, c.down, c.up, c.kernel, c.step, strict=True)
    return tuple(((n - 1) * down + (taps - 1) * abs(step)) // up + 1 for n, down, up, taps, step in axes)


def _useful_share(c: Convolution, axis: int) -> float:
    """Of an axis's pairs of result and tap, the share that reads the image rather than padding."""
    size, down = c.result_size[axis], c.down[axis]
    starts = [c.shift[axis] + tap * c.step[axis] for tap in range(c.kernel[axis])]
    spans = [min(size, _ceil(c.source_size[axis] - at, down)) - max(0, _ceil(-at, down)) for at in starts]
    return sum(max(span, 0) for span in spans) / (size * len(starts))


def too_large(problem: Problem) -> str | None:
    """The kernels' tables hold 32-bit offsets into one box's scratch."""
    for c in (lower(problem, False), lower(problem, True)):
        if (c.sources + 4) * prod(_reach(c, c.up)) >= 1 << 24:
            return (
                f"kernel={problem.kernel}, stride={problem.stride} and dilation={problem.dilation} over "
                f"{c.sources} channels make a window of more than 2²⁴ values"
            )
    return None


def _lengths(size: int, unit: int) -> list[int]:
    """Box lengths that cut an axis evenly, in whole units."""
    units = _ceil(size, unit)
    limits = [limit for power in range(11) for limit in (2**power, 3 * 2**power)]
    return sorted({_ceil(units, _ceil(units, limit)) * unit for limit in limits})


class _Work(NamedTuple):
    """One box of one group. Times are in cycles."""

    held: float  # bytes of scratch
    filters: int  # packed vectors of weights, which the products read once
    sources: float  # the time to read and transform them
    results: float
    products: float


class Layout(NamedTuple):
    """Of a pass's images."""

    channels_last: bool
    packed_source: bool = False
    packed_result: bool = False
    pool: Sizes = (1, 1, 1, 1)  # a box of results holds whole windows


class Planner:
    """The ways to run one pass. `gradient` is for the weight's gradient."""

    def __init__(self, conv: Convolution, gradient: bool, layout: Layout, lanes: int, threads: int) -> None:
        self.conv, self.gradient, self.layout, self.lanes, self.threads = (
            conv,
            gradient,
            layout,
            lanes,
            threads,
        )
        all_packed = layout.packed_source and layout.packed_result
        self.channels_last = (layout.channels_last or prod(conv.result_size[1:]) == 1) and not all_packed
        parts = len(conv.source_mix[0])
        self.sheets = len(conv.source_mix) // parts
        self.results = _ceil(conv.results * parts, lanes)  # in vectors
        self.sources = self.results if conv.depthwise else _ceil(conv.sources * parts, lanes)
        self.useful = [_useful_share(conv, axis) for axis in range(4)]
        # A chunk is a whole number of the multiplier's widest blocks.
        self.chunks = _ceil(self.results, 4 if lanes == 16 else 12)
        result_bytes = 4 * parts * conv.groups * conv.results * prod(conv.result_size)
        source_bytes = 4 * lanes * conv.groups * self.sources * prod(conv.source_size)
        self.large = source_bytes + result_bytes > 2 * SHARED_CACHE
        self.stream = result_bytes > SHARED_CACHE and (layout.packed_result or not self.channels_last)

    def best(self) -> Tiling:
        return min(self.candidates())[1]

    def candidates(self) -> Iterator[tuple[float, Tiling]]:
        """Each tiling worth trying, after its cycles."""
        c = self.conv
        for box in self._boxes(c.up):
            yield from self._shared_out(box, winograd=False, trim=False)
            if prod(c.up) == 1 and prod(self.useful) < 0.97:
                yield from self._shared_out(box, winograd=False, trim=True)
        if c.kernel[2:] == (3, 3) and prod(c.down + c.up) == abs(prod(c.step[2:])) == 1 and not c.depthwise:
            for box in self._boxes((1, 1, TILE, TILE)):
                yield from self._shared_out(box, winograd=True, trim=False)

    def _boxes(self, unit: Sizes) -> list[Sizes]:
        batch, depths, heights, widths = map(
            _lengths, self.conv.result_size, map(lcm, unit, self.layout.pool)
        )
        # Short pieces of rows waste most of each load and each fetch from memory.
        shortest = min(widths[-1], 8 if self.channels_last else 32)
        boxes = list(cartesian([1], depths, heights, [width for width in widths if width >= shortest]))
        # A box takes several samples only once it holds a whole one.
        boxes += [(n, *boxes[-1][1:]) for n in batch[1:]]
        return [box for box in boxes if prod(box) <= max(MOST_PIXELS, prod(boxes[0]))]

    def _moving(self, box: Sizes, size: Sizes, packed: bool) -> float:
        """Cycles to copy one vector of a box in or out. Each contiguous run starts cold."""
        inside, run = tuple(map(min, box, size)), 1
        for length, whole in zip(inside[:0:-1], size[:0:-1], strict=True):
            run *= length
            if length < whole:
                break
        padding, pixel = 2 * self.sheets * (prod(box) - prod(inside)), 3 + 3 * self.sheets
        if packed:
            return padding + prod(inside) * (pixel - 2 + PACKED_RUN / run)
        if self.channels_last:
            return padding + prod(inside) * (pixel + 8 / run)
        loaded = _ceil(run, self.lanes) * self.lanes
        return padding + prod(inside) / run * (loaded * pixel + (RUN_FROM_MEMORY if self.large else RUN))

    def _work(self, box: Sizes, winograd: bool, trim: bool) -> _Work:
        c, reach = self.conv, _reach(self.conv, box)
        planes = self.sheets * (POINTS if winograd else 1)
        taps = c.kernel[1] if winograd else prod(c.kernel)
        items = prod(box) // (TILE * TILE if winograd else 1)
        source_items = items // box[1] * reach[1] if winograd else prod(reach)
        held = 4 * self.lanes * planes * (self.sources * source_items + self.results / self.chunks * items)
        spilling = 1 + 0.12 * min(max(held / CACHE - 0.6, 0), 1) + 0.1 * (held / SHARED_CACHE) ** 2

        transform = winograd * self.sheets * TRANSFORM
        reading = self._moving(reach, c.source_size, self.layout.packed_source)
        writing = self._moving(box, c.result_size, self.layout.packed_result)
        sources = self.sources * (reading + transform * source_items) * spilling
        results = self.results * (writing + transform * items) * spilling
        filters = planes * self.results * c.sources * taps
        products = filters * items / prod(c.up) / 2 + planes * self.results * (items + 10)
        if trim:
            # Each span along an edge is a product of its own, which needs tables and reads the weights again.
            edges = zip(c.kernel, self.useful, c.result_size, box, strict=True)
            spans = prod(1 + (k - 1) / _ceil(size, n) for k, useful, size, n in edges if useful < 1)
            entries = taps * (items + 50 if self.gradient else spans * (c.sources + 20))
            rebuilt = self.threads * box[0] / c.result_size[0] if box[1:] == c.result_size[1:] else 1
            reread = planes * self.results * taps * 8 if self.gradient else filters * spans
            held += 8 * entries
            products = (products + reread) * prod(self.useful) + 3 * entries * rebuilt
        return _Work(held, filters, sources, results, products)

    def _shared_out(self, box: Sizes, winograd: bool, trim: bool) -> Iterator[tuple[float, Tiling]]:
        """Each way to share these boxes among the threads."""
        c, work = self.conv, self._work(box, winograd, trim)
        boxes = prod(map(_ceil, c.result_size, box))
        packing = 2 * work.filters + 6 * self.sheets * self.results * c.sources * prod(c.kernel)
        # Only the products leave the caches free to prefetch, but strided reading gains in any case.
        strided = self.channels_last and max(self.sources, self.results) > 1
        prefetch = self.large and (strided or work.products > 2 * (work.sources + work.results))

        for threads in {1, self.threads}:
            for splits in {min(self.chunks, n) for n in (1, threads, _ceil(threads, boxes * c.groups))}:
                share = _ceil(self.chunks, splits) / self.chunks
                cached = (
                    work.held + 4 * self.lanes * work.filters * share < CACHE or boxes * splits <= threads
                )
                weights = work.filters * (0.5 if cached else 3 if self.gradient else 2)
                job = PLACING_A_BOX + work.sources + share * (work.results + work.products + weights)
                if self.gradient:
                    slabs = min(boxes, _ceil(threads, splits * c.groups))
                    slab = _ceil(boxes, slabs) * job + share * packing * min(slabs, 2)
                    cycles = _ceil(slabs * splits * c.groups, threads) * slab
                else:
                    slabs, jobs = 1, _ceil(boxes * splits * c.groups, threads)
                    cycles = jobs * job + share * packing * min(jobs, c.groups) * (1 if cached else 1.5)
                cycles = cycles * max(1, work.held / MOST_SCRATCH) ** 2 + WAKING_THREADS * (threads > 1)
                aligned = prod(self.layout.pool) > 1
                tiling = Tiling(
                    winograd, aligned, trim, box, self.chunks, splits, slabs, self.stream, prefetch, threads
                )
                yield cycles, tiling
