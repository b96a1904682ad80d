"""Replays a training step as a CUDA graph."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

# The first eager call tunes the kernels and creates the optimiser's state; a capture may do neither.
EAGER_CALLS = 3


class Replayed:
    """Wraps `step(indices)`, which must leave its results in tensors that outlive it.

    Each batch size gets its own graph after `EAGER_CALLS` eager calls, so a short last batch is replayed
    too. Every call runs the step exactly once: warming up trains on real batches, like any other step.
    """

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        self.calls: Counter[int] = Counter()
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        gc.collect()  # an earlier run's graph, freed in the middle of a capture, would break it

    def __call__(self, indices: Tensor) -> None:
        count = len(indices)
        self.calls[count] += 1
        if self.calls[count] <= EAGER_CALLS:
            self._warm_up(indices)
            return
        if count not in self.graphs:
            self.graphs[count] = self._capture(indices)
        graph, slot = self.graphs[count]
        slot.copy_(indices)
        graph.replay()

    def _warm_up(self, indices: Tensor) -> None:
        # On the stream of the capture, since cuBLAS allocates a workspace for each stream on first use.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            self.step(indices)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture(self, indices: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Records the step without running it."""
        graph, slot = torch.cuda.CUDAGraph(), indices.clone()
        with torch.cuda.graph(graph, stream=self.stream):
            self.step(slot)
        return graph, slot
