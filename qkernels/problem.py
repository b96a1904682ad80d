"""One convolution, fully described: what a back end plans for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .products import Product

Sizes = tuple[int, ...]


def dense_strides(shape: Sequence[int], channels_last: bool) -> Sizes:
    """The strides of a fresh `(N, C, *spatial)` tensor."""
    axes = list(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for axis in reversed([0, *axes[2:], 1] if channels_last else axes):
        strides[axis] = step
        step = step * torch.sym_max(shape[axis], 1)  # type: ignore[assignment]
    return tuple(strides)


@dataclass(frozen=True)
class Problem:
    """A convolution from `input_shape` to `output_shape` over 0 (linear) to 3 spatial axes.

    A transposed layer is the input gradient of a problem with the adjoint product.
    """

    product: Product
    input_shape: Sizes  # (N, real channels, *spatial)
    output_shape: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes  # zeros before each axis; those after it follow from the output's size
    dilation: Sizes
    groups: int
    channels_last: bool  # the layout of results; operands may have any strides
    dtype: torch.dtype
    device: torch.device

    @property
    def group_inputs(self) -> int:
        """Input channels of one part of one group."""
        return self.input_shape[1] // (self.product.parts * self.groups)

    @property
    def group_outputs(self) -> int:
        return self.output_shape[1] // (self.product.parts * self.groups)

    @cached_property
    def weight_shape(self) -> Sizes:
        return (self.output_shape[1], self.group_inputs, *self.kernel)

    @cached_property
    def input_strides(self) -> Sizes:
        return dense_strides(self.input_shape, self.channels_last)

    @cached_property
    def output_strides(self) -> Sizes:
        return dense_strides(self.output_shape, self.channels_last)

    def new_input(self) -> Tensor:
        return torch.empty_strided(self.input_shape, self.input_strides, dtype=self.dtype, device=self.device)

    def new_output(self) -> Tensor:
        return torch.empty_strided(
            self.output_shape, self.output_strides, dtype=self.dtype, device=self.device
        )

    def new_weight(self) -> Tensor:
        return torch.empty(self.weight_shape, dtype=self.dtype, device=self.device)

    def new_bias(self) -> Tensor:
        return torch.empty(self.output_shape[1], dtype=self.dtype, device=self.device)
