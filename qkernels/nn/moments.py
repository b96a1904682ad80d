"""The arithmetic of the batch norms that treat a quaternion's four parts together."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..arguments import is_channels_last
from ..dispatch import is_eager, is_final
from .parts import widened

# A sample of this many pixels gets a matrix product of its own, which keeps sums short and a GPU busy.
_LONG_ROW = 256


def _stock_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    return mean.detach(), variance


class _Moments(torch.autograd.Function):
    """`_stock_moments` on batch norm's own kernels, which are several times faster than `torch.var_mean`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        ctx.save_for_backward(x, mean)
        ctx.mark_non_differentiable(mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        shape = (-1, *[1] * (x.dim() - 2))
        slope = (grad * (2 * x.shape[1] / x.numel())).view(shape)
        if not is_final(grad):
            return (x - x.mean([0, *range(2, x.dim())], keepdim=True)) * slope
        return (x - mean.view(shape)).mul_(slope)


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each real channel's mean, without a gradient, and its biased variance."""
    return _Moments.apply(x) if is_eager(x) and x.device.type in ("cpu", "cuda") else _stock_moments(x)


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Keeps autocast away from the matrix products."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. The compiler's backward would autocast a real one, even from within `full_precision`."""
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2) if torch.compiler.is_dynamo_compiling() else a @ b


def _has_short_rows(x: Tensor) -> bool:
    """Either answer gives the same result, so a traced or symbolic size must not be pinned by asking."""
    if torch.jit.is_tracing():
        return False
    short = math.prod(x.shape[2:]) < _LONG_ROW
    if not torch.compiler.is_dynamo_compiling() and isinstance(short, bool):
        return short
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # loads SymPy, which is slow

    return statically_known_true(short)


def as_matrices(x: Tensor) -> Tensor:
    """A copy of `(N, 4C, *size)` as `(B, C, 4, M)`: for each quaternion channel, B matrices of M values."""
    parts = x.reshape(x.shape[0], 4, x.shape[1] // 4, math.prod(x.shape[2:]))
    if not _has_short_rows(x):
        return parts.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return parts.permute(2, 1, 0, 3).clone(memory_format=torch.contiguous_format).flatten(2).unsqueeze(0)


def from_matrices(matrices: Tensor, like: Tensor) -> Tensor:
    """The inverse of `as_matrices`, with the shape and layout of `like`."""
    parts = matrices.transpose(1, 2)
    if _has_short_rows(like):
        rows = matrices.view(*matrices.shape[1:3], like.shape[0], math.prod(like.shape[2:]))
        parts = rows.permute(2, 1, 0, 3)
    if is_channels_last(like):
        return parts.movedim(3, 1).contiguous().view(like.movedim(1, -1).shape).movedim(-1, 1)
    return parts.contiguous().view(like.shape)


def _stock_centred(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    z = as_matrices(x)
    mean = z.mean((0, 3))
    z -= mean.unsqueeze(2)
    return z, mean.detach(), matmul(z, z.mT).sum(0) / (z.shape[0] * z.shape[3])


class _Centred(torch.autograd.Function):
    """`_stock_centred`, with one matrix product for a backward in place of autograd's seven passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z, mean, covariance = _stock_centred(x)
        ctx.save_for_backward(z)
        ctx.mark_non_differentiable(mean)
        ctx.like = torch.empty_like(x, device="meta")
        return z, mean, covariance

    @staticmethod
    def backward(ctx: Any, dz: Tensor, _: Tensor, grad: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        slopes = ((grad + grad.mT) / (z.shape[0] * z.shape[3])).repeat(z.shape[0], 1, 1)
        stacked = (-1, 4, z.shape[3])
        with full_precision(z):
            total = torch.baddbmm(dz.reshape(stacked), slopes, z.reshape(stacked)).view(z.shape)
        return from_matrices(total.sub_(dz.mean((0, 3)).unsqueeze(2)), ctx.like)


def centred(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`as_matrices(x)` less its mean; that mean, `(C, 4)`, without a gradient; and the biased covariance."""
    return _Centred.apply(x) if is_eager(x) else _stock_centred(x)


def whitening_matrices(covariance: Tensor, eps: float) -> Tensor:
    """The inverse Cholesky factors of `covariance + eps I`, `(C, 4, 4)`, in float32 or better.

    Elimination takes `[covariance | I]` to `[Lᵀ | L⁻¹]`. Unlike `torch.linalg.cholesky` it cannot fail, does
    not wait for the GPU, and exports to ONNX.
    """
    rounding = 4 * torch.finfo(covariance.dtype).eps
    covariance = widened(covariance)
    identity = torch.eye(4, dtype=covariance.dtype, device=covariance.device).expand_as(covariance)
    rest = torch.cat([covariance + eps * identity, identity], 2)
    # Where a part follows from the others, its pivot is rounding noise of either sign.
    floors = (rest[:, :, :4] * identity).sum(2).detach() * rounding
    rows = []
    for n in range(4):
        row = rest[:, :1] * rest[:, :1, n : n + 1].clamp(min=floors[:, n, None, None]).rsqrt()
        rows.append(row[:, :, 4:])
        if n < 3:
            rest = rest[:, 1:] - row[:, 0, n + 1 : 4, None] * row
    return torch.cat(rows, 1)
