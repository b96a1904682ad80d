"""One small network through each way of calling us, against the same network in each stock form."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qkernels
from qkernels import rivals

from .harness import StockLayer, training_step
from .timing import race

SHAPES = {"tiny": (1, 8, 9, 11), "large": (6, 72, 70, 90)}


def network(conv, channels):
    return nn.Sequential(
        conv(channels, channels, 3, padding=1), nn.ReLU(), conv(channels, channels, 3, padding=1)
    )


def swapped(model, function):
    """The same network, with a function of (input, weight, bias) for each convolution."""
    return nn.Sequential(
        *(StockLayer(function, m.weight, m.bias) if isinstance(m, qkernels.QConv2d) else m for m in model)
    )


def inference(model, x, dy):
    return torch.no_grad()(partial(model, x))


@pytest.mark.filterwarnings("ignore:qkernels.convert swapped")
@pytest.mark.parametrize("size", SHAPES)
@pytest.mark.parametrize("step", [training_step, inference], ids=["training", "inference"])
def test_interfaces(benchmark, report, compiled, request, step, size):
    torch.compiler.reset()
    x, dy = torch.randn(SHAPES[size], requires_grad=True), torch.randn(SHAPES[size])
    model = network(qkernels.QConv2d, x.shape[1])
    ours = {
        "Function": swapped(model, partial(qkernels.functional.qconv2d, padding=1)),
        "Module": model,
        "Converted": qkernels.convert(network(nn.Conv2d, x.shape[1])),
        "FusedBlock": qkernels.FusedBlock(*model),
        "Compiled": torch.compile(model, dynamic=False),
    }
    forms = rivals.stock_forms(partial(F.conv2d, padding=1), "separable", x)
    stock = {name: swapped(model, form) for name, form in forms.items()}
    if compiled:
        stock |= {f"{name} compiled": torch.compile(m, dynamic=False) for name, m in stock.items()}

    last = [t.detach().contiguous(memory_format=torch.channels_last).requires_grad_(t is x) for t in (x, dy)]
    steps = {name: step(m, x, dy) for name, m in stock.items()}
    steps |= {f"{name} channels-last": step(m, *last) for name, m in stock.items()}
    times = race({name: step(m, x, dy) for name, m in ours.items()}, steps)
    best = min(times[name] for name in steps)
    ratios = {name: f"{best / times[name]:.2f}×" for name in ours}
    report(
        "through each interface",
        {"Call": request.node.callspec.id, "Stock, ms": f"{best * 1e3:.3f}", **ratios},
    )
    benchmark.pedantic(step(model, x, dy), rounds=3)
