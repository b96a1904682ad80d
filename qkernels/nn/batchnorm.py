"""Quaternion batch normalisation."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.types import Device

from ..arguments import check_channels
from . import shared_variance
from .layouts import guarded
from .parts import widened
from .whitening import whiten

_MODES = ("component", "variance", "whiten")


def _like(model: Tensor, tensor: Any) -> Any:
    """In the same dtype. Even a `to` that changes nothing takes a microsecond."""
    return tensor if tensor is None or tensor.dtype == model.dtype else tensor.to(model.dtype)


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
        for kind in ("_buffers", "_parameters"):  # a second call for each tensor would slow a small norm
            if name in (tensors := self.__dict__.get(kind, ())):
                return tensors[name]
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
        return guarded(super().forward if self.mode == "component" else self._by_covariance, input)

    def _by_covariance(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if input.shape[1] != self.num_features or not input.is_floating_point():
            raise ValueError(
                f"input is {input.dtype} of shape {tuple(input.shape)}, but this norm takes floating point "
                f"with num_features={self.num_features} channels on axis 1"
            )
        count, mean = input.shape[0] * math.prod(input.shape[2:]), self.running_mean
        from_batch = self.training or mean is None
        if from_batch and count == 1:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, but batch statistics need more than 1 value per "
                "channel: use a larger batch, or eval() with running statistics"
            )
        if from_batch and count == 0:
            return input + sum(parameter.sum() for parameter in self.parameters())  # zero gradients
        x = widened(input)
        weight, bias = _like(x, self.weight), _like(x, self.bias)
        if self.mode == "whiten":
            statistics = None if mean is None or from_batch else (mean, self.running_cov)
            y, *seen = whiten(x, statistics, weight, _like(x, self.coupling), bias, self.eps)
        elif from_batch:
            y, *seen = shared_variance.by_batch(x, weight, bias, self.eps)
        else:
            # Backward reads the mean, which a training call may move before then.
            centre = _like(x, mean).clone() if torch.is_grad_enabled() else _like(x, mean)
            y = shared_variance.by_statistics(x, centre, _like(x, self.running_cov), weight, bias, self.eps)
        if self.training and self.track_running_stats:
            self._track(seen[0], seen[1].detach() * (count / (count - 1)))
        return _like(input, y)

    def _track(self, mean: Tensor, covariance: Tensor) -> None:
        batches: Any = self.num_batches_tracked
        batches.add_(1)
        share = 1 / batches.to(mean.dtype) if self.momentum is None else self.momentum
        pairs: Any = (self.running_mean, mean), (self.running_cov, covariance)
        for running, seen in pairs:
            running.copy_(_like(seen, running).lerp(seen, share))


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
