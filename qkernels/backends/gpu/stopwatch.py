"""Times the forms of a pass on tensors of its own."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from ..base import Plan

_FULL_LOAD = 2**25  # elements of input and output that keep any card busy
_CALLS = 3
_ROUNDS = 3
_CYCLES_PER_SECOND = 2e9
_HOST_SLOWDOWN = 2  # of host code that alternates between the caller's thread and autograd's, against a loop
_AROUND_A_PASS = 50e-6  # the host's seconds in the module, the dispatch and autograd, per pass


class Timing(NamedTuple):
    """Seconds per call, from which any batch size's cost follows."""

    host: float
    first_sample: float  # on the GPU
    further_sample: float

    def gpu(self, batch: int) -> float:
        return self.first_sample + (batch - 1) * self.further_sample

    def eager(self, batch: int) -> float:
        # Host and GPU overlap. Of two forms that the host bounds alike, the one that frees the GPU wins.
        return max(_HOST_SLOWDOWN * self.host + _AROUND_A_PASS, self.gpu(batch)) + self.gpu(batch) / 10


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is recording the device's current stream."""
    if device.type != "cuda":
        return False
    if torch._C._cuda_getDevice() == device.index:
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return is_capturing(device)


def host_and_gpu_seconds(call: Callable[[], object], calls: int = _CALLS) -> tuple[float, float]:
    """The best of a few rounds. The GPU is kept busy while the calls queue, so neither time has the other."""
    call()
    host: list[float] = []
    gpu: list[float] = []
    for _ in range(_ROUNDS + 1):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if host:
            torch.cuda._sleep(int(2 * min(host) * calls * _CYCLES_PER_SECOND))
        start.record()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        host.append((time.perf_counter() - began) / calls)
        stop.record()
        stop.synchronize()
        gpu.append(start.elapsed_time(stop) / 1e3 / calls)
    return min(host), min(gpu)


def with_batch(problem: Problem, batch: int) -> Problem:
    shapes = {name: (batch, *getattr(problem, name)[1:]) for name in ("input_shape", "output_shape")}
    return replace(problem, **shapes)  # type: ignore[arg-type]


def operands(problem: Problem, stage: str) -> tuple[Tensor, Tensor, Tensor | bool | None]:
    """Arguments for a plan's pass, drawn from a generator of their own."""
    generator = torch.Generator(problem.device)

    def draw(new: Callable[[], Tensor]) -> Tensor:
        return new().normal_(generator=generator)

    if stage == "forward":
        return draw(problem.new_input), draw(problem.new_weight), draw(problem.new_bias)
    if stage == "input_grad":
        return draw(problem.new_output), draw(problem.new_weight), None
    return draw(problem.new_input), draw(problem.new_output), True


def time_forms(
    problem: Problem, stage: str, forms: Callable[[Problem], dict[str, Plan]]
) -> dict[str, Timing]:
    """Times each form on one sample and on a full load, whatever the problem's own batch."""
    full = max(1, _FULL_LOAD // (prod(problem.input_shape[1:]) + prod(problem.output_shape[1:])))
    seconds: dict[str, list[tuple[float, float]]] = {}
    for batch in sorted({1, full}):
        sized = with_batch(problem, batch)
        arguments = operands(sized, stage)
        with torch.cuda.device(problem.device):
            for name, plan in forms(sized).items():
                call = partial(getattr(plan, stage), *arguments)
                seconds.setdefault(name, []).append(host_and_gpu_seconds(call))
    timings = {}
    for name, found in seconds.items():
        host, one, every = max(host for host, _ in found), found[0][1], found[-1][1]
        timings[name] = Timing(host, one, max(every - one, 0) / (full - 1) if full > 1 else one)
    return timings
