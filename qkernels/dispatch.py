"""Routes a call: straight to its cached plan, through the operators of `ops`, or to the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import backends, ops, reference
from .arguments import Options, describe, normalised, wrong_axes
from .backends.base import Plan

_PLAIN = (Tensor, torch.nn.Parameter)
_MOST_PLANS = 4096
_plans: dict[tuple[Any, ...], Plan] = {}


def _is_transformed() -> bool:
    return _are_functorch_transforms_active() or _len_torch_dispatch_stack() > 0


def _counts_flops() -> bool:
    modes = _get_current_dispatch_mode_stack() if _len_torch_dispatch_stack() else ()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def _is_recorded() -> bool:
    return is_exporting() or _is_tracing() or forward_ad._current_level >= 0


def is_portable() -> bool:
    """Exported graphs must run without qkernels. Only stock operators have forward-mode derivatives, and
    formulas for their FLOPs."""
    return _is_recorded() or _counts_flops()


def _is_plain(tensor: Tensor) -> bool:
    """Whether memory holds the values: PyTorch also has lazily negated tensors, and zeros without memory."""
    return type(tensor) in _PLAIN and not (tensor.is_neg() or tensor._is_zerotensor())


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether these are plain tensors that no compiler, tracer or function transform is following."""
    if is_dynamo_compiling() or _is_transformed() or _is_recorded():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator would cost more than the tests)
        if tensor is not None and not _is_plain(tensor):
            return False
    return True


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for calls that are `is_eager`, without the time that it spends on `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_final(grad: Tensor) -> bool:
    """Whether a backward pass got a plain gradient, and nothing will differentiate or batch its work."""
    watched = torch.is_grad_enabled() or _is_transformed()
    return not (watched or is_legacy_batchedtensor(grad)) and _is_plain(grad)


def backward_plan(plan: Plan, dy: Tensor) -> Plan:
    """What runs an eager call's backward pass."""
    return plan if is_final(dy) else ops.Differentiable(ops.Geometry.of(plan.problem))


def gradients_by_rerun(
    function: Callable[..., Tensor], tensors: Sequence[Tensor | None], dy: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """For a backward pass that is not final: through `function`, which repeats its forward in operators."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that a tensor that is used twice gets each use's gradient once.
        inputs: list[Any] = [None if t is None else t.view_as(t) for t in tensors]
        y = function(*inputs)
    wanted = [t for t, needed in zip(inputs, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=again))
    return [next(found) if needed else None for needed in needs]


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
        needs = ctx.needs_input_grad[:3]
        return *ops.gradients(backward_plan(plan, dy), transposed, x, weight, dy, needs), None, None


_apply = plain_apply(QuaternionConvolution)


def autocast_inputs(*tensors: Tensor | None) -> list[Any]:
    """Casts as autocast does for `conv2d`: floating point other than float64."""
    if not torch._C._is_any_autocast_enabled():
        return list(tensors)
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
    if is_portable():
        if not is_exporting() and (forced := backends.forced_backend()) not in (None, "", "torch"):
            raise backends.refused(
                forced, "only stock operators have forward-mode derivatives and FLOP counts"
            )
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
