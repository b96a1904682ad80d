"""A `Sequential` that runs its convolutions together with the pointwise layers after them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import backends, chains
from ..dispatch import is_eager
from .conv import QConv1d, QConv2d, QConv3d
from .converter import QConverter
from .folded_converter import fold
from .stages import Stage, is_unwatched, take_stages

_FEWEST_VALUES = 1 << 17  # on a CPU; smaller images stay in the cache, and repay none of the bookkeeping
_STOCK = {nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d}


class FusedBlock(nn.Sequential):
    """`nn.Sequential`, with the same state dict and results, and fewer passes over memory.

    It fuses each run of these, where any but the first may be missing:

    1. `QConv1d/2d/3d` or `nn.Conv1d/2d/3d`, padded with zeros;
    2. `nn.ReLU` or `nn.LeakyReLU`;
    3. `QBatchNorm1d/2d/3d` in its default mode, or `nn.BatchNorm1d/2d/3d`;
    4. `nn.Dropout`, which draws other masks than the stock layer does from the same seed;
    5. `nn.AvgPool1d/2d/3d` of 2 or 4, or an adaptive average to one pixel.

    Consecutive runs, also in nested blocks, store only their activations. Any other module, and any with a
    hook, runs as usual. Under `torch.compile` they stay fused, unless the image's size is symbolic.

    >>> from qkernels import QBatchNorm2d, QConv2d
    >>> block = FusedBlock(QConv2d(8, 16, 3, padding=1), nn.ReLU(), QBatchNorm2d(16), nn.AvgPool2d(2))
    >>> block(torch.randn(2, 8, 6, 6)).shape
    torch.Size([2, 16, 3, 3])
    """

    def forward(self, input: Any) -> Any:
        return run_fused(self, input)


def run_fused(modules: Iterable[nn.Module], x: Any) -> Any:
    """Applies the modules in turn."""
    if not (is_dynamo_compiling() or is_eager(x)):
        return _run_separately(modules, x)
    waiting: deque[Any] = deque(_flattened(modules))
    widest = None if is_dynamo_compiling() or backends.forced_backend() else _widest(waiting)
    while waiting:
        if widest and _is_small(x, widest):
            x = waiting.popleft()(x)
            continue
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
    dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    return dense and (x.is_cpu or x.is_cuda) and x.dim() > 2 and x.numel() > 0


def _widest(modules: Iterable[nn.Module]) -> int | None:
    """The most output channels, or None with a stock layer that needs fusing at any size.

    Only then does a stock convolution reach our kernels, or a stock norm avoid the fault in `layouts`.
    """
    widest = 1
    for module in modules:
        if type(module) in _STOCK:
            return None
        if isinstance(module, (QConv1d, QConv2d, QConv3d)):
            widest = max(widest, module.out_channels)
    return widest


def _is_small(x: Any, channels: int) -> bool:
    """Whether `x` would be too small to fuse even with that many channels."""
    if type(x) is not Tensor or not x.is_cpu or x.is_nested or x.dim() < 2:
        return False
    own = x.shape[1]
    return x.numel() * max(channels, own) < _FEWEST_VALUES * own


def _frozen(stages: list[Stage]) -> int:
    """The number of stages before the first that is trained, or 0 if none is."""
    for n, stage in enumerate(stages):
        if any([t is not None and t.requires_grad for t in stage.operands[:4]]):
            return n
    return 0


def _run_stages(x: Any, stages: list[Stage]) -> Any:
    """What cannot be fused runs as separate modules, which also say what is wrong with a bad call."""
    if _is_fusable(x):
        # Frozen stages at the start are a chain of their own, which stores nothing.
        if torch.is_grad_enabled() and not x.requires_grad and (frozen := _frozen(stages)):
            return _run_stages(_run_stages(x, stages[:frozen]), stages[frozen:])
        y = chains.run(x, [s.step for s in stages], [s.operands for s in stages], stages[0].origin)
        if y is not None:
            return y
    if len(stages) == 1:
        return _run_separately(stages[0].modules, x)
    for stage in stages:
        x = _run_stages(x, [stage])
    return x
