"""Chooses each pass's form and cuts it into jobs, by a fixed estimate of its cycles. Nothing is timed."""

from collections.abc import Iterator
from math import lcm, prod
from typing import NamedTuple

from ...problem import Sizes
from .boxes import (
    CACHE,
    MOST_PIXELS,
    MOST_SCRATCH,
    SHARED_CACHE,
    WAKING_THREADS,
    Form,
    Layout,
    Tiling,
    boxes_of,
    ceil,
    reach,
)
from .lowering import Convolution
from .thin import ThinPlanner

PATCH = 6  # the side of the sources that one of Winograd's tiles reads
# Cycles, measured with AVX-512 on Zen 5.
PLACING_A_BOX = 1_500
RUN, RUN_FROM_MEMORY = 250, 900  # starting on one vector's rows of pixels
PACKED_RUN = 120
PAIRING = 1.5  # of one vector
TRANSFORM = 90  # of one vector of one tile


def _useful_share(c: Convolution, axis: int) -> float:
    """Of an axis's pairs of result and tap, the share that reads the image rather than padding."""
    size, down = c.result_size[axis], c.down[axis]
    starts = [c.shift[axis] + tap * c.step[axis] for tap in range(c.kernel[axis])]
    spans = [min(size, ceil(c.source_size[axis] - at, down)) - max(0, ceil(-at, down)) for at in starts]
    return sum(max(span, 0) for span in spans) / (size * len(starts))


class _Work(NamedTuple):
    """One box of one group. Times are in cycles."""

    held: float  # bytes of scratch
    filters: int  # packed vectors of weights, which the products read once
    sources: float  # the time to read and transform them
    results: float
    products: float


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
        self.results = ceil(conv.results * parts, lanes)  # in vectors
        self.sources = self.results if conv.depthwise else ceil(conv.sources * parts, lanes)
        self.tile = PATCH + 1 - conv.kernel[3]
        self.useful = [_useful_share(conv, axis) for axis in range(4)]
        # A chunk is a whole number of the multiplier's widest blocks.
        self.chunks = ceil(self.results, 4 if lanes == 16 else 12)
        result_bytes = 4 * parts * conv.groups * conv.results * prod(conv.result_size)
        source_bytes = 4 * lanes * conv.groups * self.sources * prod(conv.source_size)
        self.large = source_bytes + result_bytes > 2 * SHARED_CACHE
        # Channels-last, streaming pays only where one store follows another.
        whole_lines = conv.groups == 1 and parts * conv.results in (4, lanes)
        self.stream = result_bytes > SHARED_CACHE and (
            layout.packed_result or whole_lines or not self.channels_last
        )

    def best(self) -> Tiling:
        return min(self.candidates())[1]

    def candidates(self) -> Iterator[tuple[float, Tiling]]:
        """Each tiling worth trying, after its cycles."""
        c = self.conv
        yield from ThinPlanner(c, self.gradient, self.layout, self.lanes, self.large).candidates(
            self.threads, self.stream
        )
        for form in self._forms():
            trims = [False, True] if prod(c.up) == 1 and prod(self.useful) < 0.97 else [False]
            for box in self._boxes(form):
                for trim in [False] if form == Form.WINOGRAD else trims:
                    yield from self._shared_out(box, form, trim)

    def _forms(self) -> Iterator[Form]:
        c = self.conv
        yield Form.DIRECT
        if c.depthwise:
            return
        # Rounding the mixed values of Hamilton's eight products would lose small parts.
        if self.layout.pairs and self.sheets == 1:
            yield Form.PAIRED
        # Dilated tiles interleave, and a box holds all that do.
        fits = self.tile**2 * abs(prod(c.step[2:])) <= MOST_PIXELS // 2
        if c.kernel[2:] in ((3, 3), (5, 5)) and prod(c.down + c.up) == 1 and fits:
            yield Form.WINOGRAD

    def _boxes(self, form: Form) -> list[Sizes]:
        c, unit = self.conv, list(self.conv.up)
        if form == Form.WINOGRAD:
            unit[2:] = (self.tile * abs(step) for step in c.step[2:])
        elif form == Form.PAIRED and self.gradient:
            unit[max((axis for axis in range(4) if c.result_size[axis] > 1), default=0)] = 2
        return boxes_of(
            c.result_size, tuple(map(lcm, unit, self.layout.pool)), 8 if self.channels_last else 32
        )

    def _tiles(self, box: Sizes) -> int:
        """Under a dilation tiles interleave, and those that start outside the image are left out."""
        count = box[0] * box[1]
        for length, step in zip(
            map(min, box[2:], self.conv.result_size[2:]), self.conv.step[2:], strict=True
        ):
            units, rest = divmod(length, self.tile * abs(step))
            count *= units * abs(step) + min(rest, abs(step))
        return count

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
        loaded = ceil(run, self.lanes) * self.lanes
        return padding + prod(inside) / run * (loaded * pixel + (RUN_FROM_MEMORY if self.large else RUN))

    def _work(self, box: Sizes, form: Form, trim: bool) -> _Work:
        c, read, winograd = self.conv, reach(self.conv, box), form == Form.WINOGRAD
        planes = self.sheets * (PATCH**2 if winograd else 1)
        taps = c.kernel[1] if winograd else prod(c.kernel)
        items = self._tiles(box) if winograd else prod(box)
        source_items = items // box[1] * read[1] if winograd else prod(read)
        held = 4 * self.lanes * planes * (self.sources * source_items + self.results / self.chunks * items)
        spilling = 1 + 0.12 * min(max(held / CACHE - 0.6, 0), 1) + 0.1 * (held / SHARED_CACHE) ** 2

        transform = winograd * self.sheets * TRANSFORM
        reading = self._moving(read, c.source_size, self.layout.packed_source)
        writing = self._moving(box, c.result_size, self.layout.packed_result)
        sources = self.sources * (reading + transform * source_items) * spilling
        results = self.results * (writing + transform * items) * spilling
        filters = planes * self.results * c.sources * taps
        terms = filters * items / prod(c.up)
        if form == Form.PAIRED:
            sources += PAIRING * self.sources * source_items
            results += PAIRING * self.results * items * self.gradient
            terms *= 0.5 if self.gradient else ceil(self.sources, 2) / self.sources
        products = terms / 2 + planes * self.results * (items + 10)
        if trim:
            # Each span along an edge is a product of its own, which needs tables and reads the weights again.
            edges = zip(c.kernel, self.useful, c.result_size, box, strict=True)
            spans = prod(1 + (k - 1) / ceil(size, n) for k, useful, size, n in edges if useful < 1)
            entries = taps * (items + 50 if self.gradient else spans * (c.sources + 20))
            rebuilt = self.threads * box[0] / c.result_size[0] if box[1:] == c.result_size[1:] else 1
            reread = planes * self.results * taps * 8 if self.gradient else filters * spans
            held += 8 * entries
            products = (products + reread) * prod(self.useful) + 3 * entries * rebuilt
        return _Work(held, filters, sources, results, products)

    def _shared_out(self, box: Sizes, form: Form, trim: bool) -> Iterator[tuple[float, Tiling]]:
        """Each way to share these boxes among the threads."""
        c, work = self.conv, self._work(box, form, trim)
        boxes = prod(map(ceil, c.result_size, box))
        packing = (
            2 + PAIRING * (form == Form.PAIRED)
        ) * work.filters + 6 * self.sheets * self.results * c.sources * prod(c.kernel)
        # Only the products leave the caches free to prefetch, but strided reading gains in any case.
        strided = self.channels_last and max(self.sources, self.results) > 1
        prefetch = self.large and (strided or work.products > 2 * (work.sources + work.results))

        for threads in {1, self.threads}:
            for splits in {min(self.chunks, n) for n in (1, threads, ceil(threads, boxes * c.groups))}:
                share = ceil(self.chunks, splits) / self.chunks
                cached = (
                    work.held + 4 * self.lanes * work.filters * share < CACHE or boxes * splits <= threads
                )
                weights = work.filters * (0.5 if cached else 3 if self.gradient else 2)
                job = PLACING_A_BOX + work.sources + share * (work.results + work.products + weights)
                if self.gradient:
                    slabs = min(boxes, ceil(threads, splits * c.groups))
                    slab = ceil(boxes, slabs) * job + share * packing * min(slabs, 2)
                    cycles = ceil(slabs * splits * c.groups, threads) * slab
                else:
                    slabs, jobs = 1, ceil(boxes * splits * c.groups, threads)
                    cycles = jobs * job + share * packing * min(jobs, c.groups) * (1 if cached else 1.5)
                cycles = cycles * max(1, work.held / MOST_SCRATCH) ** 2 + WAKING_THREADS * (threads > 1)
                # Where the two are close, Winograd's larger scratch suffers more from a busy cache.
                cycles *= 1.15 if form == Form.WINOGRAD and self.layout.pairs and self.sheets == 1 else 1
                aligned = prod(self.layout.pool) > 1
                tiling = Tiling(
                    form, aligned, trim, box, self.chunks, splits, slabs, self.stream, prefetch, threads
                )
                yield cycles, tiling
