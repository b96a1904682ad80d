"""Quaternion convolutions and linear maps as functions, with the signatures of `torch.nn.functional`.

A quaternion tensor is a real one whose channels are four blocks, `[r | i | j | k]`.
"""

from collections.abc import Callable

from torch import Tensor, fx

from .arguments import Ints
from .dispatch import convolve

fx.wrap("convolve")  # symbolic tracing keeps the call as one node


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    return function


def _convolution(dims: int) -> Callable[..., Tensor]:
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
        """A quaternion convolution.

        Args:
            input: `(N, in_channels, *size)` or `(in_channels, *size)`.
            weight: `(out_channels, in_channels / (4 * groups), *kernel)`: the r, i, j and k filters
                stacked on the first axis.
            bias: `(out_channels,)`, added after the mix.
            groups: divides each part's channels.
            product: "separable" or "hamilton".

        >>> qconv2d(torch.randn(2, 8, 5, 5), torch.randn(12, 2, 3, 3), padding="same").shape
        torch.Size([2, 12, 5, 5])
        """
        return convolve(input, weight, bias, (dims, product, stride, padding, dilation, groups, False, 0))

    return _named(qconv, f"qconv{dims}d")


def _transposed(dims: int) -> Callable[..., Tensor]:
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
        """The same product over transposed real convolutions.

        `weight` is `(in_channels, out_channels / (4 * groups), *kernel)`, its parts stacked on axis 0.
        """
        return convolve(
            input, weight, bias, (dims, product, stride, padding, dilation, groups, True, output_padding)
        )

    return _named(qconv_transpose, f"qconv_transpose{dims}d")


qconv1d, qconv2d, qconv3d = _convolution(1), _convolution(2), _convolution(3)
qconv_transpose1d, qconv_transpose2d, qconv_transpose3d = _transposed(1), _transposed(2), _transposed(3)


def qlinear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, product: str = "separable"
) -> Tensor:
    """A quaternion linear map of `(*, in_features)`, with `weight` of `(out_features, in_features / 4)`."""
    return convolve(input, weight, bias, (0, product, 1, 0, 1, 1, False, 0))
