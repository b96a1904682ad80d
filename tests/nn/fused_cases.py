"""Fused blocks, and their comparison with the separate modules in float64."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import qkernels
from qkernels import (
    FusedBlock,
    QBatchNorm1d,
    QBatchNorm2d,
    QBatchNorm3d,
    QConv1d,
    QConv2d,
    QConv3d,
    QConverter,
)

from ..accuracy import LONG_FLOAT32, TOLERANCES, WORST_ELEMENT, poisoned_buffers


class Case(NamedTuple):
    modules: Callable[[], list]
    shape: tuple[int, ...]


def block(inputs, outputs, kernel=3, padding=1, **options):
    return [QConv2d(inputs, outputs, kernel, padding=padding, **options), nn.ReLU(), QBatchNorm2d(outputs)]


hamilton = partial(block, product="hamilton")

CASES = {
    "one": Case(lambda: block(12, 20), (3, 12, 9, 11)),
    "hamilton": Case(lambda: hamilton(12, 20) + hamilton(20, 8), (2, 12, 10, 7)),
    "pooled-odd": Case(
        lambda: [*block(8, 20), nn.AvgPool2d(2), *block(20, 12), nn.AvgPool2d((1, 2))], (2, 8, 11, 15)
    ),
    "global-pool": Case(lambda: [*block(8, 12), *block(12, 28), nn.AdaptiveAvgPool2d(1)], (3, 8, 8, 6)),
    "strided": Case(lambda: block(8, 12, 5, 2, stride=2) + block(12, 8, 1, 0, stride=2), (3, 8, 13, 12)),
    "grouped": Case(
        lambda: block(16, 24, groups=2) + block(24, 24, groups=6) + block(24, 8, dilation=2), (2, 16, 7, 8)
    ),
    "leaky-plain-norm": Case(
        lambda: [
            QConv2d(4, 8, 3, bias=False),
            nn.LeakyReLU(0.2),
            QBatchNorm2d(8, affine=False, momentum=None),
        ],
        (2, 4, 8, 9),
    ),
    "1d": Case(
        lambda: [
            QConv1d(8, 12, 4, padding="same"),
            nn.ReLU(),
            QBatchNorm1d(12),
            nn.AvgPool1d(4),
            QConv1d(12, 4, 3),
        ],
        (3, 8, 70),
    ),
    "3d": Case(
        lambda: [QConv3d(8, 12, 3, padding=1), nn.ReLU(), QBatchNorm3d(12), nn.AvgPool3d(2)], (2, 8, 5, 6, 9)
    ),
    "real-3d-no-norm": Case(
        lambda: [
            *(nn.Conv3d(1, 19, 3, padding=1), nn.ReLU(), nn.AvgPool3d(2)),
            *(nn.Conv3d(19, 5, 3, padding=1), nn.ReLU()),
            *(nn.Conv3d(5, 1, 3, padding=1), nn.AvgPool3d(2)),
        ],
        (2, 1, 8, 9, 12),
    ),
    "real-then-quaternion": Case(
        lambda: [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.BatchNorm2d(8), *block(8, 8)], (2, 3, 9, 8)
    ),
    "converter": Case(lambda: [QConverter(6), *block(24, 12), *block(12, 8)], (3, 1, 6, 6, 6)),
}


def build(case, training=True):
    """A fused block whose norms have left their initial state, and an input."""
    torch.manual_seed(0)
    fused = FusedBlock(*case.modules()).train(training)
    with torch.no_grad():
        for name, tensor in fused.state_dict().items():
            if isinstance(fused[int(name.split(".")[0])], nn.modules.batchnorm._BatchNorm) and tensor.dim():
                tensor.uniform_(0.5, 1.5) if name.endswith("var") else tensor.normal_()
    return fused, torch.randn(case.shape)


def separate(fused):
    """The same modules in float64, which run on stock PyTorch one by one."""
    return nn.Sequential(*deepcopy(fused)).to("cpu", torch.float64)


def outcome(model, x):
    """The output, the gradients and the buffers, by name."""
    x = x.detach().requires_grad_()
    y = model(x)
    # Off zero, or a narrow layer's bias gradient could cancel to nothing but rounding.
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).add(0.5).to(y)
    leaves = {"input": x} | {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(y, list(leaves.values()), dy)
    gradients = {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {"output": y.detach(), **gradients, **dict(model.named_buffers())}


def assert_same(actual, exact, tolerance=None):
    assert actual.keys() == exact.keys()
    for name, want in exact.items():
        got, want = actual[name].to("cpu", torch.float64), want.double()
        bound = tolerance or (LONG_FLOAT32 if name.startswith("gradient") else TOLERANCES[torch.float32])
        assert got.shape == want.shape, name
        assert (got - want).norm() <= bound * want.norm(), f"{name}: {(got - want).norm() / want.norm():.1e}"
        assert (got - want).abs().max() <= WORST_ELEMENT * bound * want.abs().max(), f"{name}: one element"


def check(case, backend, device="cpu", training=True, channels_last=False):
    """Compares a case in float32, and proves that the back end fused every convolution."""
    fused, x = build(case, training)
    with qkernels.use_backend("torch"):
        exact = outcome(separate(fused), x.double())
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    fused, x = fused.to(device), x.to(device)
    with qkernels.use_backend(backend), qkernels.record() as passes, poisoned_buffers():
        actual = outcome(fused, x)
        if not training:
            with torch.no_grad():
                assert_same({"output": fused(x)}, {"output": exact["output"]})
    convolutions = sum(hasattr(module, "dilation") for module in fused)
    assert {p.backend for p in passes} == {backend}
    assert sum(p.stage == "input_grad" and p.form.endswith("fused") for p in passes) == convolutions
    assert_same(actual, exact)
