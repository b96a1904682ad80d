"""Forward plus backward of one layer: our module against every stock form."""

from dataclasses import dataclass, field

import torch
from torch import nn

import qkernels

from .timing import race


class StockLayer(nn.Module):
    def __init__(self, form, weight, bias):
        super().__init__()
        self.form = form
        self.weight = nn.Parameter(weight.detach())
        self.bias = None if bias is None else nn.Parameter(bias.detach())

    def forward(self, x):
        return self.form(x, self.weight, self.bias)


def our_layer(case, weight):
    common = {"bias": case.bias, "product": case.product, "device": weight.device, "dtype": weight.dtype}
    if not case.size:
        return qkernels.QLinear(case.inputs, case.outputs, **common)
    layer = getattr(qkernels, f"QConv{'Transpose' * case.transposed}{len(case.size)}d")
    return layer(case.inputs, case.outputs, case.kernel, **case.options, **common)


def training_step(layer, x, dy):
    leaves = [x, *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), leaves, dy)


def layouts(case):
    return {"": False, " channels-last": True} if len(case.size) > 1 else {"": False}


def contenders(case, dtype=torch.float32, device="cpu", compiled=False):
    """Our steps and the stock ones, by name. Each compiles or tunes in its first call."""
    ours, stock = {}, {}
    if compiled:
        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = 64
    for suffix, channels_last in layouts(case).items():
        x, weight, bias, dy = case.tensors(dtype, device, channels_last)
        ours[f"ours{suffix}"] = training_step(our_layer(case, weight), x, dy)
        for name, form in case.stock_forms(x).items():
            # The dense form builds its own weight; the others take theirs as it is stored.
            last = channels_last and name != "dense"
            stored = weight.movedim(1, -1).contiguous().movedim(-1, 1) if last else weight
            layer = StockLayer(form, stored, bias)
            stock[f"{name}{suffix}"] = training_step(layer, x, dy)
            # Compiling cannot merge Hamilton's 16 separate convolutions.
            if compiled and (name, case.product) != ("separate", "hamilton"):
                stock[f"{name}{suffix} compiled"] = training_step(torch.compile(layer, dynamic=False), x, dy)
    return ours, stock


@dataclass
class Result:
    name: str
    flops: float
    times: dict  # seconds per step, by contender; ours start with "ours"
    notes: dict = field(default_factory=dict)  # further columns

    @property
    def rival(self):
        return min((name for name in self.times if not name.startswith("ours")), key=self.times.get)

    @property
    def ratio(self):
        return self.times[self.rival] / self.times["ours"]

    @property
    def channels_last_ratio(self):
        ours = self.times.get("ours channels-last")
        return ours and self.times[self.rival] / ours


def measure(name, flops, ours, stock, device="cpu", **timing):
    torch.backends.cudnn.benchmark = True
    return Result(name, flops, race(ours, stock, device, **timing))
