"""What the convolution and linear layers share: a quaternion weight, a bias and a product."""

import math
import traceback

import torch
from torch import nn
from torch.nn.utils import fusion
from torch.types import Device

from ..arguments import check_product


class WeightedLayer(nn.Module):
    """Not a subclass of the stock layers: code that finds those would read the weight as a real one."""

    bias: nn.Parameter | None

    def __init__(
        self,
        weight_shape: tuple[int, ...],
        outputs: int,
        bias: bool,
        product: str,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_product(product)
        self.product = product
        self.weight = nn.Parameter(torch.empty(weight_shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(outputs, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # PyTorch's folding takes any module with a weight, and only the call stack tells it from other code.
        replaces_weight = name == "weight" and name in self._parameters
        if replaces_weight and any(
            frame.f_globals is vars(fusion) for frame, _ in traceback.walk_stack(None)
        ):
            raise TypeError(
                f"a batch norm cannot be folded into a {type(self).__name__}: each of its filters feeds four "
                "output channels, which the norm scales differently. Keep both layers; qkernels.FusedBlock "
                "runs a convolution and its norm together"
            )
        super().register_parameter(name, param)

    def reset_parameters(self) -> None:
        """Draws from the stock layer's distribution, which gives the stock layer's output scale."""
        # Under either product an output sums over all four parts of the input.
        bound = (4 * math.prod(self.weight.shape[1:])) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)
