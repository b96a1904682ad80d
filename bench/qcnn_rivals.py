"""The Q-CNN in stock PyTorch, in each form that may be the fastest, and the calls that are timed."""

from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import qkernels
from qkernels import rivals
from qkernels.models import QCNN
from qkernels.nn.folded_converter import folded_filters
from qkernels.products import SEPARABLE

from .harness import StockLayer

CLASSES = 11
_conv = partial(F.conv2d, padding=1)


class _Projections(nn.Module):
    def __init__(self, converter, layout):
        super().__init__()
        self.weight, self.bias, self.layout = converter.weight, converter.bias, layout

    def forward(self, volumes):
        cube, last = volumes.squeeze(1), self.layout == torch.channels_last
        if last:
            parts = [F.linear(cube.movedim(n + 1, 3), self.weight[n], self.bias[n]) for n in range(3)]
            return torch.cat([torch.zeros_like(parts[0]), *parts], 3).movedim(3, 1)
        views = [cube.movedim(n + 1, 1).flatten(2) for n in range(3)]
        weights = self.weight[:, None].expand(-1, len(cube), -1, -1)
        parts = [torch.baddbmm(self.bias[n, :, None], weights[n], views[n]) for n in range(3)]
        return torch.cat([torch.zeros_like(parts[0]), *parts], 1).unflatten(2, cube.shape[2:])


class _FoldedProjections(nn.Module):
    """The converter and the first convolution as three real ones. That trick needs no kernel of ours."""

    def __init__(self, converter, conv, layout):
        super().__init__()
        self.converter, self.conv, self.layout = converter, conv, layout

    def forward(self, volumes):
        (filters, of_biases), cube = folded_filters(self.converter, self.conv.weight), volumes.squeeze(1)
        offsets = _conv(torch.ones_like(cube[:1, :1]), of_biases).chunk(3, 1)
        views = [cube.movedim(n + 1, 1).contiguous(memory_format=self.layout) for n in range(3)]
        i, j, k = (
            _conv(view, part) + offset for view, part, offset in zip(views, filters, offsets, strict=True)
        )
        mixed = torch.cat([a * i + b * j + c * k for _, a, b, c in SEPARABLE.output_mix], 1)
        return mixed + self.conv.bias.to(mixed.dtype)[:, None, None]


def stock_qcnn(model, form, channels_last, folded):
    """A copy of `model` on stock operators. `form` is one of `rivals.stock_forms`."""
    model, layout = deepcopy(model), torch.channels_last if channels_last else torch.contiguous_format
    layers = [model.stem, *(m for m in model.features.modules() if not len(list(m.children()))), *model.head]
    if folded:
        layers[:2] = [_FoldedProjections(*layers[:2], layout)]
    else:
        layers[0] = _Projections(layers[0], layout)
    for n, layer in enumerate(layers):
        if isinstance(layer, qkernels.QConv2d):
            weight = layer.weight if form == "dense" else layer.weight.contiguous(memory_format=layout)
            layers[n] = StockLayer(rivals.stock_forms(_conv, "separable", weight)[form], weight, layer.bias)
        elif isinstance(layer, qkernels.QLinear):
            linear = rivals.stock_forms(
                lambda x, w, bias, groups: F.linear(x, w, bias), "separable", layer.weight
            )
            layers[n] = StockLayer(linear["dense"], layer.weight, layer.bias)
    return _RealPart(*layers)


class _RealPart(nn.Sequential):
    def forward(self, volumes):
        return super().forward(volumes)[:, :CLASSES]


def networks(size, feature_dropout, device="cpu", compiled=False, forms=("separate", "grouped")):
    """Our network and the stock ones, by name, all with the same weights."""
    ours, stock = QCNN(CLASSES, size, feature_dropout=feature_dropout).to(device), {}
    for form in forms:
        for last in (False, True):
            for folded in (False, True):
                name = f"{form}{' channels-last' * last}{' folded' * folded}"
                stock[name] = stock_qcnn(ours, form, last, folded)
    if compiled:
        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = 64
        # Inductor chooses its own layouts.
        for name in [name for name in stock if "channels-last" in name]:
            stock[f"{name} compiled"] = torch.compile(deepcopy(stock[name]), dynamic=False)
    return {"ours": ours}, stock


def training_step(model, volumes, autocast=None):
    """Forward, loss, backward and Adam. It can be captured in a CUDA graph."""
    labels, device = torch.arange(len(volumes), device=volumes.device) % CLASSES, volumes.device.type
    optimiser = torch.optim.Adam(model.train().parameters(), fused=True, capturable=volumes.is_cuda)

    def step():
        with torch.autocast(device, autocast, enabled=autocast is not None, cache_enabled=False):
            logits = model(volumes)
        F.cross_entropy(logits.float(), labels).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def inference(model, volumes):
    return torch.no_grad()(partial(model.eval(), volumes))
