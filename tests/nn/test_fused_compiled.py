"""Fused blocks under `torch.compile`."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qkernels
from qkernels.backends import cpu

from .fused_cases import CASES, Case, assert_same, block, build, outcome, separate

pytestmark = pytest.mark.usefixtures("fused_at_any_size")


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def in_place(fused, **options):
    fused.compile(fullgraph=True, **{"backend": "aot_eager", **options})
    return fused


def fused_stages(passes):
    return [p.stage for p in passes if p.form.endswith("fused")]


@pytest.mark.parametrize(
    ("name", "training", "backend"),
    [
        ("converter", True, "aot_eager"),
        ("pooled-odd", False, "aot_eager"),
        ("leaky-plain-norm", True, "aot_eager"),
        ("real-3d-no-norm", True, "aot_eager"),
        ("global-pool", True, "eager"),
    ],
)
def test_equals_the_separate_modules(name, training, backend):
    fused, x = build(CASES[name], training)
    exact, convolutions = separate(fused), sum(hasattr(module, "dilation") for module in fused)
    in_place(fused, backend=backend)
    for scale in (1, 2):  # the running statistics move twice
        with qkernels.use_backend("cpu"), qkernels.record() as passes:
            actual = outcome(fused, scale * x)
        assert_same(actual, outcome(exact, scale * x.double()))
        assert fused_stages(passes).count("input_grad") == convolutions


def test_one_graph_serves_every_batch_and_other_sizes_run_separately():
    fused, _ = build(CASES["one"])
    exact = separate(fused)
    in_place(fused)
    for batch, stance in ((2, "default"), (3, "default"), (5, "fail_on_recompile")):
        x = torch.randn(batch, 12, 6, 7).contiguous(memory_format=torch.channels_last)
        with torch.compiler.set_stance(stance), qkernels.record() as passes:
            assert_same(outcome(fused, x), outcome(exact, x.double()))
        assert len(fused_stages(passes)) == 3
    x = torch.randn(2, 12, 5, 4)
    assert_same(outcome(fused, x), outcome(exact, x.double()))


def test_dropout_draws_as_in_eager_mode_also_when_recomputed():
    fused, x = build(Case(lambda: [*block(8, 8), nn.Dropout(0.5)], (2, 8, 6, 6)))
    twin, found = deepcopy(fused), []
    for call in (twin, compiled(lambda x: checkpoint(fused, x, use_reentrant=False))):
        torch.manual_seed(1)
        y = call(leaf := x.clone().requires_grad_())
        found.append([y, *torch.autograd.grad(y.sin().sum(), leaf)])
    torch.testing.assert_close(*found)
    torch.testing.assert_close(fused.state_dict(), twin.state_dict())


def test_the_q_cnn_is_fused_with_dynamic_shapes():
    torch.manual_seed(0)
    model, x = qkernels.models.QCNN(3, 8).eval(), torch.randn(3, 1, 8, 8, 8)
    with torch.no_grad():
        want = model(x)
        with qkernels.record() as passes:
            torch.testing.assert_close(compiled(model, dynamic=True)(x), want)
    assert fused_stages(passes) == ["forward"] * 4


def test_a_back_end_that_is_forced_later_is_obeyed():
    fused, x = build(CASES["one"], training=False)
    with torch.no_grad():
        want = in_place(fused)(x)
        with qkernels.use_backend("torch"), qkernels.record() as passes:
            torch.testing.assert_close(fused(x), want)
    assert {p.backend for p in passes} == {"torch"}


def test_a_graph_break_between_two_runs():
    class Breaks(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    fused, x = build(Case(lambda: [*block(8, 8), Breaks(), *block(8, 4)], (2, 8, 5, 5)))
    exact = outcome(separate(fused), x.double())
    fused.compile(backend="aot_eager")
    assert_same(outcome(fused, x), exact)


def test_function_transforms_and_export_get_the_separate_modules():
    fused, x = build(CASES["one"], training=False)
    slope = torch.func.grad(lambda x: fused(x).sin().sum())
    torch.testing.assert_close(compiled(slope)(x), slope(x))
    program = torch.export.export(fused, (x,), strict=True)
    assert not [node for node in program.graph.nodes if "qkernels" in str(node.target)]
    torch.testing.assert_close(program.module()(x), fused(x))


@pytest.mark.skipif(len(cpu.instruction_sets()) < 2, reason="needs two instruction sets")
def test_activations_are_not_read_in_another_instruction_sets_layout():
    fused, x = build(CASES["one"])
    y = in_place(fused)(x)
    with cpu.use_instruction_set("baseline"), pytest.raises(RuntimeError, match="instruction set changed"):
        y.sum().backward()
