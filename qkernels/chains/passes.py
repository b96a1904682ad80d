"""A chain's forward and backward pass on its plans, outside autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..backends import recording
from ..backends.blocks import BlockPlan, Image, Keep, Norm, affine_of


class Link(NamedTuple):
    plan: BlockPlan
    norm: Norm | None
    keys: Tensor | None  # of the dropout's masks


class Parameters(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None  # the norm's weight
    offset: Tensor | None  # the norm's bias


class Saved(NamedTuple):
    values: Tensor  # the input, with the next field
    pending: Tensor | None
    kept: Any
    affine: Any
    inverse: Any  # of the deviation


def groups(kind: Any, items: Sequence[Any]) -> list[Any]:
    """Named tuples from their fields, which autograd and the operators take in one flat list."""
    size = len(kind._fields)
    return [kind(*items[start : start + size]) for start in range(0, len(items), size)]


def _note(plan: BlockPlan, stage: str) -> None:
    if recording.logs:
        recording.note(plan.block.problem, stage, plan.form(stage))


def block_forward(x: Image, link: Link, p: Parameters, for_backward: bool) -> tuple[Image, Saved]:
    (plan, norm, keys), affine, inverse = link, None, None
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
    return y, Saved(*x, kept, affine, inverse)


def forward(
    x: Tensor, links: Sequence[Link], parameters: Sequence[Parameters], for_backward: bool
) -> tuple[Tensor, list[Any]]:
    """The output and, `for_backward`, the fields of each block's `Saved`."""
    image = Image(x)
    saved: list[Any] = []
    for link, p in zip(links, parameters, strict=True):
        image, more = block_forward(image, link, p, for_backward)
        saved += more if for_backward else ()
        del more  # or a block's input would outlive the next block
        _note(link.plan, "forward")
    return image.values, saved


def _block_backward(dy: Tensor, link: Link, p: Parameters, s: Saved, needs: tuple[bool, ...]) -> list[Any]:
    if not any(needs):
        return [None] * len(needs)
    (plan, norm, keys), slopes, gain_grad, offset_grad = link, None, None, None
    dy = plan.receive(dy)
    if norm and norm.from_batch:
        sums = plan.sums(s.kept, dy, s.affine, keys)
        slopes, gain_grad, offset_grad = plan.slopes(sums, s.affine, s.inverse)
    elif norm:
        slopes = F.pad(s.affine[:2], (0, 0, 0, 2))
        if any(needs[3:]):
            offset_grad, moment = plan.totals(plan.sums(s.kept, dy, s.affine, keys))
            gain_grad = moment * s.inverse
    found: Sequence[Tensor | None] = (None,) * 3
    if any(needs[:3]):
        found = plan.backward(Image(s.values, s.pending), p.weight, s.kept, dy, slopes, keys, needs[:3])
    for stage, needed in (("weight_grad", needs[1]), ("input_grad", needs[0])):
        if needed:
            _note(plan, stage)
    return [
        grad if needed else None for grad, needed in zip((*found, gain_grad, offset_grad), needs, strict=True)
    ]


def backward(
    dy: Tensor,
    links: Sequence[Link],
    parameters: Sequence[Parameters],
    saved: list[Saved],
    needs: Sequence[bool],
) -> list[Any]:
    """The gradients of the input and the parameters, in the order of `needs`. Empties `saved` as it goes."""
    grads: list[Tensor | None] = []
    for link, p in zip(reversed(links), reversed(parameters), strict=True):
        needs, own = needs[: -len(p)], needs[-len(p) :]
        dy, *found = _block_backward(dy, link, p, saved.pop(), (any(needs), *own))
        grads[:0] = found
    return [dy, *grads]
