"""A `Sequential` that runs its convolutions together with the pointwise layers after them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends, chains
from ..backends.blocks import Norm
from ..dispatch import autocast_inputs, is_eager
from .chain_layout import blocks_for, norm_tensors, uses_batch
from .converter import QConverter
from .folded_converter import fold
from .stages import Stage, is_unwatched, take_stages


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

    >>> from qkernels import QBatchNorm2d, QConv2d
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
    waiting: deque[Any] = deque(_flattened(modules))
    while waiting:
        converter = waiting.popleft() if type(waiting[0]) is QConverter and is_unwatched(waiting[0]) else None
        stages = take_stages(waiting)
        if converter is not None:
            folded = fold(converter, stages[0], x) if stages and _is_fusable(x) else None
            x, stages = (folded[0], [folded[1], *stages[1:]]) if folded else (converter(x), stages)
        if stages:
            x = _run_stages(x, stages)
        elif converter is None and waiting:
            x = waiting.popleft()(x)
    return x


def _run_separately(modules: Iterable[Callable[[Any], Any]], x: Any) -> Any:
    for module in modules:
        x = module(x)
    return x


def _flattened(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        if type(module) in (FusedBlock, nn.Sequential) and is_unwatched(module):
            yield from _flattened(module)  # type: ignore[arg-type]
        else:
            yield module


def _is_fusable(x: Any) -> bool:
    dense = isinstance(x, Tensor) and is_eager(x) and x.layout == torch.strided and not x.is_nested
    return dense and x.device.type in ("cpu", "cuda") and x.numel() > 0


def _is_trained(stage: Stage) -> bool:
    tensors = (stage.conv.weight, stage.conv.bias, *norm_tensors(stage.norm))
    return any(t is not None and t.requires_grad for t in tensors)


def _run_stages(x: Any, stages: list[Stage]) -> Any:
    if _is_fusable(x):
        # Frozen stages at the start are a chain of their own, which stores nothing.
        if torch.is_grad_enabled() and not x.requires_grad:
            frozen = next((n for n, stage in enumerate(stages) if _is_trained(stage)), 0)
            if frozen:
                return _run_stages(_run_stages(x, stages[:frozen]), stages[frozen:])
        if (y := _run_chain(x, stages)) is not None:
            return y
    if len(stages) == 1:
        return _run_separately(stages[0].modules, x)
    for stage in stages:
        x = _run_stages(x, [stage])
    return x


def _run_chain(x: Tensor, stages: list[Stage]) -> Tensor | None:
    """None if a stage needs its separate modules. They also say what is wrong with a bad call."""
    x, *cast = autocast_inputs(x, *(t for s in stages for t in (s.conv.weight, s.conv.bias)))
    parameters = [
        chains.Parameters(weight, bias, *((s.norm.weight, s.norm.bias) if s.norm else (None, None)))
        for s, weight, bias in zip(stages, cast[::2], cast[1::2], strict=True)
    ]
    if not all(is_eager(x, *p[:2]) and is_eager(x, *p[2:]) for p in parameters):
        return None
    blocks, forced = blocks_for(x, stages, parameters), backends.forced_backend()
    plans = [backends.choose_block_plan(block, forced) for block in blocks or ()]
    if not plans or None in plans:
        return None
    links = [
        chains.Link(plan, s.norm and _start(s.norm)) for plan, s in zip(plans, stages, strict=True) if plan
    ]
    return chains.run(x, links, parameters, stages[0].origin)


def _start(norm: Any) -> Norm:
    """Counts the batch, as the stock norm's `forward` does."""
    momentum = None
    if norm.training and norm.track_running_stats:
        momentum, count = norm.momentum, norm.num_batches_tracked
        if count is not None:
            count.add_(1)
            momentum = 1 / float(count) if momentum is None else momentum
    momentum = None if norm.running_mean is None else momentum
    return Norm(norm.eps, uses_batch(norm), momentum, norm.running_mean, norm.running_var)
