"""Checks of the fused blocks on the Triton back end. The interpreter, the CUDA tests and the report run them.

Each takes the device last, raises if it fails, and returns its largest relative error.
"""

from contextlib import contextmanager, nullcontext
from copy import deepcopy
from unittest.mock import patch

import torch
from torch import nn

import qkernels
from qkernels import QConv2d, models
from qkernels.backends import stock

from ..accuracy import TF32, TOLERANCES, float32_precision, poisoned_buffers
from ..models import cae_cases
from ..nn import fused_cases
from ..nn.fused_cases import Case, assert_same, block, build, outcome, separate

# What only these kernels tell apart: aligned rows, several tiles of pixels and of channels, the thin kernel.
CASES = fused_cases.CASES | {
    "aligned": Case(lambda: [*block(8, 36), nn.AvgPool2d(2), *block(36, 4), nn.AvgPool2d(4)], (3, 8, 16, 16)),
    "thin": Case(
        lambda: [nn.Conv2d(3, 32, 3, 1, (2, 0), dilation=(2, 1)), nn.LeakyReLU(0.1), nn.AvgPool2d((4, 2))],
        (3, 3, 14, 19),
    ),
    "thin-1d": Case(lambda: [nn.Conv1d(2, 3, 4, padding="same", bias=False), nn.AvgPool1d(2)], (2, 2, 15)),
    "depthwise": Case(lambda: block(12, 12, 1, 0, groups=3), (2, 12, 5, 6)),
    "no-norm": Case(lambda: [QConv2d(4, 8, 3), nn.ReLU()], (2, 4, 6, 6)),
}  # fmt: skip
# One block each, and no bias, so that rounding to 16 bits moves no value across the ReLU's corner.
SHORT = {
    "block": Case(lambda: [*block(8, 20, bias=False), nn.AvgPool2d(2)], (3, 8, 8, 16)),
    "thin": Case(lambda: [nn.Conv3d(1, 27, 3, padding=1), nn.ReLU(), nn.AvgPool3d(2)], (1, 1, 4, 6, 8)),
}


@contextmanager
def after_cudnn():
    """As if the tuner gave every pass that it can to the stock convolution."""
    from qkernels.backends.gpu import scaling, tuned

    def choose(plan, stage):
        scales = scaling.only_scales(plan.problem) and stage != "weight_grad"
        return scaling.ScalingPlan(plan.problem) if scales else stock.plan(plan.problem)

    with patch.object(tuned.TunedPlan, "choose", choose):
        yield


@contextmanager
def _on_kernels(cudnn=False):
    with (
        qkernels.use_backend("triton"),
        qkernels.record() as passes,
        float32_precision(False),
        poisoned_buffers(),
        after_cudnn() if cudnn else nullcontext(),
    ):
        yield passes
    assert any(p.form.endswith("fused") for p in passes)


def _exact(model, x):
    with qkernels.use_backend("torch"):
        return outcome(deepcopy(model).to("cpu", torch.float64), x.to("cpu", torch.float64))


def _compared(actual, exact, tolerance=None):
    assert_same(actual, exact, tolerance)
    return max(((actual[name].cpu() - t).norm() / t.norm()).item() for name, t in exact.items() if t.dim())


def _laid_out(x, channels_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def accuracy(name, training, channels_last, cudnn, device):
    fused, x = build(CASES[name], training)
    exact, x = _exact(fused, x), _laid_out(x, channels_last).to(device)
    with _on_kernels(cudnn):
        error = _compared(outcome(fused.to(device), x), exact)
        if not training:
            with torch.no_grad():
                assert_same({"output": fused(x)}, {"output": exact["output"]})
    return error


def short_floats(name, dtype, channels_last, cudnn, device):
    fused, x = build(SHORT[name])
    fused, x = fused.to(device, dtype), _laid_out(x, channels_last).to(device, dtype)
    exact = _exact(fused, x)
    with _on_kernels(cudnn):
        return _compared(outcome(fused, x), exact, TOLERANCES[dtype])


def dropout(pool, channels_last, device):
    """Forward and backward drop what `Block.survivors` does, which a differentiable backward pass uses."""
    case = Case(lambda: [*block(4, 12), nn.Dropout(0.3), nn.AvgPool2d(pool)], (2, 4, 9, 8 + channels_last))
    fused, x = build(case)
    fused, x = fused.to(device), _laid_out(x, channels_last).to(device).requires_grad_()
    with _on_kernels(cudnn=True):
        y, leaves = fused(x), [x, *fused.parameters()]
        dy = torch.randn_like(y, requires_grad=True)
        by_kernels = torch.autograd.grad(y, leaves, dy, retain_graph=True)
        by_operators = torch.autograd.grad(y, leaves, dy, create_graph=True)
        # The output is linear in the norm's weight and bias, so their gradients give it back.
        (output,) = torch.autograd.grad(by_operators[-2:], dy, leaves[-2:])
    actual, exact = (
        {f"gradient {n}": t.detach().cpu() for n, t in enumerate(found)}
        for found in ([y, *by_kernels], [output, *by_operators])
    )
    return _compared(actual, exact)


def large_mean(cudnn, device):
    """Sums of squares would lose the variance."""
    fused, x = build(Case(lambda: block(4, 4), (2, 4, 16, 16)))
    with torch.no_grad():
        fused[0].bias.copy_(100 * fused[0](x).std((0, 2, 3)))
    fused[2].momentum = 1.0
    exact = separate(fused)
    exact(x.double())
    with _on_kernels(cudnn):
        fused.to(device)(x.to(device))
    return _compared({"variance": fused[2].running_var}, {"variance": exact[2].running_var})


def nan(name, training, cudnn, device):
    """A NaN reaches the same outputs as in the separate modules."""
    fused, x = build(SHORT[name], training)
    x.view(-1)[x.shape[-1] + 3] = torch.nan
    with torch.no_grad():
        exact = separate(fused)(x.double())
        with _on_kernels(cudnn):
            y = fused.to(device)(x.to(device)).cpu()
    assert exact.isnan().any()
    assert torch.equal(y.isnan(), exact.isnan())
    return 0.0


def qcnn(size, device):
    torch.manual_seed(0)
    model, x = models.QCNN(3, size, dropout=0.0), torch.randn(2, 1, size, size, size)
    exact = _exact(model, x)
    with _on_kernels(cudnn=device == "cpu"):  # the interpreter takes a minute for these widths
        return _compared(outcome(model.to(device), x.to(device)), exact)


def autoencoder(depth, shape, device):
    model, plain, x = cae_cases.build(depth, shape)
    with _on_kernels() as passes:
        error = _compared(outcome(model.to(device), x.to(device)), outcome(plain, x.double()))
    assert passes[0].form == "thin fused"
    return error


def _output_and_gradients(model, x, autocast):
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None, cache_enabled=False):
        y = model(x).float()
    grads = torch.autograd.grad((y - 1).square().mean(), list(model.parameters()))
    return y.detach(), torch.cat([grad.flatten() for grad in grads])


def _without_dropout(model):
    for module in model.modules():
        module.training = not isinstance(module, nn.Dropout)
    return model


def as_close_as_stock(model, x, autocast):
    """In short floats values cross a ReLU's kink, so the separate modules' error is the yardstick."""
    actual = _output_and_gradients(_without_dropout(model), x, autocast)
    with qkernels.use_backend("torch"):
        rival = _output_and_gradients(model, x, autocast)
        with float32_precision(False):
            exact = _output_and_gradients(model, x, None)
    for got, theirs, want in zip(actual, rival, exact, strict=True):
        ours, theirs = ((t - want).norm() / want.norm() for t in (got, theirs))
        assert ours <= 2 * theirs + (TOLERANCES[autocast] if autocast else TF32), (
            f"{ours:.1e} against {theirs:.1e}"
        )


def graph_replay(device):
    """A captured Q-CNN gives the eager bits on new volumes, and with dropout new masks at each replay."""
    for rate in (0.0, 0.2):
        model = models.QCNN(3, 16, dropout=0.0, feature_dropout=rate).to(device)
        x, graph = torch.randn(4, 1, 16, 16, 16, device=device), torch.cuda.CUDAGraph()
        with _on_kernels():
            _output_and_gradients(model, x, torch.bfloat16)
            with torch.cuda.graph(graph):
                captured = _output_and_gradients(model, x, torch.bfloat16)
            x.normal_()
            graph.replay()
            first = [t.clone() for t in captured]
            graph.replay()
            eager = _output_and_gradients(model, x, torch.bfloat16)
        assert all(t.isfinite().all() for t in captured)
        for other in (first, eager):
            assert all(map(torch.equal, captured, other)) == (rate == 0)
        assert model.features.block4.norm.num_batches_tracked == 4
    return 0.0


def huge(thin, device):
    """The activations pass 2³¹ elements. The batch repeats two samples, and so has their statistics."""

    def modules():
        first = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU()] if thin else block(4, 32, bias=False)
        return [*first, nn.AvgPool2d(2)]

    fused, x = build(Case(modules, (2, 1 if thin else 4, 256, 256)))
    fused, x, copies = fused.to(device, torch.bfloat16), x.to(device, torch.bfloat16), 2**9 + 1
    dy = torch.randn(2, 32, 128, 128, dtype=x.dtype, device=device)
    found = []
    for times in (1, copies):
        with _on_kernels():
            y = fused(batch := x.repeat(times, 1, 1, 1).requires_grad_())
            dx, dw = torch.autograd.grad(y, (batch, fused[0].weight), dy.repeat(times, 1, 1, 1))
        ends = {"output": y.detach()[-2:], "input gradient": dx[-2:], "weight gradient": dw.float() / times}
        found.append({name: t.double().cpu() for name, t in ends.items()})
    return _compared(found[1], found[0], TOLERANCES[torch.bfloat16])
