"""A chain on plain tensors."""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.blocks import Norm
from ..dispatch import gradients_by_rerun, is_eager, is_final, plain_apply
from ..ops import Forward, Geometry
from . import passes
from .layout import Operands, Step, autocast, plans_for
from .passes import Link, Parameters, Saved, groups


class Origin(NamedTuple):
    """How to make a chain's input again, which then is not stored. The first weight must need no gradient."""

    function: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]


def _unfused(x: Tensor, link: Link, p: Parameters, s: Saved) -> Tensor:
    """The same block in operators that can be differentiated again, or batched."""
    block, norm = link.plan.block, link.norm
    y = Forward.apply(x, p.weight, p.bias, Geometry.of(block.problem))
    y = F.leaky_relu(y, block.slope) if block.slope else y.relu()
    if norm and norm.from_batch:
        y = F.batch_norm(y, None, None, p.gain, p.offset, True, eps=norm.eps)
    elif norm:
        shape = (-1, *[1] * len(block.pool))
        y = (y - s.affine[0].view(shape)) * (s.inverse if p.gain is None else s.inverse * p.gain).view(shape)
        y = (y if p.offset is None else y + p.offset.view(shape)).to(x.dtype)
    if link.keys is not None:
        y = y * block.survivors(link.keys) / (1 - block.dropout)
    for axis, window in enumerate(block.pool, 2):
        if window > 1:
            whole = y.narrow(axis, 0, block.output_shape[axis] * window)
            y = whole.unflatten(axis, (-1, window)).mean(axis + 1)
    return y


def _through_unfused(
    dy: Tensor,
    x: Tensor,
    links: Sequence[Link],
    parameters: Sequence[Parameters],
    saved: list[Saved],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    def rerun(y: Tensor, *flat: Tensor | None) -> Tensor:
        with torch.autocast(dy.device.type, enabled=False):
            for link, p, s in zip(links, groups(Parameters, flat), saved, strict=True):
                y = _unfused(y, link, p, s)
        return y

    return gradients_by_rerun(rerun, list(chain([x], *parameters)), dy, needs)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, links: Sequence[Link], origin: Origin | None, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        y, saved = passes.forward(x, links, groups(Parameters, parameters), for_backward=True)
        if origin:
            saved[0] = x.new_zeros(()).expand_as(x)
        ctx.links, ctx.remake = links, origin and origin.function
        ctx.save_for_backward(*parameters, *saved, *(origin.tensors if origin else ()))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        links, needs, tensors = ctx.links, ctx.needs_input_grad[2:], iter(ctx.saved_tensors)
        parameters = groups(Parameters, list(islice(tensors, len(needs) - 1)))
        saved = groups(Saved, list(islice(tensors, len(links) * len(Saved._fields))))
        ingredients = list(tensors)
        if not is_final(dy):
            with torch.enable_grad():
                x = ctx.remake(*ingredients) if ctx.remake else saved[0].values
            return None, None, *_through_unfused(dy, x, links, parameters, saved, needs)
        ctx.maybe_clear_saved_tensors()  # so that each block's are freed as soon as it is done
        return None, None, *passes.backward(dy, links, parameters, saved, needs)


_apply = plain_apply(_Chain)


def _start(step: Step, o: Operands) -> Norm | None:
    """Counts the batch, as the stock norm's `forward` does."""
    if step.eps is None:
        return None
    momentum = o.momentum
    if o.count is not None:
        o.count.add_(1)
        momentum = 1 / float(o.count) if momentum is None else momentum
    momentum = momentum if momentum and o.running_mean is not None else None
    return Norm(step.eps, step.from_batch, momentum, o.running_mean, o.running_var)


def run(
    x: Tensor, steps: Sequence[Step], operands: Sequence[Operands], forced: str | None, origin: Origin | None
) -> Tensor | None:
    x, operands = autocast(x, operands)
    flat = [t for o in operands for t in o[:4]]
    if not is_eager(x, *flat) or not (plans := plans_for(x, steps, operands, forced)):
        return None
    links = [
        Link(plan, _start(step, o), plan.block.new_keys())
        for plan, step, o in zip(plans, steps, operands, strict=True)
    ]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *flat)):
        return _apply(links, origin, x, *flat)
    return passes.forward(x, links, groups(Parameters, flat), for_backward=False)[0]
