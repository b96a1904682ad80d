"""Runs consecutive fused blocks as one autograd node, so that only their activations are stored."""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import recording
from .backends.blocks import BlockPlan, Image, Keep, Norm, affine_of
from .dispatch import is_final
from .ops import Forward, Geometry


class Link(NamedTuple):
    plan: BlockPlan
    norm: Norm | None


class Parameters(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None  # the norm's weight
    offset: Tensor | None  # the norm's bias


class Origin(NamedTuple):
    """How to make a chain's input again, which then is not stored. The first weight must need no gradient."""

    function: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]


class _Saved(NamedTuple):
    values: Tensor  # the input, with the next field
    pending: Tensor | None
    kept: Any
    affine: Any
    inverse: Any  # of the deviation
    keys: Tensor | None


def _groups(kind: Any, items: Sequence[Any]) -> list[Any]:
    size = len(kind._fields)
    return [kind(*items[start : start + size]) for start in range(0, len(items), size)]


def _note(plan: BlockPlan, stage: str) -> None:
    if recording.logs:
        recording.note(plan.block.problem, stage, plan.form(stage))


def _forward(x: Image, link: Link, p: Parameters, for_backward: bool) -> tuple[Image, _Saved]:
    (plan, norm), affine, inverse = link, None, None
    keys = plan.block.new_keys()
    kept: Tensor | None
    if norm and norm.from_batch:
        kept, moments = plan.activate(x, p.weight, p.bias)
        affine, inverse = plan.normalise(moments, norm, p.gain, p.offset)
        y = plan.finish(kept, affine, keys)
    else:
        if norm:
            assert norm.running_mean is not None and norm.running_var is not None
            affine, inverse = affine_of(norm.running_mean, norm.running_var, norm.eps, p.gain, p.offset)
        keep: Keep = "nothing" if not for_backward else "values" if norm else "signs"
        y, kept = plan.forward(x, p.weight, p.bias, affine, keys, keep)
    _note(plan, "forward")
    return y, _Saved(*x, kept, affine, inverse, keys)


def _backward(dy: Tensor, link: Link, p: Parameters, s: _Saved, needs: tuple[bool, ...]) -> list[Any]:
    """The gradients of the input and the parameters, in the order of `needs`."""
    if not any(needs):
        return [None] * len(needs)
    (plan, norm), slopes, gain_grad, offset_grad = link, None, None, None
    dy = plan.receive(dy)
    if norm and norm.from_batch:
        slopes, gain_grad, offset_grad = plan.slopes(
            plan.sums(s.kept, dy, s.affine, s.keys), s.affine, s.inverse
        )
    elif norm:
        slopes = F.pad(s.affine[:2], (0, 0, 0, 2))
        if any(needs[3:]):
            offset_grad, moment = plan.totals(plan.sums(s.kept, dy, s.affine, s.keys))
            gain_grad = moment * s.inverse
    found: Sequence[Tensor | None] = (None,) * 3
    if any(needs[:3]):
        found = plan.backward(Image(s.values, s.pending), p.weight, s.kept, dy, slopes, s.keys, needs[:3])
    for stage, needed in (("weight_grad", needs[1]), ("input_grad", needs[0])):
        if needed:
            _note(plan, stage)
    return [
        grad if needed else None for grad, needed in zip((*found, gain_grad, offset_grad), needs, strict=True)
    ]


def _unfused(x: Tensor, link: Link, p: Parameters, s: _Saved) -> Tensor:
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
    if s.keys is not None:
        y = y * block.survivors(s.keys) / (1 - block.dropout)
    for axis, window in enumerate(block.pool, 2):
        if window > 1:
            y = (
                y.narrow(axis, 0, block.output_shape[axis] * window)
                .unflatten(axis, (-1, window))
                .mean(axis + 1)
            )
    return y


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, links: Sequence[Link], origin: Origin | None, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        image = Image(x)
        saved: list[Any] = []
        for link, p in zip(links, _groups(Parameters, parameters), strict=True):
            image, more = _forward(image, link, p, for_backward=True)
            saved += more
        if origin:
            saved[0] = x.new_zeros(()).expand_as(x)
        ctx.links, ctx.remake = links, origin and origin.function
        ctx.save_for_backward(*parameters, *saved, *(origin.tensors if origin else ()))
        return image.values

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        links, needs, tensors = ctx.links, ctx.needs_input_grad[2:], iter(ctx.saved_tensors)
        parameters = _groups(Parameters, list(islice(tensors, len(needs) - 1)))
        saved = _groups(_Saved, list(islice(tensors, len(links) * len(_Saved._fields))))
        ingredients = list(tensors)
        if not is_final(dy):
            with torch.enable_grad():
                x = ctx.remake(*ingredients) if ctx.remake else saved[0].values
            return None, None, *_through_unfused(dy, x, links, parameters, saved, needs)

        ctx.maybe_clear_saved_tensors()  # so that each block's are freed as soon as it is done
        grads: list[Tensor | None] = []
        for link, p in zip(reversed(links), reversed(parameters), strict=True):
            needs, own = needs[: -len(p)], needs[-len(p) :]
            dy, *found = _backward(dy, link, p, saved.pop(), (any(needs), *own))
            grads[:0] = found
        return None, None, dy, *grads


def _through_unfused(
    dy: Tensor,
    x: Tensor,
    links: Sequence[Link],
    parameters: Sequence[Parameters],
    saved: list[_Saved],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Aliases, so that a weight that is used twice gets each use's gradient once.
        inputs: list[Any] = [None if t is None else t.view_as(t) for t in chain([x], *parameters)]
        y = inputs[0]
        for link, p, s in zip(links, _groups(Parameters, inputs[1:]), saved, strict=True):
            y = _unfused(y, link, p, s)
    wanted = [t for t, needed in zip(inputs, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=again))
    return [next(found) if needed else None for needed in needs]


def run(x: Tensor, links: Sequence[Link], parameters: Sequence[Parameters], origin: Origin | None) -> Tensor:
    """The last block's output. The tensors are plain ones, which the plans were made for."""
    flat = [tensor for p in parameters for tensor in p]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *flat)):
        return _Chain.apply(links, origin, x, *flat)
    image = Image(x)
    for link, p in zip(links, parameters, strict=True):
        image = _forward(image, link, p, for_backward=False)[0]
    return image.values
