"""Describes a chain, on one input, as the blocks that a back end plans for."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..arguments import Options, describe, is_channels_last
from ..backends.blocks import POOL_WINDOWS, Block, BlockPlan
from ..dispatch import autocast_inputs
from ..problem import Problem, Sizes

_MOST_CHAINS = 1024
_chains: dict[tuple[Any, ...], list[Block] | None] = {}


class Step(NamedTuple):
    """One block's settings, as plain values."""

    options: tuple[Any, ...]  # the fields of `Options`
    slope: float = 1.0
    eps: float | None = None  # None without a norm
    from_batch: bool = False
    dropout: float = 0.0
    pool: Sizes | None = None
    before_mean: bool = False  # a global average comes next, so any pooling that leaves nothing out is free
    channels_last: bool = False  # although neither the input nor the weight is

    def window(self, size: Sizes) -> Sizes:
        if self.pool is None and self.before_mean:
            return tuple(gcd(n, POOL_WINDOWS[-1]) for n in size)
        return self.pool or (1,) * len(size)


class Operands(NamedTuple):
    """What may change between two calls of one block. All but the first two are the norm's."""

    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None = None
    offset: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    count: Tensor | None = None  # type: ignore[assignment]  # of the batches, if this one is to be counted
    momentum: float | None = 0.0  # the batch's share in the running statistics; None for a plain average


def autocast(x: Tensor, operands: Sequence[Operands]) -> tuple[Tensor, Sequence[Operands]]:
    """Casts the input and the convolutions' parameters."""
    if not torch._C._is_any_autocast_enabled():
        return x, operands
    x, *cast = autocast_inputs(x, *(t for o in operands for t in o[:2]))
    return x, [Operands(w, b, *o[2:]) for o, w, b in zip(operands, cast[::2], cast[1::2], strict=True)]


def plans_for(
    x: Tensor, steps: Sequence[Step], operands: Sequence[Operands], forced: str | None
) -> list[BlockPlan] | None:
    """None if the steps do not fit the input or each other, or if the back end does not fuse one."""
    tensors = [x, *(t for o in operands for t in o[:6])]
    key = (*steps, *[None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors])
    try:
        blocks = _chains[key]
    except TypeError:  # an option was set to a list
        return None
    except KeyError:
        if len(_chains) >= _MOST_CHAINS:
            _chains.clear()
        blocks = _chains[key] = _describe(x, steps, operands)
    plans: list[Any] = [backends.choose_block_plan(block, forced) for block in blocks or ()]
    return plans if plans and None not in plans else None


def _is_ungrouped(p: Problem) -> bool:
    return p.groups == 1 or p.group_inputs == p.group_outputs == 1


def _norm_fits(step: Step, o: Operands, p: Problem) -> bool:
    if step.eps is None:
        return True
    tensors = [t for t in o[2:6] if t is not None]
    enough = prod(p.output_shape) > p.output_shape[1] or not step.from_batch
    alike = all(t.shape == p.output_shape[1:2] and t.device == p.device for t in tensors)
    return step.eps > 0 and enough and alike and {t.dtype for t in tensors} <= {p.dtype, torch.float32}


def _describe(x: Tensor, steps: Sequence[Step], operands: Sequence[Operands]) -> list[Block] | None:
    blocks: list[Block] = []
    last = is_channels_last(x)
    for step, o in zip(steps, operands, strict=True):
        try:
            problem = describe(x, o.weight, o.bias, Options(*step.options))
        except (TypeError, ValueError):
            return None
        last |= problem.channels_last or step.channels_last
        problem = replace(problem, channels_last=last)
        private = False
        if blocks:
            # A private layout follows the parts and the groups, so both sides must agree on them.
            earlier = blocks[-1].problem
            alike = earlier.product.parts == problem.product.parts
            private = alike and _is_ungrouped(earlier) and _is_ungrouped(problem)
            blocks[-1] = blocks[-1]._replace(private_output=private)
        window = step.window(problem.output_shape[2:])
        blocks.append(Block(problem, step.slope, step.dropout, window, private, False, step.eps is not None))
        if 0 in blocks[-1].output_shape or not _norm_fits(step, o, problem):
            return None
        x = x.new_empty(()).expand(blocks[-1].output_shape)
    return blocks
