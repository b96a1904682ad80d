"""One call on a GPU against stock: wall time, the GPU's own time, the roofline and peak memory."""

from functools import cache
from math import prod

import torch

import qkernels
from qkernels.backends.gpu import stopwatch, tuned
from qkernels.backends.gpu.kernel_plan import STAGES, dot_precision
from tests.accuracy import assert_close, expected, results

from .harness import contenders, layouts, measure
from .timing import seconds_per_call


@cache
def ceilings(dtype, device):
    """Bytes per second of a large copy, and FLOP/s of a large matrix product."""
    size = 8192 if device == "cuda" else 64
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    torch.backends.cuda.matmul.fp32_precision, before = "tf32", torch.backends.cuda.matmul.fp32_precision
    copy, multiply = (
        min(seconds_per_call(f, 5, device) for _ in range(2)) for f in (lambda: b.copy_(a), lambda: a @ a)
    )
    torch.backends.cuda.matmul.fp32_precision = before
    return 2 * a.nbytes / copy, 2 * size**3 / multiply


def _forced(step):
    def run():
        with qkernels.use_backend("triton"):
            step()

    return run


def _gpu_seconds(step, device):
    return stopwatch.host_and_gpu_seconds(step)[1] if device == "cuda" else seconds_per_call(step, 1, device)


def peak_bytes(step, device):
    if device != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


class Sides:
    """Holds the calls to time, by name, in `ours` and `stock`."""

    def tune(self):
        """First eager calls, in which we and cuDNN pick algorithms. Needs an idle GPU."""
        for name, step in (self.ours | self.stock).items():
            if "compiled" not in name:
                step()

    def compile_stock(self):
        for step in self.stock.values():
            step()


class Contest(Sides):
    """Its steps are apart so that a report can compile many contests at once, and time one at a time."""

    def __init__(self, case, dtype, device="cuda", compiled=False):
        self.case, self.dtype, self.device = case, dtype, device
        torch.backends.cudnn.benchmark = True
        self.ours, self.stock = contenders(case, dtype, device, compiled)
        self.ours["ours Triton only"] = _forced(self.ours["ours"])

    def compile_ours(self):
        """Also loads the libraries behind every form, on a batch that nothing times."""
        few = self.case.but("few", batch=3)
        for last in layouts(few).values():
            problem = few.problem(self.dtype, torch.empty(0, device=self.device).device, last)
            for stage in STAGES:
                for plan in tuned.forms(problem, stage, dot_precision(problem), False).values():
                    tuned.rehearse(plan, stage)
        for step in contenders(few, self.dtype, self.device)[1].values():
            step()

    def verify(self):
        """What is timed must be right, in both layouts."""
        for last in layouts(self.case).values():
            tensors = self.case.tensors(self.dtype, self.device, last)
            tf32 = dot_precision(self.case.problem(self.dtype, self.device)) == "tf32"
            assert_close(results(self.case.function(), *tensors), expected(self.case, *tensors), tf32)

    def measure(self):
        result = measure(self.case.name, self.case.flops, self.ours, self.stock, self.device)
        result.notes = self.notes(result)
        return result

    def notes(self, result):
        problem, device = self.case.problem(), self.device
        with qkernels.record() as passes:
            self.ours["ours"]()
        chosen = {p.stage: "Triton" if p.backend == "triton" else p.form for p in passes}
        gpu = {name: _gpu_seconds(step, device) for name, step in (self.ours | self.stock).items()}
        stock_gpu = min(gpu[name] for name in self.stock)
        # Each pass reads one of input and output, and reads or writes the other.
        moved = (
            3
            * self.dtype.itemsize
            * sum(map(prod, (problem.input_shape, problem.output_shape, problem.weight_shape)))
        )
        bandwidth, rate = ceilings(self.dtype, device)
        peak = min(peak_bytes(step, device) for step in self.stock.values())
        peaks = [peak_bytes(step, device) for name, step in self.ours.items() if "Triton" not in name]
        return {
            "Forms chosen": ", ".join(chosen[stage] for stage in STAGES),
            "Triton only, ms": f"{result.times['ours Triton only'] * 1e3:.3f}",
            "GPU µs: ours / channels-last / Triton only / stock": " / ".join(
                f"{seconds * 1e6:.0f}" if seconds else "–"
                for seconds in (
                    gpu["ours"],
                    gpu.get("ours channels-last"),
                    gpu["ours Triton only"],
                    stock_gpu,
                )
            ),
            "GPU ratio": f"{stock_gpu / gpu['ours']:.2f}×",
            "Roofline, µs": f"{max(moved / bandwidth, self.case.flops / rate) * 1e6:.0f}",
            "Peak MiB: ours / channels-last / stock": " / ".join(f"{n / 2**20:.1f}" for n in (*peaks, peak)),
        }
