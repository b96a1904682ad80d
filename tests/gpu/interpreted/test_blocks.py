"""The fused blocks against the separate modules."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import qkernels
from qkernels.backends.blocks import Block, BlockPlan, Norm
from qkernels.backends.gpu import lowering, norm, pointwise, thin
from qkernels.backends.gpu.epilogue import Moments
from qkernels.backends.gpu.fused import TritonBlockPlan
from qkernels.backends.gpu.launch import Launch

from ... import shapes
from ...nn import fused_cases
from ...nn.fused_cases import assert_same, build, outcome, separate
from .. import blocks

# The interpreter is slow on the thin kernel, so it has smaller tests of its own.
_THIN = ["thin", "thin-1d", "real-3d-no-norm"]


@pytest.mark.parametrize(("training", "channels_last"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("name", [name for name in blocks.CASES if name not in _THIN])
def test_the_passes_around_cudnn(name, training, channels_last):
    blocks.accuracy(name, training, channels_last, True, "cpu")


@pytest.mark.parametrize(
    ("name", "channels_last"),
    [("leaky-plain-norm", False), ("real-then-quaternion", True), ("no-norm", False)],
)
def test_the_convolutions_epilogue(name, channels_last):
    fused_cases.check(blocks.CASES[name], "triton", channels_last=channels_last)


@pytest.mark.parametrize(("name", "channels_last"), [("thin", True), ("thin-1d", False)])
def test_the_thin_kernel(name, channels_last, monkeypatch):
    monkeypatch.setattr(thin, "_SLABS", 1)  # several tiles to a slab
    blocks.accuracy(name, False, channels_last, False, "cpu")


@pytest.mark.parametrize("trained", ["0.weight", "0.bias"])
def test_the_thin_kernel_keeps_only_signs(trained):
    (fused, x), saved = build(blocks.SHORT["thin"]), []
    exact = separate(fused)
    for name, parameter in fused.named_parameters():
        parameter.requires_grad_(name == trained)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with qkernels.use_backend("triton"), hooks:
        y = fused(x)
    assert [t.shape for t in saved if t.dim() != 5 and t.numel() > 27] == [(x.numel() // 8, 32)]
    assert max(t.numel() for t in saved) < 27 * x.numel() / 4
    y.sum().backward(), exact(x.double()).sum().backward()
    assert_same(*({"gradient": model.get_parameter(trained).grad} for model in (fused, exact)))


def _plan(case, dtype=torch.float32, pool=(1, 1)):
    return TritonBlockPlan(Block(case.problem(dtype), 0.0, 0.0, pool, False, False), True)


def test_the_norms_arithmetic_over_more_tiles_than_one_step_reads():
    torch.manual_seed(0)
    plan, values = _plan(shapes.Case("long", 1, 4, 4, (47, 93))), torch.randn(4, 47 * 93) + 100
    tiles = [(*torch.var_mean(tile, 1, correction=0), tile.shape[1]) for tile in values.split(4, 1)]
    moments = Moments(
        torch.stack([torch.stack([mean, n * variance], 1) for variance, mean, n in tiles], 2), 4
    )
    gain, offset = torch.randn(4, 2).T  # not contiguous
    sums, found = torch.randn_like(moments.tiles), []
    whole = torch.stack(torch.var_mean(values.double(), 1, correction=0)[::-1])
    for kind, statistics in ((TritonBlockPlan, moments), (BlockPlan, whole)):
        state = Norm(1e-3, True, 0.3, *torch.ones(4, 2).T)
        affine, inverse = kind.normalise(plan, statistics, state, gain, offset)
        found.append(dict(enumerate([*affine, *state[3:], *kind.slopes(plan, sums, affine, inverse)])))
    assert_same(*({str(n): t for n, t in each.items()} for each in found))


@pytest.mark.parametrize("name", ["block", "thin"])
def test_64_bit_indices(name, monkeypatch):
    for module in (lowering, norm, pointwise, thin):
        monkeypatch.setattr(module, "INT32_ROOM", 0)
    fused, x = build(blocks.SHORT[name])
    x = x[:1, :, :3, :4]  # a shape of its own, since plans are cached
    exact = outcome(separate(fused), x.double())
    with qkernels.use_backend("triton"):
        assert_same(outcome(fused, x), exact)


def test_the_last_program_past_two_to_the_31(monkeypatch):
    """Only that program runs, and the pages before its samples are never touched."""
    from triton.runtime.interpreter import interpreter_builder

    plan = _plan(shapes.Case("many", 2**19 + 1, 4, 4, (32, 32)), torch.float16, (2, 2))
    values, bind, move = plan.block.problem.new_output(), Launch.bind, interpreter_builder.set_grid_idx

    def last_only(launch, device):
        monkeypatch.setattr(interpreter_builder, "set_grid_dim", lambda *_: None)
        monkeypatch.setattr(interpreter_builder, "grid_dim", (launch.programs, 1, 1))
        monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *_: move(launch.programs - 1, 0, 0))
        return bind(replace(launch, programs=1), device)

    monkeypatch.setattr(Launch, "bind", last_only)
    last = values[-1].normal_()
    y = plan.finish(values, torch.tensor([[0.0] * 4, [1.0] * 4, [0.0] * 4]), None).values
    assert values.numel() > 2**31
    torch.testing.assert_close(y[-1], nn.functional.avg_pool2d(last, 2))


@pytest.mark.parametrize(("name", "cudnn"), [("block", False), ("block", True), ("thin", False)])
def test_float16(name, cudnn):
    blocks.short_floats(name, torch.float16, cudnn, cudnn, "cpu")


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("pool", [1, 2])
def test_dropout(pool, channels_last):
    blocks.dropout(pool, channels_last, "cpu")


@pytest.mark.parametrize("cudnn", [False, True])
def test_variance_survives_a_large_mean(cudnn):
    blocks.large_mean(cudnn, "cpu")


@pytest.mark.parametrize(
    ("name", "training", "cudnn"), [("block", True, True), ("block", False, False), ("thin", False, False)]
)
def test_a_nan_never_vanishes(name, training, cudnn):
    blocks.nan(name, training, cudnn, "cpu")


def test_qcnn():
    blocks.qcnn(8, "cpu")


def test_autoencoder():
    blocks.autoencoder(2, (1, 1, 4, 4, 4), "cpu")


@pytest.mark.parametrize("name", ["block", "thin"])
def test_compiled(name):
    fused, x = build(blocks.SHORT[name])
    exact = outcome(separate(fused), x.double())
    fused.compile(fullgraph=True, backend="aot_eager")
    with qkernels.use_backend("triton"), qkernels.record() as passes:
        assert_same(outcome(fused, x), exact)
    assert all(p.form.endswith("fused") for p in passes)
