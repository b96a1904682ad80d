"""Compares a back end with the float64 reference."""

from contextlib import contextmanager

import torch

import qkernels
from qkernels import reference

# Bounds on the relative L2 error. The gradients of weight and bias are long reductions.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
LONG_FLOAT32, TF32 = 1e-5, 1e-3
# No single error may pass this many tolerances of the largest value.
WORST_ELEMENT = 4
RESULTS = ("output", "input gradient", "weight gradient", "bias gradient")


@contextmanager
def poisoned_buffers():
    """Deterministic mode, in which `torch.empty` is full of NaN, so that an unwritten result shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextmanager
def float32_precision(tf32):
    settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        for setting, value in zip(settings, before, strict=True):
            setting.fp32_precision = value


def results(function, x, weight, bias, dy):
    """The output and the gradients."""
    y = function(x, weight, bias)
    return [y.detach(), *torch.autograd.grad(y, [t for t in (x, weight, bias) if t is not None], dy)]


def expected(case, x, weight, bias, dy):
    exact = [None if t is None else t.detach().double().requires_grad_() for t in (x, weight, bias)]
    return results(case.function(reference), *exact, dy.double())


def assert_close(actual, exact, tf32=False):
    """Checks the lists from `results` and `expected`, and returns the largest relative error."""
    worst = 0.0
    for name, got, want in zip(RESULTS, actual, exact, strict=False):
        tolerance = TOLERANCES[got.dtype]
        if got.dtype == torch.float32:
            tolerance = TF32 if tf32 else LONG_FLOAT32 if name in RESULTS[2:] else tolerance
        assert got.shape == want.shape, name
        difference = got.double() - want
        error = (difference.norm() / want.norm().clamp_min(1e-300)).item()
        assert error <= tolerance, f"{name}: relative error {error:.2e} over {tolerance}"
        assert difference.abs().max() <= WORST_ELEMENT * tolerance * want.abs().max(), f"{name}: one element"
        worst = max(worst, error)
    return worst


def check(case, backend, tensors, tf32=False):
    """Runs a case on a back end, proves that this one ran all three passes, and compares the results."""
    with qkernels.use_backend(backend), qkernels.record() as passes, poisoned_buffers():
        actual = results(case.function(), *tensors)
    assert sorted(p.stage for p in passes) == ["forward", "input_grad", "weight_grad"]
    assert {p.backend for p in passes} == {backend}
    return assert_close(actual, expected(case, *tensors), tf32)


def run_pass(plan, stage, x, weight, bias, dy):
    """The pass's results, and where they stand among those of `expected`."""
    with torch.no_grad(), poisoned_buffers():
        if stage == "forward":
            return [plan.forward(x, weight, bias)], slice(0, 1)
        if stage == "input_grad":
            return [plan.input_grad(dy, weight, None)], slice(1, 2)
        return list(plan.weight_grad(x, dy, True)), slice(2, 4)
