"""The operators in plain PyTorch. Every kernel is checked against these."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .arguments import Ints, check_product

RealOperator = Callable[[Tensor, Tensor], Tensor]


def _separable(conv: RealOperator, x: Sequence[Tensor], w: Sequence[Tensor]) -> list[Tensor]:
    """Eq. 1 of Delchevalerie, Frénay and Mayer (ESANN 2024)."""
    r, i, j, k = (conv(part, filters) for part, filters in zip(x, w, strict=True))
    return [
        r + i + j + k,
        -r + i + j - k,
        -r - i + j + k,
        -r + i - j + k,
    ]


def _hamilton(conv: RealOperator, x: Sequence[Tensor], w: Sequence[Tensor]) -> list[Tensor]:
    """weight ⊗ input."""
    (xr, xi, xj, xk), (wr, wi, wj, wk) = x, w
    return [
        conv(xr, wr) - conv(xi, wi) - conv(xj, wj) - conv(xk, wk),
        conv(xi, wr) + conv(xr, wi) + conv(xk, wj) - conv(xj, wk),
        conv(xj, wr) - conv(xk, wi) + conv(xr, wj) + conv(xi, wk),
        conv(xk, wr) + conv(xj, wi) - conv(xi, wj) + conv(xr, wk),
    ]


_PRODUCTS = {"separable": _separable, "hamilton": _hamilton}


def quaternion_layer(
    conv: RealOperator, input: Tensor, weight: Tensor, bias: Tensor | None, product: str
) -> Tensor:
    check_product(product, real=True)
    dims = weight.dim() - 2
    channels = -1 - dims
    if product == "real":
        output = conv(input, weight)
    else:
        output = torch.cat(_PRODUCTS[product](conv, input.chunk(4, channels), weight.chunk(4)), channels)
    return output if bias is None else output + bias.to(output.dtype).reshape(-1, *[1] * dims)


def _convolution(real: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def qconv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        product: str = "separable",
    ) -> Tensor:
        """The quaternion convolution, with the arguments of its namesake in `qkernels.functional`."""
        conv = partial(real, stride=stride, padding=padding, dilation=dilation, groups=groups)
        return quaternion_layer(conv, input, weight, bias, product)

    return qconv


def _transposed(real: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def qconv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        product: str = "separable",
    ) -> Tensor:
        """The same product over transposed real convolutions."""

        def conv(x: Tensor, w: Tensor) -> Tensor:
            return real(x, w, None, stride, padding, output_padding, groups, dilation)

        return quaternion_layer(conv, input, weight, bias, product)

    return qconv_transpose


qconv1d = _convolution(F.conv1d)
qconv2d = _convolution(F.conv2d)
qconv3d = _convolution(F.conv3d)
qconv_transpose1d = _transposed(F.conv_transpose1d)
qconv_transpose2d = _transposed(F.conv_transpose2d)
qconv_transpose3d = _transposed(F.conv_transpose3d)


def qlinear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, product: str = "separable"
) -> Tensor:
    """The same product over real linear maps of the last axis."""
    return quaternion_layer(F.linear, input, weight, bias, product)
