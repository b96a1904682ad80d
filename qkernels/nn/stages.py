"""Recognises, in a list of modules, the runs that a fused block can stand for."""

from collections import deque
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as every_module

from ..backends.blocks import POOL_WINDOWS
from ..chains import Operands, Origin, Step
from ..problem import Sizes
from .batchnorm import QBatchNorm1d, QBatchNorm2d, QBatchNorm3d
from .conv import QConv1d, QConv2d, QConv3d
from .weighted import WeightedLayer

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
    step: Step
    operands: Operands
    origin: Origin | None = None  # of the input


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
    stages = []
    while len(modules) > 0 and (stage := _take_stage(modules)) is not None:
        stages.append(stage)
    return stages


def _is_next(modules: deque[Any], *kinds: type) -> bool:
    while modules and type(modules[0]) is nn.Identity and is_unwatched(modules[0]):
        modules.popleft()
    return len(modules) > 0 and type(modules[0]) in kinds and is_unwatched(modules[0])


def _norm_operands(norm: Any) -> tuple[Any, ...]:
    tracking = (norm.num_batches_tracked, norm.momentum) if norm.training and norm.track_running_stats else ()
    return norm.weight, norm.bias, norm.running_mean, norm.running_var, *tracking


def _take_stage(modules: deque[Any]) -> Stage | None:
    if not _is_next(modules, *_CONVOLUTIONS) or modules[0].padding_mode != "zeros":
        return None
    before, conv = list(modules), modules.popleft()
    dims, slope, eps, from_batch, dropout, pool = _CONVOLUTIONS[type(conv)], 1.0, None, False, 0.0, None
    operands = Operands(conv.weight, conv.bias)
    if _is_next(modules, nn.ReLU):
        slope = 0.0
        modules.popleft()
    elif _is_next(modules, nn.LeakyReLU) and modules[0].negative_slope >= 0:
        slope = float(modules.popleft().negative_slope)
    if _is_next(modules, *_NORMS[dims]) and vars(modules[0]).get("mode", "component") == "component":
        norm = modules.popleft()
        operands = Operands(operands.weight, operands.bias, *_norm_operands(norm))
        eps, from_batch = norm.eps, norm.training or operands.running_mean is None
    if _is_next(modules, nn.Dropout) and 0 <= modules[0].p < 1:
        layer = modules.popleft()
        dropout = layer.p if layer.training else 0.0
    if _is_next(modules, _POOLS[dims]) and (pool := _pool_window(modules[0], dims)):
        modules.popleft()
    before_mean = len(modules) > 0 and _is_mean(modules[0], dims) and is_unwatched(modules[0])
    product = conv.product if isinstance(conv, WeightedLayer) else "real"
    options = (dims, product, conv.stride, conv.padding, conv.dilation, conv.groups, False, 0)
    step = Step(options, slope, eps, from_batch, dropout, pool, before_mean)
    return Stage(tuple(before[: len(before) - len(modules)]), step, operands)
