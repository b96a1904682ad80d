"""Folds a `QConverter` into the separable convolution after it, so that its image is never computed.

Each projection and each part's convolution is linear, so their product is one real filter that reads the
volume directly, with an axis as its channels. The zero real part, and the image's gradient, cost nothing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import backends
from ..arguments import Options, is_channels_last
from ..backends.base import Plan
from ..backends.blocks import Block
from ..chains import Operands, Origin, Step
from ..dispatch import autocast_inputs, backward_plan, cached_plan, convolve, is_eager
from ..products import SEPARABLE
from .converter import QConverter
from .stages import Stage


def _can_fold(converter: QConverter, stage: Stage, volumes: Tensor) -> bool:
    size, o, weight = converter.size, Options(*stage.step.options), stage.operands.weight
    fits = volumes.shape[1:] == (1, size, size, size) and weight.shape[1] == size
    alike = (
        converter.weight.dtype == weight.dtype and converter.weight.device == weight.device == volumes.device
    )
    castable = volumes.dtype == weight.dtype or torch.is_autocast_enabled(volumes.device.type)
    separable = (o.dims, o.product, o.groups) == (2, SEPARABLE.name, 1)
    plain = is_dynamo_compiling() or is_eager(volumes, weight, converter.weight, converter.bias)
    return fits and alike and castable and separable and plain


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
        plan = backward_plan(ctx.plan, grad)
        found: list[Any] = [
            plan.backward(cube.movedim(axis + 1, 1), filters[axis], part, needs)
            for axis, part in enumerate(grad.chunk(4, 1)[1:])
        ]
        return (
            None,
            sum(dx.movedim(1, axis + 1) for axis, (dx, _, _) in enumerate(found)) if needs[0] else None,
            torch.stack([dw for _, dw, _ in found]) if needs[1] else None,
            grad[:, grad.shape[1] // 4 :].sum(0, keepdim=True) if ctx.needs_input_grad[3] else None,
        )


def _along_axes(
    cube: Tensor, filters: Tensor, offsets: Tensor, options: tuple[Any, ...]
) -> tuple[Tensor, Origin | None] | None:
    """None if the back end would not fuse the mix that follows."""
    if is_dynamo_compiling():
        parts = [
            convolve(cube.movedim(axis + 1, 1), filters[axis], None, options) + offset
            for axis, offset in enumerate(offsets.chunk(3, 1))
        ]
        return torch.cat([torch.zeros_like(parts[0]), *parts], 1), None
    plan = cached_plan(cube, filters[0], None, options)
    assert plan is not None
    bare = Block(plan.problem, 1.0, 0.0, (1, 1), False, False)
    if backends.choose_block_plan(bare, backends.forced_backend()) is None:
        return None
    origin = Origin(partial(_AlongAxes.apply, plan), (cube, filters, offsets))
    return origin.function(*origin.tensors), origin


def fold(converter: QConverter, stage: Stage, volumes: Tensor) -> tuple[Tensor, Stage] | None:
    """The real convolutions' results, and a stage that only mixes them. None if it cannot be fused."""
    if not _can_fold(converter, stage, volumes):
        return None
    (weight, bias), size = stage.operands[:2], converter.size
    real = (2, "real", *stage.step.options[2:])
    with torch.autocast(volumes.device.type, enabled=False):
        filters, of_biases = folded_filters(converter, weight)
        offsets = convolve(weight.new_ones(1, 1, size, size), of_biases, None, real)
    cube, filters, offsets = autocast_inputs(volumes.squeeze(1).contiguous(), filters, offsets)
    found = _along_axes(cube, filters, offsets, real)
    if found is None:
        return None
    results, origin = found
    # The mix is a depthwise 1×1 layer whose weights are ones.
    ones, options = (
        results.new_ones(len(weight), 1, 1, 1),
        (2, SEPARABLE.name, 1, 0, 1, len(weight) // 4, False, 0),
    )
    mix = partial(convolve, weight=ones, bias=bias, options=options)
    step = Step(options, *stage.step[1:-1], channels_last=is_channels_last(weight))
    return results, Stage((mix, *stage.modules[1:]), step, Operands(ones, bias, *stage.operands[2:]), origin)
