"""The three passes as `torch.library` operators, each inside a `torch.autograd.Function`.

This is the route for `torch.compile`, `torch.func`, higher derivatives and tensor subclasses. The passes
are the three partial derivatives of one trilinear form, so each one's backward is the other two.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import backends
from .backends.base import Gradients, Plan
from .problem import Problem
from .products import PRODUCTS


class Geometry(NamedTuple):
    """What a problem holds beyond its operands."""

    product: str
    input_size: Sequence[int]
    output_size: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    channels_last: bool

    @classmethod
    def of(cls, p: Problem) -> "Geometry":
        sizes = (p.input_shape[2:], p.output_shape[2:], p.kernel)
        return cls(p.product.name, *sizes, p.stride, p.padding, p.dilation, p.groups, p.channels_last)


def _problem(stage: str, a: Tensor, b: Tensor, g: Geometry) -> Problem:
    product = PRODUCTS[g.product]
    inputs = b.shape[1] * product.parts * g.groups if stage == "input_grad" else a.shape[1]
    outputs = b.shape[1] if stage == "weight_grad" else b.shape[0]
    shapes = (a.shape[0], inputs, *g.input_size), (a.shape[0], outputs, *g.output_size)
    window = tuple(g.kernel), tuple(g.stride), tuple(g.padding), tuple(g.dilation)
    return Problem(product, *shapes, *window, g.groups, g.channels_last, a.dtype, a.device)


def _fake(stage: str, a: Tensor, b: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    p = _problem(stage, a, b, Geometry(*geometry))
    return {"forward": p.new_output, "input_grad": p.new_input, "weight_grad": p.new_weight}[stage]()


def _run(stage: str, a: Tensor, b: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    if a.shape[0] == 0:
        return _fake(stage, a, b, bias, *geometry).zero_()
    problem = _problem(stage, a, b, Geometry(*geometry))
    plan = backends.observed(backends.choose_plan(problem, backends.forced_backend()))
    return plan.weight_grad(a, b, False)[0] if stage == "weight_grad" else getattr(plan, stage)(a, b, bias)


for _stage in ("forward", "input_grad", "weight_grad"):
    torch.library.define(
        f"qkernels::{_stage}",
        "(Tensor a, Tensor b, Tensor? bias, str product, SymInt[] input_size, SymInt[] output_size, "
        "SymInt[] kernel, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, "
        "bool channels_last) -> Tensor",
    )
    torch.library.impl(f"qkernels::{_stage}", "default", partial(_run, _stage))
    torch.library.register_fake(f"qkernels::{_stage}", partial(_fake, _stage))


def _as_groups(tensor: Tensor, mapped: int | None, count: int, axis: int, parts: int) -> Tensor:
    """Moves a vmapped axis into the channels on `axis`, as the outermost groups of each part."""
    tensor = tensor.expand(count, *tensor.shape) if mapped is None else tensor.movedim(mapped, 0)
    return tensor.unflatten(axis + 1, (parts, -1)).movedim(0, axis + 1).flatten(axis, axis + 2)


class _Pass(torch.autograd.Function):
    """`apply(a, b, bias, geometry)`. `axes` has the channel axes of a, b and the result."""

    axes: tuple[int, int, int]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.plan = Differentiable(inputs[3])

    @classmethod
    def vmap(  # type: ignore[override]
        cls, info: Any, mapped: tuple[Any, ...], a: Tensor, b: Tensor, bias: Tensor | None, g: Geometry
    ) -> tuple[Tensor, int]:
        count, parts, (axis_a, axis_b, axis) = info.batch_size, PRODUCTS[g.product].parts, cls.axes
        if axis == 1 and mapped[1] is None and mapped[2] is None:
            a = a.movedim(mapped[0], 0)
            return cls.apply(a.flatten(0, 1), b, bias, g).unflatten(0, a.shape[:2]), 0
        a, b = _as_groups(a, mapped[0], count, axis_a, parts), _as_groups(b, mapped[1], count, axis_b, parts)
        bias = None if bias is None else _as_groups(bias, mapped[2], count, 0, parts)
        result = cls.apply(a, b, bias, g._replace(groups=g.groups * count))
        return result.unflatten(axis, (parts, count, -1)).movedim(axis + 1, 0).flatten(axis + 1, axis + 2), 0


class Differentiable(Plan):
    """The passes as functions that can themselves be differentiated, batched and traced."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    def form(self, stage: str) -> str:
        raise NotImplementedError("each operator chooses its own plan")

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return Forward.apply(x, weight, bias, self.geometry)

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return InputGrad.apply(dy, weight, bias, self.geometry)

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        return WeightGrad.apply(x, dy, None, self.geometry), self.channel_sums(dy) if with_bias else None


def gradients(
    plan: Plan, transposed: bool, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]
) -> Gradients:
    """Of a layer's input, weight and bias. A transposed layer is its problem's input gradient."""
    if not transposed:
        return plan.backward(x, weight, dy, needs)
    dw = plan.weight_grad(dy, x, False)[0] if needs[1] else None
    dx = plan.forward(dy, weight, None) if needs[0] else None
    return dx, dw, plan.channel_sums(dy) if needs[2] else None


class Forward(_Pass):
    axes = (1, 0, 1)

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry) -> Tensor:
        return torch.ops.qkernels.forward(x, weight, bias, *g)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        return *gradients(ctx.plan, False, x, weight, grad, ctx.needs_input_grad[:3]), None


class InputGrad(_Pass):
    axes = (1, 0, 1)

    @staticmethod
    def forward(dy: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry) -> Tensor:
        return torch.ops.qkernels.input_grad(dy, weight, bias, *g)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        dy, weight = ctx.saved_tensors
        return *gradients(ctx.plan, True, dy, weight, grad, ctx.needs_input_grad[:3]), None


class WeightGrad(_Pass):
    axes = (1, 1, 0)

    @staticmethod
    def forward(x: Tensor, dy: Tensor, bias: None, g: Geometry) -> Tensor:
        return torch.ops.qkernels.weight_grad(x, dy, bias, *g)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, dy), needs = ctx.saved_tensors, ctx.needs_input_grad
        dx = ctx.plan.input_grad(dy, grad, None) if needs[0] else None
        return dx, ctx.plan.forward(x, grad, None) if needs[1] else None, None, None
