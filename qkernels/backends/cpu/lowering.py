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
    source_size: Sizes
    result_size: Sizes
    kernel: Sizes
    down: Sizes
    up: Sizes
    shift: Sizes
    step: Sizes


def lower(p: Problem, adjoint: bool) -> Convolution:
    """The forward convolution, which also describes the weight's gradient, or the input's gradient."""

    def axes(spatial: Sizes, first: int = 1, missing: int = 1) -> Sizes:
        return (first, *[missing] * (3 - len(spatial)), *spatial)

    product, sign = (p.product.adjoint, -1) if adjoint else (p.product, 1)
    input_size, output_size = (axes(shape[2:], shape[0]) for shape in (p.input_shape, p.output_shape))
    return Convolution(
        product.input_mix,
        product.weight_mix,
        transpose(product.output_mix),
        p.groups,
        *(p.group_inputs, p.group_outputs)[::sign],
        *(input_size, output_size)[::sign],
        axes(p.kernel),
        *(axes(p.stride), axes(()))[::sign],
        tuple(-sign * pad for pad in axes(p.padding, 0, 0)),
        tuple(sign * gap for gap in axes(p.dilation)),
    )  # type: ignore[call-arg]
