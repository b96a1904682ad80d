"""Recognises, in a list of modules, the runs that a fused block can stand for."""

from collections import deque
from math import gcd
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as every_module

from ..arguments import Options
from ..backends.blocks import POOL_WINDOWS
from ..chains import Origin
from ..problem import Sizes
from .batchnorm import QBatchNorm1d, QBatchNorm2d, QBatchNorm3d
from .conv import QConv1d, QConv2d, QConv3d

# Exact types, by spatial axes: a subclass may compute something else.
_CONVOLUTIONS = {QConv1d: 1, QConv2d: 2, QConv3d: 3, nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3}
_NORMS = {
    1: (QBatchNorm1d, nn.BatchNorm1d),
    2: (QBatchNorm2d, nn.BatchNorm2d),
    3: (QBatchNorm3d, nn.BatchNorm3d),
}
_POOLS = {1: nn.AvgPool1d, 2: nn.AvgPool2d, 3: nn.AvgPool3d}
_GLOBAL_POOLS = {1: nn.AdaptiveAvgPool1d, 2: nn.AdaptiveAvgPool2d, 3: nn.AdaptiveAvgPool3d}


class Stage(NamedTuple):
    """Convolution, activation, norm, dropout and pooling. All but the first may be missing."""

    modules: tuple[Any, ...]  # the same, one call after another
    conv: Any  # has `weight` and `bias`
    options: Options
    slope: float = 1.0
    norm: Any = None
    dropout: float = 0.0
    pool: Sizes | None = None
    before_mean: bool = False  # a global average comes next, so any pooling that leaves nothing out is free
    channels_last: bool = False  # although neither the input nor the weight is
    origin: Origin | None = None  # of the input

    def window(self, size: Sizes) -> Sizes:
        if self.pool is None and self.before_mean:
            return tuple(gcd(n, POOL_WINDOWS[-1]) for n in size)
        return self.pool or (1,) * len(size)


def is_unwatched(module: nn.Module) -> bool:
    """Whether skipping the module's call skips nothing else."""
    hooked = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    return not (hooked or "forward" in module.__dict__ or every_module._has_any_global_hook())


def _each_axis(value: Any, dims: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,) * dims


def _pool_window(pool: Any, dims: int) -> Sizes | None:
    window = _each_axis(pool.kernel_size, dims)
    tiles = window == _each_axis(pool.stride, dims) and not any(_each_axis(pool.padding, dims))
    plain = not pool.ceil_mode and getattr(pool, "divisor_override", None) is None
    return window if tiles and plain and len(window) == dims and set(window) <= set(POOL_WINDOWS) else None


def _is_mean(module: Any, dims: int) -> bool:
    if type(module) is _GLOBAL_POOLS[dims]:
        return set(_each_axis(module.output_size, dims)) == {1}
    return vars(type(module)).get("is_global_average", False)


def take_stages(modules: deque[Any]) -> list[Stage]:
    """Removes from the front as many stages as there are, each as long as it can be."""
    return list(iter(lambda: _take_stage(modules), None))


def _take_stage(modules: deque[Any]) -> Stage | None:
    def is_next(*kinds: type) -> bool:
        while modules and type(modules[0]) is nn.Identity and is_unwatched(modules[0]):
            modules.popleft()
        return bool(modules) and type(modules[0]) in kinds and is_unwatched(modules[0])

    if not is_next(*_CONVOLUTIONS) or modules[0].padding_mode != "zeros":
        return None
    before, conv = list(modules), modules.popleft()
    dims, slope, norm, dropout, pool = _CONVOLUTIONS[type(conv)], 1.0, None, 0.0, None
    product = getattr(conv, "product", "real")
    if is_next(nn.ReLU, nn.LeakyReLU) and getattr(modules[0], "negative_slope", 0) >= 0:
        slope = float(getattr(modules.popleft(), "negative_slope", 0))
    if is_next(*_NORMS[dims]) and getattr(modules[0], "mode", "component") == "component":
        norm = modules.popleft()
    if is_next(nn.Dropout) and 0 <= modules[0].p < 1:
        layer = modules.popleft()
        dropout = layer.p * layer.training
    if is_next(_POOLS[dims]) and (pool := _pool_window(modules[0], dims)):
        modules.popleft()
    before_mean = bool(modules) and _is_mean(modules[0], dims) and is_unwatched(modules[0])
    options = Options(dims, product, conv.stride, conv.padding, conv.dilation, conv.groups)
    return Stage(
        tuple(before[: len(before) - len(modules)]), conv, options, slope, norm, dropout, pool, before_mean
    )
