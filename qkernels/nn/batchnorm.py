"""Quaternion batch normalisation."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.types import Device

from ..arguments import check_channels
from .moments import (
    as_matrices,
    centred,
    channel_moments,
    from_matrices,
    full_precision,
    matmul,
    whitening_matrices,
)
from .parts import widened

_MODES = ("component", "variance", "whiten")


class _QBatchNorm(_BatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        mode: str = "component",
        **stock: Any,  # what newer versions of PyTorch add, such as bias=False
    ) -> None:
        check_channels("num_features", num_features)
        if mode not in _MODES:
            raise ValueError(f"mode={mode!r} is unknown: use {' or '.join(map(repr, _MODES))}")
        self.mode = "component"  # until the other modes' tensors exist, since the base class resets them
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **stock)
        self.mode = mode
        if mode == "component":
            return
        # Code that takes this for a stock norm then fails, where it would have changed the mode unseen.
        del self.running_var
        shape = (num_features // 4, 4, 4) if mode == "whiten" else (num_features // 4,)
        covariance = torch.empty(shape, device=device, dtype=dtype) if track_running_stats else None
        self.register_buffer("running_cov", None if covariance is None else widened(covariance))
        if mode == "whiten":
            # Apart from `weight`, which initialisers fill with ones.
            coupling = nn.Parameter(torch.empty(shape[0], 6, device=device, dtype=dtype)) if affine else None
            self.register_parameter("coupling", coupling)
        self.reset_parameters()

    def __getattr__(self, name: str) -> Any:
        if name == "running_var" and self.mode != "component":
            raise AttributeError(
                f"mode={self.mode!r} keeps running_cov, not running_var, so it cannot become a SyncBatchNorm "
                "or be folded like a stock norm: use mode='component' for that"
            )
        return super().__getattr__(name)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # 16 bits cannot tell close parts apart, so the covariance follows `.half()` only to float32.
        before = self._buffers.get("running_cov")
        super()._apply(fn, recurse)
        if before is not None and self.running_cov.itemsize < 4:
            self._buffers["running_cov"] = before.to(self.running_cov.device, torch.float32)
        return self

    def reset_running_stats(self) -> None:
        if self.mode == "component":
            super().reset_running_stats()
        elif self.running_mean is not None and self.num_batches_tracked is not None:
            self.running_mean.zero_()
            self.num_batches_tracked.zero_()
            self.running_cov.copy_(torch.eye(4) if self.mode == "whiten" else torch.ones(()))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.mode == "whiten" and self.affine:
            nn.init.zeros_(self.coupling)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(self, input: Tensor) -> Tensor:
        if self.mode == "component":
            return super().forward(input)
        self._check_input_dim(input)
        if input.shape[1] != self.num_features or not input.is_floating_point():
            raise ValueError(
                f"input is {input.dtype} of shape {tuple(input.shape)}, but this norm takes floating point "
                f"with num_features={self.num_features} channels on axis 1"
            )
        count = input.shape[0] * math.prod(input.shape[2:])
        from_batch = self.training or self.running_mean is None
        if from_batch and count == 1:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, but batch statistics need more than 1 value per "
                "channel: use a larger batch, or eval() with running statistics"
            )
        x = widened(input)
        if from_batch and count == 0:
            return input + sum(parameter.sum() for parameter in self.parameters())  # zero gradients
        normalise = self._whiten if self.mode == "whiten" else self._share_variance
        with full_precision(x):
            return normalise(x, count if from_batch else None).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, covariance: Tensor, count: int) -> None:
        if not (self.training and self.track_running_stats):
            return
        assert self.running_mean is not None and self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        share = 1 / self.num_batches_tracked.to(mean.dtype) if self.momentum is None else self.momentum
        for running, seen in (
            (self.running_mean, mean),
            (self.running_cov, covariance * count / (count - 1)),
        ):
            running.copy_(running + (seen - running) * share)

    def _share_variance(self, x: Tensor, count: int | None) -> Tensor:
        """With the statistics of `count` values per channel, or with the running ones."""
        weight, bias = (None if t is None else t.to(x.dtype) for t in (self.weight, self.bias))
        if count is None:
            assert self.running_mean is not None
            mean, variance = self.running_mean.to(x.dtype), self.running_cov.to(x.dtype).repeat(4)
            return F.batch_norm(x, mean, variance, weight, bias, eps=self.eps)
        mean, own = channel_moments(x)
        shared = own.view(4, -1).mean(0)
        self._track(mean, shared, count)
        # The stock kernel divides by each part's own deviation, and this gain trades that for the shared one.
        gain = ((own + self.eps) / (shared.repeat(4) + self.eps)).sqrt()
        return F.batch_norm(
            x, None, None, gain if weight is None else gain * weight, bias, True, eps=self.eps
        )

    def _gains(self) -> Tensor:
        """Symmetric `(C, 4, 4)`: `weight` on the diagonal, and `coupling` (ri, rj, rk, ij, ik, jk) off it."""
        (r, i, j, k), (ri, rj, rk, ij, ik, jk) = self.weight.chunk(4), self.coupling.unbind(1)
        return torch.stack([r, ri, rj, rk, ri, i, ij, ik, rj, ij, j, jk, rk, ik, jk, k], 1).view(-1, 4, 4)

    def _whiten(self, x: Tensor, count: int | None) -> Tensor:
        if count is None:
            assert self.running_mean is not None
            z = as_matrices(x).sub_(self.running_mean.view(4, -1).T.unsqueeze(2))
            covariance = self.running_cov
        else:
            z, mean, covariance = centred(x)
            self._track(mean.T.flatten(), covariance, count)
        matrices = whitening_matrices(covariance, self.eps).to(x.dtype)
        if not self.affine:
            return from_matrices(matmul(matrices, z), x)
        y = matmul(matmul(self._gains().to(x.dtype), matrices), z)
        return from_matrices(y if self.bias is None else y.add_(self.bias.view(4, -1).T.unsqueeze(2)), x)


class QBatchNorm1d(_QBatchNorm, nn.BatchNorm1d):
    """`QBatchNorm2d` for `(N, C)` or `(N, C, L)`."""


class QBatchNorm2d(_QBatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d` for quaternion channels. Every mode centres each part, and keeps running statistics.

    Modes:
        "component": divides each part by its own deviation, exactly as the stock layer does.
        "variance": divides a quaternion's four parts by one deviation, from the mean of their variances.
        "whiten": makes the parts' 4×4 covariance the identity, then applies a learned symmetric matrix.

    >>> QBatchNorm2d(8, mode="whiten")(torch.randn(2, 8, 5, 5)).shape
    torch.Size([2, 8, 5, 5])
    """


class QBatchNorm3d(_QBatchNorm, nn.BatchNorm3d):
    """`QBatchNorm2d` for `(N, C, D, H, W)`."""
