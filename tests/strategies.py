"""Random calls and layouts for the property tests of every back end."""

from dataclasses import replace

import torch
from hypothesis import assume
from hypothesis import strategies as st

from qkernels.products import QUATERNION_PRODUCTS

from .shapes import Case


@st.composite
def cases(draw, widest=21, sizes=(70, 21, 9)):
    """Any valid call, with up to `widest` quaternion channels and `sizes` pixels a side in 1D, 2D and 3D."""
    plain = draw(st.booleans())  # stride 1 and 3×3 or 5×5, which have code of their own
    dims = draw(st.integers(2, 3) if plain else st.integers(0, 3))

    ones = (1,) * dims

    def axes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * dims))

    groups = draw(st.sampled_from([1, 1, 1, 2, 5])) if dims else 1
    inputs, outputs = (4 * groups * draw(st.integers(1, max(1, widest // groups))) for _ in range(2))
    size, kernel, padding = axes(1, [0, *sizes][dims]), axes(1, 4), axes(0, 3)
    case = Case(
        "drawn", draw(st.integers(1, 4)), inputs, outputs, size, kernel, axes(1, 4), padding, axes(1, 3)
    )
    if plain:
        side, dilation = draw(st.sampled_from([3, 3, 5])), draw(st.sampled_from([ones, ones, case.dilation]))
        case = replace(case, kernel=(*kernel[:-2], side, side), stride=1, dilation=dilation)
    elif draw(st.booleans()):
        case = replace(case, stride=ones)
    case = replace(
        case,
        groups=groups,
        product=draw(st.sampled_from(QUATERNION_PRODUCTS)),
        transposed=dims > 0 and draw(st.booleans()),
        bias=draw(st.booleans()),
    )
    try:
        case.problem()
    except ValueError:  # the kernel is larger than the image
        assume(False)
    return case


def scrambled(tensor, rng):
    """The same values, with the axes in any order in memory and gaps between them."""
    if tensor is None:
        return None
    order = rng.sample(range(tensor.dim()), tensor.dim())
    steps = [rng.choice([1, 1, 1, 2, 3]) for _ in order]
    room = tensor.new_full(
        [tensor.shape[axis] * step for axis, step in zip(order, steps, strict=True)], torch.nan
    )
    view = room[tuple(slice(step - 1, None, step) for step in steps)].movedim(tuple(range(len(order))), order)
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)
