"""A `Sequential` that runs its convolutions together with the pointwise layers after them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends, chains
from ..arguments import describe, is_channels_last
from ..backends.blocks import Block, Norm
from ..dispatch import autocast_inputs, is_eager
from ..problem import Problem
from .converter import QConverter
from .folded_converter import fold
from .stages import Stage, is_unwatched, take_stages

_MOST_CHAINS = 1024
_chains: dict[tuple[Any, ...], list[Block] | None] = {}


class FusedBlock(nn.Sequential):
    """`nn.Sequential`, with the same state dict and results, and fewer passes over memory.

    It fuses each run of these, where any but the first may be missing:

    1. `QConv1d/2d/3d` or `nn.Conv1d/2d/3d`, padded with zeros;
    2. `nn.ReLU` or `nn.LeakyReLU`;
    3. `QBatchNorm1d/2d/3d` in its default mode, or `nn.BatchNorm1d/2d/3d`;
    4. `nn.Dropout`, which draws other masks than the stock layer does from the same seed;
    5. `nn.AvgPool1d/2d/3d` of 2 or 4, or an adaptive average to one pixel.

    Consecutive runs, also in nested blocks, store only their activations. Any other module, and any with a
    hook, runs as usual.

    >>> block = FusedBlock(QConv2d(8, 16, 3, padding=1), nn.ReLU(), QBatchNorm2d(16), nn.AvgPool2d(2))
    >>> block(torch.randn(2, 8, 6, 6)).shape
    torch.Size([2, 16, 3, 3])
    """

    def forward(self, input: Any) -> Any:
        return run_fused(self, input)


def run_fused(modules: Iterable[nn.Module], x: Any) -> Any:
    """Applies the modules in turn."""
    if not is_eager(x):
        return _run_separately(modules, x)
    waiting = deque(_flattened(modules))
    while waiting:
        before = list(waiting)
        converter = waiting.popleft() if type(waiting[0]) is QConverter and is_unwatched(waiting[0]) else None
        stages = take_stages(waiting)
        taken = before[: len(before) - len(waiting)]
        if not taken:
            x = waiting.popleft()(x)
            continue
        y = _run_chain(x, converter, stages) if stages and isinstance(x, Tensor) else None
        if y is None and converter is not None:  # the stages may still be fused without it
            y, waiting = converter(x), deque(before[1:])
        x = _run_separately(taken, x) if y is None else y
    return x


def _run_separately(modules: Iterable[nn.Module], x: Any) -> Any:
    for module in modules:
        x = module(x)
    return x


def _flattened(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        if type(module) in (FusedBlock, nn.Sequential) and is_unwatched(module):
            yield from _flattened(module)  # type: ignore[arg-type]
        else:
            yield module


def _run_chain(x: Tensor, converter: Any, stages: list[Stage]) -> Tensor | None:
    """None if the separate modules must do it. They also say what is wrong with a bad call."""
    if x.device.type not in ("cpu", "cuda") or not x.numel():
        return None
    if converter is not None:
        if not (folded := fold(converter, stages[0], x)):
            return None
        x, stages = folded[0], [folded[1], *stages[1:]]

    x, *cast = autocast_inputs(x, *(t for s in stages for t in (s.conv.weight, s.conv.bias)))
    parameters = [
        chains.Parameters(weight, bias, *((s.norm.weight, s.norm.bias) if s.norm else (None, None)))
        for s, weight, bias in zip(stages, cast[::2], cast[1::2], strict=True)
    ]
    if not all(is_eager(x, *p[:2]) and is_eager(x, *p[2:]) for p in parameters):
        return None
    blocks, forced = _blocks(x, stages, parameters), backends.forced_backend()
    plans = [backends.choose_block_plan(block, forced) for block in blocks or ()]
    if not plans or None in plans:
        return None
    links = [
        chains.Link(plan, s.norm and _start(s.norm)) for plan, s in zip(plans, stages, strict=True) if plan
    ]
    return chains.run(x, links, parameters)


def _uses_batch(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


def _start(norm: Any) -> Norm:
    """Counts the batch, as the stock norm's `forward` does."""
    momentum = None
    if norm.training and norm.track_running_stats and norm.running_mean is not None:
        norm.num_batches_tracked.add_(1)
        momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    return Norm(norm.eps, _uses_batch(norm), momentum, norm.running_mean, norm.running_var)


def _outline(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _norm_tensors(norm: Any) -> tuple[Tensor | None, ...]:
    return (norm.weight, norm.bias, norm.running_mean, norm.running_var) if norm else ()


def _blocks(
    x: Tensor, stages: Sequence[Stage], parameters: Sequence[chains.Parameters]
) -> list[Block] | None:
    key = (_outline(x), *[
        (s.options, s.slope, s.dropout, s.pool, s.before_mean, s.norm and _uses_batch(s.norm),
         *map(_outline, (p.weight, p.bias, *_norm_tensors(s.norm))))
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
    tensors = [t for t in _norm_tensors(norm) if t is not None]
    enough = prod(p.output_shape) > p.output_shape[1] or not _uses_batch(norm)
    alike = all(t.shape == p.output_shape[1:2] and t.device == p.device for t in tensors)
    return enough and alike and {t.dtype for t in tensors} <= {p.dtype, torch.float32}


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
        last |= problem.channels_last
        problem = replace(problem, channels_last=last)
        private = False
        if blocks:
            # A private layout follows the parts and the groups, so both sides must agree on them.
            earlier = blocks[-1].problem
            alike = earlier.product.parts == problem.product.parts
            private = alike and _is_ungrouped(earlier) and _is_ungrouped(problem)
            blocks[-1] = blocks[-1]._replace(private_output=private)
        window = stage.window(problem.output_shape[2:])
        blocks.append(Block(problem, stage.slope, stage.dropout, window, private, False))
        if 0 in blocks[-1].output_shape or (stage.norm and not _fits(stage.norm, problem)):
            return None
        x = x.new_empty(()).expand(blocks[-1].output_shape)
    return blocks
