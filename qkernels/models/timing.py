"""Times a call. Importing `torch.utils.benchmark` would log warnings about CUDA toolkits."""

import statistics
import time
from collections.abc import Callable

import torch


def median_seconds(work: Callable[[], object], device: torch.device, calls: int) -> float:
    """The median of `calls` calls, each waited for. One more comes first, to tune the kernels."""
    times = []
    for _ in range(1 + calls):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
