"""A training step of ResNet-18 converted to Hamilton layers, against the same on dense block weights."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import qkernels
from qkernels import rivals

from .harness import StockLayer

BATCH, SIZE = 32, 224


def with_dense_blocks(model):
    model = deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, qkernels.QConv2d):
            real = partial(F.conv2d, stride=layer.stride, padding=layer.padding)
        elif isinstance(layer, qkernels.QLinear):
            real = lambda x, w, bias, groups: F.linear(x, w, bias)  # noqa: E731
        else:
            continue
        dense = rivals.stock_forms(real, "hamilton", layer.weight)["dense"]
        model.set_submodule(name, StockLayer(dense, layer.weight, layer.bias))
    return model


def training_step(model, layout, compiled=False):
    model = deepcopy(model).to(memory_format=layout)
    images, labels = torch.randn(BATCH, 3, SIZE, SIZE).to(memory_format=layout), torch.arange(BATCH)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def step():
        optimiser.zero_grad()
        F.cross_entropy(forward(images), labels).backward()
        optimiser.step()

    return step


@pytest.mark.filterwarnings("ignore:qkernels.convert swapped")
def test_resnet18(compete, compiled):
    models = pytest.importorskip("torchvision.models")
    model = qkernels.convert(models.resnet18(), product="hamilton")
    dense = with_dense_blocks(model)
    ours, stock = {}, {}
    for suffix, layout in {"": torch.contiguous_format, " channels-last": torch.channels_last}.items():
        ours[f"ours{suffix}"] = training_step(model, layout)
        stock[f"dense{suffix}"] = training_step(dense, layout)
    if compiled:
        stock["dense channels-last compiled"] = training_step(dense, torch.channels_last, compiled=True)
    compete("ResNet-18", "resnet-18-step", 0, ours, stock)
