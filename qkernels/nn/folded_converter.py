"""Folds a `QConverter` into the separable convolution after it, so that its image is never computed.

Each projection and each part's convolution is linear, so their product is one real filter that reads the
volume directly, with an axis as its channels. The zero real part, and the image's gradient, cost nothing.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..arguments import Options, is_channels_last
from ..backends.base import Plan
from ..backends.blocks import Block
from ..chains import Origin
from ..dispatch import autocast_inputs, cached_plan, convolve, gradients, is_eager
from ..products import SEPARABLE
from .converter import QConverter
from .stages import Stage


class _Mix(NamedTuple):
    """A depthwise 1×1 layer whose weights are ones."""

    weight: Tensor
    bias: Tensor | None

    @property
    def options(self) -> Options:
        return Options(2, SEPARABLE.name, groups=len(self.weight) // 4)

    def __call__(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, tuple(self.options))


def _can_fold(converter: QConverter, stage: Stage, volumes: Tensor) -> bool:
    size, o, weight = converter.size, stage.options, stage.conv.weight
    fits = volumes.shape[1:] == (1, size, size, size) and weight.shape[1] == size
    alike = (
        converter.weight.dtype == weight.dtype and converter.weight.device == weight.device == volumes.device
    )
    castable = volumes.dtype == weight.dtype or torch.is_autocast_enabled(volumes.device.type)
    separable = (o.dims, o.product, o.groups) == (2, SEPARABLE.name, 1)
    return fits and alike and castable and separable and is_eager(weight, converter.weight, converter.bias)


def folded_filters(converter: QConverter, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each axis's filters, `(3, C, size, *kernel)`, and its bias's for an image of ones, `(3C, 1, *kernel)`.

    The padding stays zero, so near the border a projection's bias reaches fewer taps.
    """
    channels, kernel = weight.shape[0] // 4, weight.shape[2:]
    taps = weight[channels:].reshape(3, channels, converter.size, -1).transpose(1, 2).flatten(2)
    maps = torch.cat([converter.weight, converter.bias.unsqueeze(2)], 2)  # the bias as one more voxel
    both = (maps.mT @ taps).unflatten(2, (channels, *kernel)).transpose(1, 2)
    return both[:, :, :-1].contiguous(), both[:, :, -1].reshape(-1, 1, *kernel)


class _AlongAxes(torch.autograd.Function):
    """Convolves the cube along each axis, straight into the i, j and k parts of one image."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, cube: Tensor, filters: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(cube, filters)
        ctx.plan = plan
        batch, channels, *size = plan.problem.output_shape
        results = cube.new_empty(batch, 4 * channels, *size)
        real, *imaginary = results.chunk(4, 1)
        for axis, part in enumerate(imaginary):
            plan.forward_into(cube.movedim(axis + 1, 1), filters[axis], part)
        real.zero_()
        results[:, channels:].add_(offsets)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (cube, filters), needs = ctx.saved_tensors, (*ctx.needs_input_grad[1:3], False)
        found = [
            gradients(ctx.plan, False, cube.movedim(axis + 1, 1), filters[axis], part, needs)
            for axis, part in enumerate(grad.chunk(4, 1)[1:])
        ]
        return (
            None,
            sum(dx.movedim(1, axis + 1) for axis, (dx, _, _) in enumerate(found)) if needs[0] else None,
            torch.stack([dw for _, dw, _ in found]) if needs[1] else None,
            grad[:, grad.shape[1] // 4 :].sum(0, keepdim=True) if ctx.needs_input_grad[3] else None,
        )


def fold(converter: QConverter, stage: Stage, volumes: Tensor) -> tuple[Tensor, Stage] | None:
    """The real convolutions' results, and a stage that only mixes them. None if it cannot be fused."""
    if not _can_fold(converter, stage, volumes):
        return None
    weight, size = stage.conv.weight, converter.size
    real = tuple(stage.options._replace(product="real"))
    with torch.autocast(volumes.device.type, enabled=False):
        filters, of_biases = folded_filters(converter, weight)
        offsets = convolve(weight.new_ones(1, 1, size, size), of_biases, None, real)
    cube, filters, offsets = autocast_inputs(volumes.squeeze(1).contiguous(), filters, offsets)
    plan = cached_plan(cube, filters[0], None, real)
    assert plan is not None
    bare = Block(plan.problem, 1.0, 0.0, (1, 1), False, False)
    if backends.choose_block_plan(bare, backends.forced_backend()) is None:
        return None
    origin = Origin(partial(_AlongAxes.apply, plan), (cube, filters, offsets))
    results = origin.function(*origin.tensors)
    mix = _Mix(results.new_ones(len(weight), 1, 1, 1), stage.conv.bias)
    modules, last = (mix, *stage.modules[1:]), is_channels_last(weight)
    return results, stage._replace(
        modules=modules, conv=mix, options=mix.options, channels_last=last, origin=origin
    )
