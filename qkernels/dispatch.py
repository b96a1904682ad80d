"""Routes a call: straight to its cached plan, through the operators of `ops`, or to the reference."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting

from . import backends, ops, reference
from .arguments import Options, describe, normalised, wrong_axes
from .backends.base import Plan

_PLAIN = (Tensor, torch.nn.Parameter)
_MOST_PLANS = 4096
_plans: dict[tuple[Any, ...], Plan] = {}


def _is_transformed() -> bool:
    return _are_functorch_transforms_active() or _len_torch_dispatch_stack() > 0


def _is_portable() -> bool:
    """Exported graphs must run without qkernels, and only stock operators have forward-mode derivatives."""
    return is_exporting() or _is_tracing() or forward_ad._current_level >= 0


def _is_plain(tensor: Tensor | None) -> bool:
    """Whether memory holds the values: PyTorch also has lazily negated tensors, and zeros without memory."""
    return tensor is None or (type(tensor) in _PLAIN and not (tensor.is_neg() or tensor._is_zerotensor()))


def is_eager(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> bool:
    """Whether these are plain tensors that no compiler, tracer or function transform is following."""
    followed = is_dynamo_compiling() or _is_transformed() or _is_portable()
    return not followed and _is_plain(x) and _is_plain(weight) and _is_plain(bias)


def is_final(grad: Tensor) -> bool:
    """Whether a backward pass got a plain gradient, and nothing will differentiate or batch its work."""
    watched = torch.is_grad_enabled() or _is_transformed()
    return not (watched or is_legacy_batchedtensor(grad)) and _is_plain(grad)


def gradients(
    plan: Plan, transposed: bool, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]
) -> tuple[Any, Any, Any]:
    """Of an eager call's input, weight and bias."""
    if not is_final(dy):
        return ops.gradients(transposed, x, weight, dy, needs, ops.Geometry.of(plan.problem))
    if not transposed:
        return plan.backward(x, weight, dy, needs)
    dw = plan.weight_grad(dy, x, False)[0] if needs[1] else None
    dx = plan.forward(dy, weight, None) if needs[0] else None
    return dx, dw, plan.channel_sums(dy) if needs[2] else None


class QuaternionConvolution(torch.autograd.Function):
    """An eager call. The operators' dispatch would cost more than a small convolution does."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.call = plan, transposed
        return plan.input_grad(x, weight, bias) if transposed else plan.forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, weight), (plan, transposed) = ctx.saved_tensors, ctx.call
        return *gradients(plan, transposed, x, weight, dy, ctx.needs_input_grad[:3]), None, None


# Function.apply only adds support for functorch, which never comes this way.
_apply = super(torch.autograd.Function, QuaternionConvolution).apply  # type: ignore[misc]


def autocast_inputs(*tensors: Tensor | None) -> list[Any]:
    """Casts as autocast does for `conv2d`: floating point other than float64."""
    assert tensors[0] is not None
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t for t in tensors]


def _on_reference(x: Tensor, weight: Tensor, bias: Tensor | None, o: Options) -> Tensor:
    if not o.dims:
        return reference.qlinear(x, weight, bias, product=o.product)
    name, rest = ("qconv", (o.dilation, o.groups))
    if o.transposed:
        name, rest = ("qconv_transpose", (o.output_padding, o.groups, o.dilation))  # type: ignore[assignment]
    return getattr(reference, f"{name}{o.dims}d")(
        x, weight, bias, o.stride, o.padding, *rest, product=o.product
    )


def cached_plan(x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Plan | None:
    """The plan for a call on plain tensors, checked on first sight. None if there is nothing to compute."""
    forced = backends.forced_backend()
    key = (
        options, forced, x.shape, x.stride(), x.dtype, x.device,
        weight.shape, weight.stride(), weight.dtype, weight.device,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )  # fmt: skip
    try:
        plan = _plans.get(key)
    except TypeError:  # lists are as good as tuples, but have no hash
        return cached_plan(x, weight, bias, tuple(normalised(Options(*options))))
    if plan is None:
        problem = describe(x, weight, bias, Options(*options))
        if x.is_meta or not x.numel():
            return None
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = backends.choose_plan(problem, forced)
    return backends.observed(plan)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    """Any layer's call. `options` has the fields of `Options`, in a plain tuple: that is quicker."""
    if is_dynamo_compiling():
        from .opaque import opaque_route  # Dynamo really runs an import that it meets

        return opaque_route(x, weight, bias, options)
    return route(x, weight, bias, options)


def route(x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    if x.dim() != options[0] + 2:
        return _with_one_batch_axis(x, weight, bias, options)
    if torch._C._is_any_autocast_enabled():
        x, weight, bias = autocast_inputs(x, weight, bias)
    if is_eager(x, weight, bias) and (plan := cached_plan(x, weight, bias, options)):
        transposed = options[6]
        if torch.is_grad_enabled():
            return _apply(x, weight, bias, plan, transposed)
        return plan.input_grad(x, weight, bias) if transposed else plan.forward(x, weight, bias)

    named = Options(*options)
    if _is_tracing():  # sizes are tensors here, so the checks cannot read them
        return _on_reference(x, weight, bias, named)
    problem = describe(x, weight, bias, named)
    if _is_portable():
        if not is_exporting() and (forced := backends.forced_backend()) not in (None, "", "torch"):
            raise backends.refused(forced, "only stock operators have forward-mode derivatives")
        return _on_reference(x, weight, bias, named)
    function = ops.InputGrad if named.transposed else ops.Forward
    return function.apply(x, weight, bias, ops.Geometry.of(problem))


def _with_one_batch_axis(x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    dims = options[0]
    if x.dim() == dims + 1:
        return convolve(x.unsqueeze(0), weight, bias, options).squeeze(0)
    if dims or not x.dim():
        raise wrong_axes(x, dims)
    return convolve(x.flatten(0, -2), weight, bias, options).unflatten(0, x.shape[:-1])
