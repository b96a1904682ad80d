"""Times a call. Importing `torch.utils.benchmark` would log warnings about CUDA toolkits."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch


def seconds_per_call(work: Callable[[], object], calls: int, device: torch.device | str) -> float:
    """Wall time of back-to-back calls, so the host's time and the device's both count."""
    wait = partial(torch.cuda.synchronize, device) if torch.device(device).type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def median_seconds(work: Callable[[], object], device: torch.device, calls: int) -> float:
    """The median of `calls` calls, each waited for. One more comes first, to tune the kernels."""
    work()
    return statistics.median(seconds_per_call(work, 1, device) for _ in range(calls))
