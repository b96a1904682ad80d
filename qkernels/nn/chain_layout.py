"""Describes stages, on one input, as the blocks that a back end plans for."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from .. import chains
from ..arguments import describe, is_channels_last
from ..backends.blocks import Block
from ..problem import Problem
from .stages import Stage

_MOST_CHAINS = 1024
_chains: dict[tuple[Any, ...], list[Block] | None] = {}


def uses_batch(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


def _outline(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def norm_tensors(norm: Any) -> tuple[Tensor | None, ...]:
    return (norm.weight, norm.bias, norm.running_mean, norm.running_var) if norm else ()


def blocks_for(
    x: Tensor, stages: Sequence[Stage], parameters: Sequence[chains.Parameters]
) -> list[Block] | None:
    """None if the stages do not fit the input, or each other."""
    key = (_outline(x), *[
        (s.options, s.slope, s.dropout, s.pool, s.before_mean, s.channels_last,
         s.norm and (uses_batch(s.norm), s.norm.eps),
         *map(_outline, (p.weight, p.bias, *norm_tensors(s.norm))))
        for s, p in zip(stages, parameters, strict=True)
    ])  # fmt: skip
    try:
        return _chains[key]
    except TypeError:  # an option was set to a list
        return None
    except KeyError:
        if len(_chains) >= _MOST_CHAINS:
            _chains.clear()
        blocks = _chains[key] = _describe(x, stages, parameters)
        return blocks


def _is_ungrouped(p: Problem) -> bool:
    return p.groups == 1 or p.group_inputs == p.group_outputs == 1


def _fits(norm: Any, p: Problem) -> bool:
    tensors = [t for t in norm_tensors(norm) if t is not None]
    enough = prod(p.output_shape) > p.output_shape[1] or not uses_batch(norm)
    alike = all(t.shape == p.output_shape[1:2] and t.device == p.device for t in tensors)
    return norm.eps > 0 and enough and alike and {t.dtype for t in tensors} <= {p.dtype, torch.float32}


def _describe(
    x: Tensor, stages: Sequence[Stage], parameters: Sequence[chains.Parameters]
) -> list[Block] | None:
    blocks: list[Block] = []
    last = is_channels_last(x)
    for stage, p in zip(stages, parameters, strict=True):
        try:
            problem = describe(x, p.weight, p.bias, stage.options)
        except (TypeError, ValueError):
            return None
        last |= problem.channels_last or stage.channels_last
        problem = replace(problem, channels_last=last)
        private = False
        if blocks:
            # A private layout follows the parts and the groups, so both sides must agree on them.
            earlier = blocks[-1].problem
            alike = earlier.product.parts == problem.product.parts
            private = alike and _is_ungrouped(earlier) and _is_ungrouped(problem)
            blocks[-1] = blocks[-1]._replace(private_output=private)
        window = stage.window(problem.output_shape[2:])
        blocks.append(Block(problem, stage.slope, stage.dropout, window, private, False, bool(stage.norm)))
        if 0 in blocks[-1].output_shape or (stage.norm and not _fits(stage.norm, problem)):
            return None
        x = x.new_empty(()).expand(blocks[-1].output_shape)
    return blocks
