"""Muon (Jordan et al., 2024): momentum, with each update's singular values made about equal.

`torch.optim.Muon` takes only matrices, and reads its rate on the host, which a CUDA graph cannot hold.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.9
_ITERATIONS = 4
_POLYNOMIAL = (3.4445, -4.775, 2.0315)  # of s, s³ and s⁵: Jordan's, which rises steeply and then stays near 1
_TYPICAL_UPDATE = 0.2  # Adam's root mean square, so that both take rates of one scale (Liu et al., 2025)


def orthogonalised(matrices: Tensor) -> Tensor:
    """`(N, rows, columns)` with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _POLYNOMIAL
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon:
    """Updates filters `(outputs, ...)`, each given with the number of matrices stacked on its first axis."""

    def __init__(
        self, filters: Mapping[Tensor, int], rate: Tensor, factor: float, weight_decay: float
    ) -> None:
        self.filters, self.rate, self.factor, self.weight_decay = filters, rate, factor, weight_decay
        self.momenta = {weight: torch.zeros_like(weight) for weight in filters}

    @torch.no_grad()
    def step(self) -> None:
        """Uses up the gradients."""
        for weight, count in self.filters.items():
            assert weight.grad is not None
            ahead = weight.grad.lerp(self.momenta[weight].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            update = orthogonalised(ahead.reshape(count, len(weight) // count, -1))
            size = self.factor * _TYPICAL_UPDATE * max(update.shape[1:]) ** 0.5
            change = (size * update.reshape(weight.shape)).add_(weight, alpha=self.weight_decay)
            weight.addcmul_(change, self.rate, value=-1)
            weight.grad = None
