"""The quaternion linear layer."""

import torch
from torch import Tensor
from torch.types import Device

from ..arguments import check_channels
from ..functional import qlinear
from .weighted import WeightedLayer


class QLinear(WeightedLayer):
    """`nn.Linear` for a last axis of four blocks, `[r | i | j | k]`. Features are counted as real numbers.

    `weight` is `(out_features, in_features / 4)`, with its four parts stacked on the first axis.

    >>> QLinear(16, 8, product="hamilton")(torch.randn(3, 5, 16)).shape
    torch.Size([3, 5, 8])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        product: str = "separable",
    ) -> None:
        check_channels("in_features", in_features)
        check_channels("out_features", out_features)
        super().__init__((out_features, in_features // 4), out_features, bias, product, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: Tensor) -> Tensor:
        return qlinear(input, self.weight, self.bias, product=self.product)

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{features}, bias={self.bias is not None}, product={self.product!r}"
