"""States each pass of a problem as the one kind of convolution that the kernels know."""

from typing import NamedTuple

from ...problem import Problem, Sizes
from ...products import Matrix, transpose


class Convolution(NamedTuple):
    """The fields of its namesake in csrc/problem.h. Axes are always batch, depth, height and width."""

    source_mix: Matrix
    weight_mix: Matrix
    result_mix: Matrix
    groups: int
    sources: int
    results: int
    depthwise: bool
    source_size: Sizes
    result_size: Sizes
    kernel: Sizes
    down: Sizes
    up: Sizes
    shift: Sizes
    step: Sizes


def axes(spatial: Sizes, batch: int = 1, missing: int = 1) -> Sizes:
    return (batch, *[missing] * (3 - len(spatial)), *spatial)


def skips(p: Problem) -> Sizes:
    """The stride on each spatial axis where a kernel of one tap just samples the input, and 1 elsewhere.

    The source's strides take it, so the pixels in between are never copied.
    """
    windows = zip(p.stride, p.kernel, p.padding, strict=True)
    return tuple(stride if (taps, pad) == (1, 0) else 1 for stride, taps, pad in windows)


def lower(p: Problem, adjoint: bool) -> Convolution:
    """The input's gradient, or else the forward convolution, which also describes the weight's gradient."""
    product, sign = (p.product.adjoint, -1) if adjoint else (p.product, 1)
    skipped = axes(() if adjoint else skips(p))
    # A linear layer's rows are one row of pixels.
    input_size, output_size = (
        axes(s[2:], s[0]) if p.kernel else axes(s[:1]) for s in (p.input_shape, p.output_shape)
    )
    input_size = tuple(-(-size // skip) for size, skip in zip(input_size, skipped, strict=True))
    stride = tuple(step // skip for step, skip in zip(axes(p.stride), skipped, strict=True))

    sources, results = (p.group_inputs, p.group_outputs)[::sign]
    source_size, result_size = (input_size, output_size)[::sign]
    down, up = (stride, axes(()))[::sign]
    depthwise = p.groups > 1 and sources == results == 1
    return Convolution(
        product.input_mix,
        product.weight_mix,
        transpose(product.output_mix),
        groups=1 if depthwise else p.groups,
        sources=sources,
        results=p.groups if depthwise else results,
        depthwise=depthwise,
        source_size=source_size,
        result_size=result_size,
        kernel=axes(p.kernel),
        down=down,
        up=up,
        shift=tuple(-sign * pad for pad in axes(p.padding, 0, 0)),
        step=tuple(sign * gap for gap in axes(p.dilation)),
    )
