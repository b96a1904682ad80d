"""Polar initialisation of quaternion weights."""

import math

import torch
from torch import nn

from .weighted import WeightedLayer


def _fans(layer: WeightedLayer) -> tuple[int, int]:
    """The quaternions that one output reads, and that one input reaches."""
    rows, columns, *kernel = layer.weight.shape
    fans = columns * math.prod(kernel), rows // (4 * getattr(layer, "groups", 1)) * math.prod(kernel)
    return fans[::-1] if getattr(layer, "transposed", False) else fans


@torch.no_grad()
def polar_init_(
    module: nn.Module, criterion: str = "he", *, generator: torch.Generator | None = None
) -> nn.Module:
    """Redraws the weight of every quaternion convolution and linear layer in `module`, and zeroes its bias.

    A weight is `m (cos θ + u sin θ)`: θ is a uniform angle, `u` a uniform pure unit quaternion, and `m` has
    a chi distribution of four degrees of freedom. The mean of `m²` is `2 / fan_in` for "he" and
    `2 / (fan_in + fan_out)` for "glorot", with the fans counted in quaternions.
    """
    if criterion not in ("he", "glorot"):
        raise ValueError(f"criterion={criterion!r} is unknown: use 'he' or 'glorot'")
    modules = module.modules() if isinstance(module, nn.Module) else ()
    layers = [layer for layer in modules if isinstance(layer, WeightedLayer)]
    if not layers:
        raise ValueError(
            f"{type(module).__name__} holds no quaternion convolution or linear layer: pass one, or a model"
        )
    for layer in layers:
        weight, (fan_in, fan_out) = layer.weight, _fans(layer)
        variance = 2 / (fan_in if criterion == "he" else fan_in + fan_out)
        device = weight.device if generator is None else generator.device
        dtype = torch.promote_types(weight.dtype, torch.float32)
        draws = torch.randn(7, weight.numel() // 4, generator=generator, device=device, dtype=dtype)
        angle = 2 * math.pi * torch.rand(1, draws.shape[1], generator=generator, device=device, dtype=dtype)
        length = draws[:4].norm(dim=0) * math.sqrt(variance / 4)
        axis = nn.functional.normalize(draws[4:], dim=0)
        weight.copy_((length * torch.cat([angle.cos(), axis * angle.sin()])).view(weight.shape))
        if layer.bias is not None:
            layer.bias.zero_()
    return module
