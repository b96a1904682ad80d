"""The calls that tests and benchmarks share."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
import torch.nn.functional as F

from qkernels import functional, rivals
from qkernels.arguments import Options, describe


@dataclass(frozen=True)
class Case:
    """One call. Channels are real channels; an empty `size` is a linear layer."""

    name: str
    batch: int
    inputs: int
    outputs: int
    size: tuple
    kernel: int | tuple = 3
    stride: int | tuple = 1
    padding: int | tuple | str = 1
    dilation: int | tuple = 1
    groups: int = 1
    product: str = "separable"
    transposed: bool = False
    output_padding: int | tuple = 0
    bias: bool = True

    def __str__(self):
        return self.name

    def but(self, suffix, **changes):
        return replace(self, name=f"{self.name}-{suffix}", **changes)

    @property
    def weight_shape(self):
        kernel = self.kernel if isinstance(self.kernel, tuple) else (self.kernel,) * len(self.size)
        first, second = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (first, second // (4 * self.groups), *kernel)

    @property
    def options(self):
        """The keyword arguments that the quaternion operator shares with the real one."""
        if not self.size:
            return {}
        names = ["stride", "padding", "dilation", "groups"] + ["output_padding"] * self.transposed
        return {name: getattr(self, name) for name in names}

    @property
    def operator(self):
        return f"conv{'_transpose' * self.transposed}{len(self.size)}d" if self.size else "linear"

    def function(self, module=functional):
        """The call as a function of (input, weight, bias), from `functional` or `reference`."""
        return partial(getattr(module, f"q{self.operator}"), product=self.product, **self.options)

    def stock_forms(self, like):
        real = partial(getattr(F, self.operator), **self.options)
        if not self.size:
            real = lambda x, w, bias, groups: F.linear(x, w, bias)  # noqa: E731
        return rivals.stock_forms(real, self.product, like, self.groups, self.transposed)

    def problem(self, dtype=torch.float32, device="cpu", channels_last=False):
        x = torch.empty(self.batch, self.inputs, *self.size, dtype=dtype, device="meta")
        options = Options(len(self.size), self.product, transposed=self.transposed, **self.options)
        problem = describe(x, x.new_empty(self.weight_shape), None, options)
        return replace(
            problem, device=torch.device(device), channels_last=channels_last and len(self.size) > 1
        )

    def tensors(self, dtype=torch.float32, device="cpu", channels_last=False, seed=0):
        """Random input, weight and bias that require gradients, and an output gradient."""
        problem = self.problem()
        generator = torch.Generator(device).manual_seed(seed)
        draw = partial(torch.randn, generator=generator, device=device)
        x = draw(self.batch, self.inputs, *self.size).to(dtype)
        dy = draw(problem.input_shape if self.transposed else problem.output_shape).to(dtype)
        if channels_last:
            x, dy = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, dy))
        weight = (draw(self.weight_shape) / (4 * prod(self.weight_shape[1:])) ** 0.5).to(dtype)
        bias = draw(self.outputs).to(dtype).requires_grad_() if self.bias else None
        return x.requires_grad_(), weight.requires_grad_(), bias, dy

    @property
    def flops(self):
        """Of forward plus backward, counted as direct real convolutions: 4 separable, 16 Hamilton."""
        problem = self.problem()
        forward = 2 * prod(problem.output_shape) * prod(problem.weight_shape[1:])
        return 3 * forward * (4 if self.product == "hamilton" else 1)


QCNN_LAYERS = [
    Case("qcnn-1", 32, 256, 48, (64, 64)),
    Case("qcnn-2", 32, 48, 100, (64, 64)),
    Case("qcnn-3", 32, 100, 204, (32, 32)),
    Case("qcnn-4", 32, 204, 408, (32, 32)),
]

RESNET_LAYERS = [
    Case(f"resnet-{channels}", 32, channels, channels, (size, size))
    for channels, size in [(64, 56), (128, 28), (256, 14), (512, 7)]
]

# Stride-1 3×3 calls, small enough for an interpreter.
AWKWARD_3X3 = [
    Case("one-pixel", 1, 4, 4, (1, 1)),
    Case("one-row", 2, 8, 4, (1, 19)),
    Case("one-column", 2, 4, 8, (19, 1)),
    Case("smaller-than-a-tile", 3, 12, 20, (3, 2)),
    Case("ragged-tiles", 2, 20, 12, (9, 13)),
    Case("aligned-rows", 2, 32, 64, (5, 16)),
    Case("paper-widths", 1, 100, 204, (4, 8)),
    Case("no-padding", 2, 8, 12, (7, 10), padding="valid"),
    Case("wide-padding", 1, 8, 8, (5, 6), padding=(3, 2)),
    Case("no-bias", 2, 8, 8, (6, 12), bias=False),
    Case("groups", 2, 24, 36, (6, 8), groups=3),
    Case("depthwise", 2, 12, 12, (5, 7), groups=3),
    Case("hamilton", 2, 12, 20, (7, 8), product="hamilton"),
    Case("hamilton-groups", 1, 16, 24, (5, 6), groups=2, product="hamilton"),
    Case("volume", 1, 8, 12, (4, 5, 8)),
    Case("hamilton-volume", 2, 4, 8, (3, 6, 5), product="hamilton"),
    Case("transposed", 2, 8, 12, (5, 8), transposed=True),
]

AWKWARD_OTHERS = [
    Case("pointwise", 2, 20, 12, (5, 8), kernel=1, padding=0),
    Case("five-by-five", 1, 8, 12, (9, 8), kernel=5, padding=2),
    Case("even-same", 2, 8, 8, (6, 8), kernel=(2, 4), padding="same"),
    Case("strided", 2, 12, 8, (9, 10), stride=2),
    Case("stride-past-kernel", 1, 8, 8, (10, 11), kernel=2, stride=3, padding=0),
    Case("dilated", 1, 8, 12, (9, 16), dilation=2, padding=2),
    Case("all-uneven", 2, 16, 24, (11, 9), (3, 2), (2, 1), (0, 2), (1, 3), groups=2),
    Case("signal", 2, 12, 8, (40,), kernel=7, padding=3),
    Case("hamilton-strided-signal", 2, 8, 8, (21,), kernel=4, stride=2, product="hamilton"),
    Case("strided-volume", 1, 8, 8, (5, 6, 7), kernel=(2, 3, 1), stride=(2, 1, 2), padding=(1, 0, 0)),
    Case("upsampling", 2, 12, 8, (4, 5), stride=2, transposed=True, output_padding=1),
    Case("padding-past-stride", 1, 8, 8, (4, 5), dilation=3, transposed=True, output_padding=(2, 1)),
    Case("hamilton-upsampling", 1, 16, 8, (3, 2, 4), 2, 2, 0, groups=2, product="hamilton", transposed=True),
    Case("linear", 5, 28, 12, ()),
    Case("hamilton-linear", 19, 12, 72, (), product="hamilton"),
]

AWKWARD = AWKWARD_3X3 + AWKWARD_OTHERS
