"""The estimate of the thin form, whose lanes run over pixels: see csrc/thin.h."""

from collections.abc import Iterator
from math import prod

from ...problem import Sizes
from .boxes import CACHE, WAKING_THREADS, Form, Layout, Tiling, boxes_of, ceil, reach
from .lowering import Convolution

WIDEST = 8  # channels in one part of a group, on its narrower side
# Cycles, measured with AVX-512 on Zen 5.
PLACING_A_BOX = 600
ROW, VECTOR = 8, 3  # copying one channel
RUN, RUN_FROM_MEMORY = 30, 200  # starting on one channel's rows
SQUARE, INTERLEAVED = 45, 20  # a vector of channels-last pixels: of up to a vector of channels, and of four
SETTING_UP = 60  # one real convolution
TAP = 12  # packing it, or adding up its lanes
FIRST_CACHE = 40 << 10


class ThinPlanner:
    def __init__(self, conv: Convolution, gradient: bool, layout: Layout, lanes: int, large: bool) -> None:
        self.conv, self.gradient, self.layout, self.lanes, self.large = conv, gradient, layout, lanes, large
        self.groups, self.results = (conv.results, 1) if conv.depthwise else (conv.groups, conv.results)
        self.parts, self.rank = len(conv.source_mix[0]), len(conv.source_mix)

    def candidates(self, most_threads: int, stream: bool) -> Iterator[tuple[float, Tiling]]:
        c, layout = self.conv, self.layout
        plain = not (layout.packed_source or layout.packed_result)
        if not plain or c.down[3] * c.up[3] not in (1, 2, 4) or min(c.sources, self.results) > WIDEST:
            return
        # Channels-last, a chunk takes enough groups to fill its loads.
        together = ceil(self.lanes, min(c.sources, self.results)) if layout.channels_last else 1
        chunks = ceil(self.groups, together)
        groups = ceil(self.groups, chunks)
        packing = TAP * groups * self.rank * self.results * c.sources * prod(c.kernel)
        for box in boxes_of(c.result_size, (*c.up[:3], c.up[3] * self.lanes), 4 * self.lanes):
            held = 4 * self.rank * groups * (c.sources * prod(reach(c, box)) + self.results * prod(box))
            if held > 2 * CACHE:
                continue
            spilling = 1.1 + 0.15 * (held > FIRST_CACHE) + 0.5 * (held / CACHE) ** 2
            job = PLACING_A_BOX + spilling * self._cycles(box, groups)
            boxes = prod(map(ceil, c.result_size, box))
            for threads in {1, most_threads}:
                slabs = min(boxes, ceil(threads, chunks)) if self.gradient else boxes
                cycles = ceil(slabs * chunks, threads) * ceil(boxes, slabs) * job
                cycles += ceil(chunks, threads) * packing + WAKING_THREADS * (threads > 1)
                yield (
                    cycles,
                    Tiling(Form.THIN, False, False, box, chunks, 1, slabs, stream, self.large, threads),
                )

    def _cycles(self, box: Sizes, groups: int) -> float:
        c, padded = self.conv, reach(self.conv, box)
        sources, results = groups * c.sources, groups * self.results
        vectors, phases = prod(box) / self.lanes, prod(c.up)
        # A tap's load straddles two cache lines, and serves up to four results.
        tap = max(self.results / 2, ceil(self.results, 4))
        product = SETTING_UP * phases + vectors * (
            c.sources * prod(c.kernel) / phases * tap + 2 * self.results
        )
        mixing = (2 + (c.down[3] > 1)) * sources * prod(padded) / self.lanes + (
            2 + (c.up[3] > 1)
        ) * results * vectors
        moving = self._moving(padded, c.source_size, sources) + self._moving(box, c.result_size, results)
        return self.rank * (groups * product + mixing) + moving

    def _moving(self, box: Sizes, size: Sizes, channels: int) -> float:
        *outer, width = map(min, box, size)
        rows, vectors = prod(outer), ceil(width, self.lanes)
        if self.layout.channels_last:
            if channels * self.parts == 4:
                return rows * (ROW + width // self.lanes * INTERLEAVED + (width % self.lanes > 0) * SQUARE)
            return rows * ceil(channels * self.parts, self.lanes) * (ROW + vectors * SQUARE)
        runs = rows if width < size[3] else outer[0] * outer[1]
        start = RUN_FROM_MEMORY if self.large else RUN
        return channels * self.parts * (rows * (ROW + vectors * VECTOR) + runs * start)
