"""A short trial that tells what a run will cost, and leaves the kernels tuned for it."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from ...models.timing import median_seconds
from ..recipes import Recipe
from ..storage.data import Dataset, Split
from ..training.graphs import EAGER_CALLS
from ..training.trainer import Trainer
from .classification import Classification


class Cost(NamedTuple):
    seconds: float  # expected of a whole run's epochs
    peak_bytes: int  # of one training step, beyond the weights, the optimiser's state and the data


def measure(model: str, data: Dataset, recipe: Recipe, device: torch.device) -> Cost:
    gpu = device.type == "cuda"

    def sample(split: Split, batches: int) -> Split:
        """Has the short last batch of the whole split, whose shape needs tuning too."""
        return split.first(batches * recipe.batch_size + len(split) % recipe.batch_size)

    few = replace(data, train=sample(data.train, EAGER_CALLS + 1 if gpu else 1), val=sample(data.val, 1))
    trainer = Trainer(Classification(model, few, recipe, device), 0)
    for _ in range(EAGER_CALLS if gpu else 0):  # with the timer's first call, both batch sizes get graphs
        trainer.train_epoch(0)
    epoch = median_seconds(lambda: trainer.train_epoch(0), device, 1) * len(data.train) / len(few.train)
    epoch += median_seconds(trainer.validate, device, 1) * len(data.val) / len(few.val)

    trainer.model.train()
    batch = torch.arange(min(recipe.batch_size, len(few.train)), device=device)
    return Cost(epoch * recipe.epochs, peak_bytes(lambda: trainer.step(batch), device))


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` holds at once from PyTorch's allocator."""
    if device.type == "cuda":
        work()  # a stream's first matrix product allocates a workspace that then stays
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but reports to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs an error when it finds no GPU
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            work()
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    changes = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))
