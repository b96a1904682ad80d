"""How well a scan is reconstructed. The paper names both measures and defines neither."""

import torch
from torch import Tensor


def errors(volumes: Tensor, reconstructions: Tensor) -> Tensor:
    """`(N, 2)`: each scan's RMSE in percent over its whole grid, and its SNR in decibels.

    Intensities are scaled to 0..1. An exact copy gets a large SNR, since JSON has no infinity.
    """
    noise = (reconstructions.double() - volumes).flatten(1).square().mean(1)
    signal = volumes.double().flatten(1).square().mean(1)
    return torch.stack([100 * noise.sqrt(), 10 * (signal / noise.clamp(min=1e-30)).log10()], 1)
