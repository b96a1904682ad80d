"""Quaternion convolution layers, plain and transposed."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.types import Device

from ..arguments import (
    Ints,
    Options,
    check_channels,
    check_window,
    is_channels_last,
    margins_of,
    output_size_of,
    per_axis,
)
from ..dispatch import convolve
from .weighted import WeightedLayer

fx.wrap("convolve")  # symbolic tracing keeps the call as one node

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


@fx.wrap
def _padded(input: Tensor, margins: list[int], mode: str) -> Tensor:
    """`F.pad`, which keeps channels-last only in some modes and on some devices."""
    output = F.pad(input, margins, mode)
    if input.dim() == len(margins) // 2 + 2 and is_channels_last(input):
        return output.movedim(1, -1).contiguous().movedim(-1, 1)
    return output


class _QConvBase(WeightedLayer):
    dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        options: Options,
        bias: bool,
        padding_mode: str,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        groups, modes = options.groups, _PADDING_MODES[:1] if options.transposed else _PADDING_MODES
        check_channels("in_channels", in_channels, groups)
        check_channels("out_channels", out_channels, groups)
        if padding_mode not in modes:
            raise ValueError(
                f"padding_mode={padding_mode!r} is unknown to {type(self).__name__}: "
                f"use {' or '.join(map(repr, modes))}"
            )
        kernel = per_axis("kernel_size", kernel_size, self.dims, 1)
        window = check_window(options)
        first, second = (in_channels, out_channels) if options.transposed else (out_channels, in_channels)
        shape = (first, second // (4 * groups), *kernel)
        super().__init__(shape, out_channels, bias, options.product, device, dtype)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel
        self.stride, self.padding, self.dilation, self.output_padding = window
        self.groups, self.transposed, self.padding_mode = groups, options.transposed, padding_mode

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self.dims, (1,) * self.dims
        usual = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        words = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        for name, default in {"stride": None, **usual, "padding_mode": "zeros", "product": None}.items():
            if getattr(self, name) != default:
                words.append(f"{name}={getattr(self, name)!r}")
        return ", ".join(words) + ", bias=False" * (self.bias is None)


class _QConv(_QConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        product: str = "separable",
    ) -> None:
        options = Options(self.dims, product, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, kernel_size, options, bias, padding_mode, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            if not isinstance(padding, str | tuple):
                padding = per_axis("padding", padding, self.dims, 0)
            margins = margins_of(padding, self.kernel_size, self.dilation)
            input, padding = _padded(input, [n for ends in margins[::-1] for n in ends], self.padding_mode), 0
        options = (self.dims, self.product, self.stride, padding, self.dilation, self.groups, False, 0)
        return convolve(input, self.weight, self.bias, options)


class _QConvTranspose(_QConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        product: str = "separable",
    ) -> None:
        options = Options(self.dims, product, stride, padding, dilation, groups, True, output_padding)
        super().__init__(in_channels, out_channels, kernel_size, options, bias, padding_mode, device, dtype)

    def _output_padding(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        if len(output_size) not in (self.dims, input.dim()):
            raise ValueError(
                f"output_size={tuple(output_size)} must have {self.dims} values, or {input.dim()} as the "
                "input's shape has"
            )
        wanted = tuple(output_size[-self.dims :])
        window = check_window(Options(self.dims, self.product, self.stride, self.padding, self.dilation))
        least = output_size_of(input.shape[-self.dims :], self.kernel_size, window, transposed=True)
        most = tuple(n + step - 1 for n, step in zip(least, window.stride, strict=True))
        if not all(low <= n <= high for low, n, high in zip(least, wanted, most, strict=True)):
            raise ValueError(
                f"output_size={wanted} is out of reach from an input of shape {tuple(input.shape)}: "
                f"ask for {least} to {most}, or change the padding"
            )
        return tuple(n - low for n, low in zip(wanted, least, strict=True))

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` chooses among the sizes that a stride allows, in place of `output_padding`."""
        extra = self.output_padding if output_size is None else self._output_padding(input, output_size)
        options = (
            self.dims,
            self.product,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            True,
            extra,
        )
        return convolve(input, self.weight, self.bias, options)


class QConv1d(_QConv):
    """`QConv2d` for signals, `(N, in_channels, L)`."""

    dims = 1


class QConv2d(_QConv):
    """`nn.Conv2d` for channels in four blocks, `[r | i | j | k]`, with a quarter of its weights.

    Channels are counted as real channels, and must be multiples of `4 * groups`. `product` is "separable"
    (four real convolutions and a fixed mix) or "hamilton" (`weight ⊗ input`).

    Shapes:
        input: `(N, in_channels, H, W)` or `(in_channels, H, W)`.
        weight: `(out_channels, in_channels / (4 * groups), *kernel_size)`, its parts stacked on axis 0.
        bias: `(out_channels,)`.

    >>> QConv2d(64, 128, 3, padding=1)(torch.randn(2, 64, 9, 9)).shape
    torch.Size([2, 128, 9, 9])
    """

    dims = 2


class QConv3d(_QConv):
    """`QConv2d` for volumes, `(N, in_channels, D, H, W)`."""

    dims = 3


class QConvTranspose1d(_QConvTranspose):
    """`QConvTranspose2d` for signals, `(N, in_channels, L)`."""

    dims = 1


class QConvTranspose2d(_QConvTranspose):
    """`nn.ConvTranspose2d` for quaternions: the product of `QConv2d`, over transposed real convolutions.

    `weight` is `(in_channels, out_channels / (4 * groups), *kernel_size)`, its parts stacked on axis 0.

    >>> QConvTranspose2d(16, 8, 3, stride=2)(torch.randn(2, 16, 5, 5), output_size=(12, 11)).shape
    torch.Size([2, 8, 12, 11])
    """

    dims = 2


class QConvTranspose3d(_QConvTranspose):
    """`QConvTranspose2d` for volumes, `(N, in_channels, D, H, W)`."""

    dims = 3
