"""Checks a call's arguments and turns them into a `Problem`."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from .problem import Problem, Sizes
from .products import PRODUCTS, QUATERNION_PRODUCTS, REAL

Ints = int | Sequence[int]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Options(NamedTuple):
    """A call's arguments other than its tensors, as the user gave them."""

    dims: int
    product: str
    stride: Ints = 1
    padding: Ints | str = 0
    dilation: Ints = 1
    groups: int = 1
    transposed: bool = False
    output_padding: Ints = 0


class Window(NamedTuple):
    """How a kernel moves, with one value per axis."""

    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    output_padding: Sizes


def check_product(product: str, real: bool = False) -> None:
    """The functions also take "real", the stock convolution. The layers hold quaternions, and do not."""
    if product not in QUATERNION_PRODUCTS and not (real and product == REAL.name):
        raise ValueError(f"product={product!r} is unknown: use {' or '.join(map(repr, QUATERNION_PRODUCTS))}")


def _check_groups(groups: int) -> None:
    if not isinstance(groups, Integral | torch.SymInt) or groups < 1:
        raise ValueError(f"groups={groups!r} must be a positive integer")


def check_channels(name: str, channels: int, groups: int = 1, parts: int = 4) -> None:
    """Channel counts are real channels, so each group needs four equal parts."""
    _check_groups(groups)
    step = parts * groups
    if isinstance(channels, float) or channels < step or channels % step:
        below = max(int(channels), 0) // step * step
        nearest = f"{below} or {below + step}" if below else f"{step}"
        rule = "4 (the r, i, j and k parts)" if groups == 1 else f"{step} (4 parts × groups={groups})"
        rule = rule if parts == 4 else f"groups={groups}"
        raise ValueError(f"{name}={channels} must be a positive integer multiple of {rule}: use {nearest}")


def per_axis(name: str, value: Ints, dims: int, least: int) -> Sizes:
    values = tuple(value) if isinstance(value, Iterable) else (value,)
    if len(values) == 1:
        values *= dims
    if len(values) != dims or not all(hasattr(v, "__index__") and v >= least for v in values):
        raise ValueError(f"{name}={value!r} must be one integer or {dims} of them, each at least {least}")
    return tuple(operator.index(v) for v in values)


def check_window(options: Options) -> Window:
    dims, padding = options.dims, options.padding
    stride, dilation = (
        per_axis("stride", options.stride, dims, 1),
        per_axis("dilation", options.dilation, dims, 1),
    )
    extra = per_axis("output_padding", options.output_padding, dims, 0)
    if any(e >= step and e >= gap for e, step, gap in zip(extra, stride, dilation, strict=True)):
        raise ValueError(f"output_padding={extra} must be less than stride={stride} or dilation={dilation}")
    if not isinstance(padding, str):
        return Window(stride, per_axis("padding", padding, dims, 0), dilation, extra)
    if options.transposed:
        raise ValueError(f"padding={padding!r} has no transposed form: give the padding as numbers")
    if padding not in ("same", "valid"):
        raise ValueError(f"padding={padding!r} is unknown: use 'same', 'valid' or numbers")
    if padding == "same" and any(step != 1 for step in stride):
        raise ValueError(f"padding='same' needs stride 1, not {stride}: give the padding as numbers")
    return Window(stride, padding, dilation, extra)


def normalised(options: Options) -> Options:
    """The same options, checked, with tuples for sequences."""
    check_product(options.product, real=True)
    _check_groups(options.groups)
    return options._replace(**check_window(options)._asdict())


def wrong_axes(input: Tensor, dims: int) -> ValueError:
    rule = f"a {dims}D layer takes {dims + 2} axes (batch, channels, *size), or {dims + 1} without the batch"
    if not dims:
        rule = "a linear layer takes (*, in_features)"
    return ValueError(f"input has shape {tuple(input.shape)}, but {rule}")


def check_matching(input: Tensor, **others: Tensor | None) -> None:
    if input.dtype not in _DTYPES:
        raise TypeError(f"input is {input.dtype}, but must be real floating point: convert it with .float()")
    for name, other in others.items():
        if other is not None and (other.dtype != input.dtype or other.device != input.device):
            raise TypeError(
                f"input is {input.dtype} on {input.device} and {name} is {other.dtype} on {other.device}, "
                "but they must match: move one with .to()"
            )


def _check_tensors(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> int:
    """Returns the output's channel count."""
    dims, groups, parts = options.dims, options.groups, PRODUCTS[options.product].parts
    if weight.dim() != dims + 2 or 0 in weight.shape[1:]:
        first, second = ("in", "out") if options.transposed else ("out", "in")
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must be "
            f"({first}_channels, {second}_channels / ({parts} × groups)) and {dims} kernel axes, none empty"
        )
    if input.dim() != dims + 2:
        raise wrong_axes(input, dims)
    check_channels("weight.shape[0]", weight.shape[0], groups, parts)
    inputs, outputs = parts * groups * weight.shape[1], weight.shape[0]
    if options.transposed:
        inputs, outputs = outputs, inputs
    if input.shape[1] != inputs:
        check_channels("the input's channels", input.shape[1], groups, parts)
        hint = ": the weight's second axis counts quaternions (real channels / 4)" if parts == 4 else ""
        raise ValueError(
            f"input has {input.shape[1]} channels, but a weight of shape {tuple(weight.shape)} with "
            f"groups={groups} takes {inputs}{hint}"
        )
    if bias is not None and tuple(bias.shape) != (outputs,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but needs one value per output: ({outputs},)")
    check_matching(input, weight=weight, bias=bias)
    return outputs


def is_channels_last(tensor: Tensor) -> bool:
    """Whether a 2D or 3D operand keeps its channels innermost, also after slicing."""
    if tensor.dim() < 4 or tensor.shape[1] == 1 or tensor.is_contiguous():
        return False
    axes = zip(tensor.shape[2:], tensor.stride()[2:], strict=True)
    return all(0 < tensor.stride(1) < step for size, step in axes if size > 1)


def spans_of(kernel: Sizes, dilation: Sizes) -> Sizes:
    """The pixels that a dilated kernel reaches across."""
    return tuple(gap * (taps - 1) + 1 for gap, taps in zip(dilation, kernel, strict=True))


def margins_of(padding: Sizes | str, kernel: Sizes, dilation: Sizes) -> list[tuple[int, int]]:
    """The padding before and after each axis. "same" puts an odd pixel at the far end."""
    if padding == "same":
        return [((span - 1) // 2, span // 2) for span in spans_of(kernel, dilation)]
    return [(0, 0)] * len(kernel) if isinstance(padding, str) else [(pad, pad) for pad in padding]


def output_size_of(size: Sizes, kernel: Sizes, window: Window, transposed: bool) -> Sizes:
    pads = [before + after for before, after in margins_of(window.padding, kernel, window.dilation)]
    axes = zip(
        size, pads, spans_of(kernel, window.dilation), window.stride, window.output_padding, strict=True
    )
    if transposed:
        return tuple((n - 1) * step - pad + span + extra for n, pad, span, step, extra in axes)
    return tuple((n + pad - span) // step + 1 for n, pad, span, step, _ in axes)


def describe(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Problem:
    """The problem behind a batched call, or an error that says what is wrong with the call."""
    check_product(options.product, real=True)
    channels = _check_tensors(input, weight, bias, options)
    size, kernel = tuple(input.shape[2:]), tuple(weight.shape[2:])
    if any(n == 0 for n in size):
        raise ValueError(f"input has shape {tuple(input.shape)}, but only its batch axis may be empty")
    stride, _, dilation, _ = window = check_window(options)
    padding = tuple(before for before, _ in margins_of(window.padding, kernel, dilation))
    result = output_size_of(size, kernel, window, options.transposed)
    if any(n < 1 for n in result):
        raise ValueError(
            f"an input of size {size} with padding={padding} and a kernel that spans "
            f"{spans_of(kernel, dilation)} leaves no output: use a larger input, or change the padding or "
            "the kernel"
        )

    product, shapes = PRODUCTS[options.product], (tuple(input.shape), (input.shape[0], channels, *result))
    if options.transposed:
        product, shapes = product.adjoint, (shapes[1], shapes[0])
    last = is_channels_last(input) or is_channels_last(weight)
    return Problem(
        product, *shapes, kernel, stride, padding, dilation, options.groups, last, input.dtype, input.device
    )
