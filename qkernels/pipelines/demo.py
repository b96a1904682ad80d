"""A tour that needs no data, no network and no extra: the kernel is right, it is fast, and it trains."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional, reference
from ..backends import record
from ..models.timing import median_seconds
from ..rivals import Layer, stock_forms
from . import recipes
from .classifier.classification import Classification
from .datasets import synthetic
from .errors import PipelineError
from .training import devices
from .training.trainer import Trainer

# The Q-CNN's last convolution at 64³, in real channels.
_INPUTS, _OUTPUTS, _EDGE, _BATCH = 204, 408, 32, 32
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 8e-3}
_LAYOUTS = {"channels-first": torch.contiguous_format, "channels-last": torch.channels_last}
_ours: Layer = partial(functional.qconv2d, padding=1)


def demo(epochs: int, seed: int, device: str | None) -> None:
    where = devices.prepare(device)
    torch.manual_seed(seed)
    print(f"QConv2d({_INPUTS}, {_OUTPUTS}, 3) on {_EDGE}×{_EDGE} images; {devices.describe(where)}\n")
    check_kernel(where)
    time_kernel(where, _BATCH)
    train_on_shapes(where, epochs, seed)


def _operands(device: torch.device, batch: int) -> list[Tensor]:
    """The input, the weight, the bias and the output's gradient."""
    random = partial(torch.randn, device=device, dtype=devices.precision(device))
    x, dy = (random(batch, channels, _EDGE, _EDGE) for channels in (_INPUTS, _OUTPUTS))
    return [x, random(_OUTPUTS, _INPUTS // 4, 3, 3) / _INPUTS**0.5, random(_OUTPUTS), dy]


def _both_passes(layer: Layer, operands: Sequence[Tensor]) -> list[Tensor]:
    x, weight, bias = (t.detach().requires_grad_() for t in operands[:3])
    y = layer(x, weight, bias)
    return [y.detach(), *torch.autograd.grad(y, (x, weight, bias), operands[3])]


def check_kernel(device: torch.device) -> None:
    operands = _operands(device, 2)
    with record() as passes:
        results = _both_passes(_ours, operands)
    exact = _both_passes(partial(reference.qconv2d, padding=1), [t.cpu().double() for t in operands])
    errors = [(got.cpu() - want).norm() / want.norm() for got, want in zip(results, exact, strict=True)]
    error, tolerance = torch.stack(errors).max().item(), _TOLERANCES[operands[0].dtype]
    backends = " and ".join(sorted({p.backend for p in passes}))
    if not error <= tolerance:
        raise PipelineError(
            f"the {backends} back end is off the reference by {error:.1e}, over the limit {tolerance:.0e}: "
            "report this with the output of `qkernels info`, and set QKERNELS_BACKEND=torch meanwhile"
        )
    print(
        f"Right: on the {backends} back end, the output and the gradients are within {error:.1e} "
        f"of the float64 reference (limit {tolerance:.0e})."
    )


def time_kernel(device: torch.device, batch: int) -> None:
    operands, calls = _operands(device, batch), 50 if device.type == "cuda" else 5
    layouts = {
        name: [t.contiguous(memory_format=layout) if t.dim() == 4 else t for t in operands]
        for name, layout in _LAYOUTS.items()
    }

    def best(layer: Layer) -> tuple[float, str]:
        """The median seconds in the better layout, and its name."""
        return min(
            (median_seconds(partial(_both_passes, layer, tensors), device, calls), name)
            for name, tensors in layouts.items()
        )

    forms = stock_forms(partial(F.conv2d, padding=1), "separable", operands[0])
    stock, layout, form = min((*best(layer), name) for name, layer in forms.items())
    ours, _ = best(_ours)
    print(
        f"Speed-up: {stock / ours:.1f}×. Forward and backward at batch {batch} take {1e3 * ours:.3g} ms, "
        f"against {1e3 * stock:.3g} ms for the fastest eager stock form ({form}, {layout})."
    )


def train_on_shapes(device: torch.device, epochs: int, seed: int) -> float:
    data = synthetic.shapes(16, (480, 150), seed)
    trainer = Trainer(Classification("qcnn", data, replace(recipes.DEFAULT, epochs=epochs), device), seed)
    for epoch in range(epochs):
        print(f"  epoch {epoch + 1}/{epochs}  loss {trainer.train_epoch(epoch):.4f}", file=sys.stderr)
    accuracy = float((trainer.validate().argmax(1) == data.val.labels).mean())
    print(
        f"Trained: a Q-CNN names {accuracy:.0%} of {len(data.val)} unseen {data.size}³ volumes rightly "
        f"({', '.join(data.classes)}); chance is {1 / len(data.classes):.0%}."
    )
    return accuracy
