"""Every form that tuning can choose, and the index arithmetic of very large calls."""

from dataclasses import replace

import pytest
import torch

from qkernels.backends.gpu import channels, fallbacks, tiles
from qkernels.backends.gpu.cards import H100
from qkernels.backends.gpu.kernel_plan import STAGES, KernelPlan, dot_precision
from qkernels.backends.gpu.launch import Launch
from qkernels.backends.gpu.lowering import Layout
from qkernels.dispatch import QuaternionConvolution

from ...accuracy import assert_close, expected, poisoned_buffers, results, run_pass
from ...shapes import AWKWARD, Case
from ..configurations import configurations


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("case", "channels_last", "stage", "tile"), configurations(), ids=str)
def test_every_tile(case, channels_last, stage, tile, dtype):
    tensors = case.tensors(dtype, channels_last=channels_last)
    problem = case.problem(dtype, "cpu", channels_last)
    plan = KernelPlan(problem, tile, dot_precision(problem))
    actual, place = run_pass(plan, stage, *tensors)
    assert_close(actual, expected(case, *tensors)[place])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("case", "form"),
    [(case, fallbacks.AssistedDense) for case in AWKWARD]
    + [(case, fallbacks.AssistedGrouped) for case in AWKWARD if case.product == "separable" and case.size],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_forms_around_cudnn(case, form, channels_last, monkeypatch):
    monkeypatch.setattr(channels, "FEW", 0)
    plan, tensors = form(case.problem(channels_last=channels_last)), case.tensors(channels_last=channels_last)
    with poisoned_buffers():
        actual = results(
            lambda *operands: QuaternionConvolution.apply(*operands, plan, case.transposed), *tensors
        )
    assert_close(actual, expected(case, *tensors))


def test_several_slabs_of_a_weight_gradient():
    case = Case("many-pixels", 5, 4, 4, (12, 24))
    problem, tensors = case.problem(), case.tensors()
    plan = KernelPlan(problem, tiles.candidates(problem, "weight_grad", "ieee")[0], "ieee")
    assert plan.lower_dense("weight_grad", H100).second.numbers[0] > 2
    actual, place = run_pass(plan, "weight_grad", *tensors)
    assert_close(actual, expected(case, *tensors)[place])


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["samples", "channels", "rows"])
@pytest.mark.parametrize("stage", STAGES)
def test_offsets_past_two_to_the_31(stage, axis):
    """Each stride fits 32 bits, and the offsets do not. The pages between the values are never touched."""
    case = Case("spread", 4, 4, 4, (4, 8))
    x, weight, bias, dy = tensors = case.tensors(torch.float16)
    strides = list(x.stride())
    strides[axis] = 2**30 - 2**20
    spread = [torch.empty_strided(t.shape, strides, dtype=t.dtype).copy_(t.detach()) for t in (x, dy)]
    assert Layout.of(spread[0]).extent > 2**31
    problem = case.problem(torch.float16)
    plan = KernelPlan(problem, tiles.candidates(problem, stage, "ieee")[0], "ieee")
    actual, place = run_pass(plan, stage, spread[0], weight, bias, spread[1])
    assert_close(actual, expected(case, *tensors)[place])


def test_the_last_program_of_a_huge_grid(monkeypatch):
    """A million programs write 2³¹ values and more. Only the last one runs here."""
    from triton.runtime.interpreter import interpreter_builder

    case = Case("one-sample", 1, 4, 32, (8, 8))
    x, weight, bias, _ = tensors = case.tensors(torch.float16)
    problem = case.but("many", batch=2**20 + 1).problem(torch.float16)
    plan = KernelPlan(problem, tiles.candidates(problem, "forward", "ieee")[0], "ieee")
    bind = Launch.bind

    def last_only(launch, device):
        if launch.programs <= 65_535:
            return bind(launch, device)

        def run(*operands):
            move = interpreter_builder.set_grid_idx
            monkeypatch.setattr(interpreter_builder, "set_grid_dim", lambda *_: None)
            monkeypatch.setattr(interpreter_builder, "grid_dim", (launch.programs, 1, 1))
            monkeypatch.setattr(
                interpreter_builder, "set_grid_idx", lambda *_: move(launch.programs - 1, 0, 0)
            )
            bind(replace(launch, programs=1), device)(*operands)

        return run

    monkeypatch.setattr(Launch, "bind", last_only)
    with torch.no_grad():
        y = plan.forward(x.expand(problem.input_shape), weight, bias)
    assert y.numel() > 2**31
    assert_close([y[-1:]], expected(case, *tensors))
