"""Quaternion group normalisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from ..arguments import check_channels


class QGroupNorm(nn.GroupNorm):
    """Splits the quaternion channels into `num_groups`, and normalises each part of each group on its own.

    `num_channels` counts real channels, and must be a multiple of `4 * num_groups`.

    >>> QGroupNorm(2, 16)(torch.randn(1, 16, 5, 5)).shape
    torch.Size([1, 16, 5, 5])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **stock: Any,  # what newer versions of PyTorch add, such as bias=False
    ) -> None:
        check_channels("num_channels", num_channels, num_groups)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **stock)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, 4 * self.num_groups, self.weight, self.bias, self.eps)
