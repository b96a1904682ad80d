"""The arithmetic of the batch norm that whitens a quaternion's four parts."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..arguments import is_channels_last
from ..dispatch import is_eager, plain_apply
from .parts import widened

# A sample of this many pixels gets a matrix product of its own, which keeps sums short and a GPU busy.
_LONG_ROW = 256
# A symmetric 4×4 matrix, row by row, from its diagonal and then the entries ri, rj, rk, ij, ik and jk.
_SYMMETRIC = (0, 4, 5, 6, 4, 1, 7, 8, 5, 7, 2, 9, 6, 8, 9, 3)


def _full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Keeps autocast away from the matrix products."""
    casts = not x.is_meta and torch._C._is_any_autocast_enabled()
    return torch.autocast(x.device.type, enabled=False) if casts else nullcontext()


def _matmul(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    """`a @ b + plus`. The compiler's backward would autocast a real product, even in `_full_precision`."""
    if torch.compiler.is_dynamo_compiling():
        product = (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    elif b.dim() == 3:
        return torch.bmm(a, b) if plus is None else torch.baddbmm(plus, a, b)
    else:
        product = a @ b
    return product if plus is None else product.add_(plus)


def _has_short_rows(x: Tensor) -> bool:
    """Either answer gives the same result, so a traced or symbolic size must not be pinned by asking."""
    if torch.jit.is_tracing():
        return False
    short = math.prod(x.shape[2:]) < _LONG_ROW
    if not torch.compiler.is_dynamo_compiling() and isinstance(short, bool):
        return short
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # loads SymPy, which is slow

    return statically_known_true(short)


def _as_matrices(x: Tensor) -> Tensor:
    """A copy of `(N, 4C, *size)` with a `(4, M)` matrix for each quaternion channel, as `(C, 4, M)`, or for
    each sample's, as `(N, C, 4, M)`."""
    parts = x.reshape(x.shape[0], 4, x.shape[1] // 4, math.prod(x.shape[2:]))
    if not _has_short_rows(x):
        return parts.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return parts.permute(2, 1, 0, 3).clone(memory_format=torch.contiguous_format).flatten(2)


def _from_matrices(matrices: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """The inverse of `_as_matrices`."""
    batch, channels, *size = shape
    if matrices.dim() == 3:
        parts = matrices.view(channels // 4, 4, batch, math.prod(size)).permute(2, 1, 0, 3)
    else:
        parts = matrices.transpose(1, 2)
    if channels_last:
        return parts.movedim(3, 1).contiguous().view(batch, *size, channels).movedim(-1, 1)
    return parts.contiguous().view(shape)


def _over_values(z: Tensor) -> Tensor:
    """The mean, `(C, 4, 1)`."""
    return z.mean(2, keepdim=True) if z.dim() == 3 else z.mean((0, 3)).unsqueeze(2)


def _stock_centred(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`_as_matrices(x)` less its mean; that mean, without a gradient; and the biased covariance."""
    z = _as_matrices(x)
    mean = _over_values(z)
    z -= mean
    products = _matmul(z, z.mT)
    return z, mean.detach(), (products if z.dim() == 3 else products.mean(0)) / z.shape[-1]


class _Centred(torch.autograd.Function):
    """`_stock_centred`, with one matrix product for a backward in place of autograd's seven passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z, mean, covariance = _stock_centred(x)
        ctx.save_for_backward(z)
        ctx.mark_non_differentiable(mean)
        ctx.layout = x.shape, is_channels_last(x)
        return z, mean, covariance

    @staticmethod
    def backward(ctx: Any, dz: Tensor, _: Tensor, grad: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        slopes = (grad + grad.mT) * (4 * len(grad) / z.numel())
        with _full_precision(z):
            if z.dim() == 3:
                total = torch.baddbmm(dz, slopes, z)
            else:
                shape = (-1, *z.shape[2:])
                stacked = dz.reshape(shape), slopes.repeat(len(z), 1, 1), z.reshape(shape)
                total = torch.baddbmm(*stacked).view(z.shape)
        return _from_matrices(total.sub_(_over_values(dz)), *ctx.layout)


_centred = plain_apply(_Centred)


def _rounding(covariance: Tensor) -> float:
    """Where a part follows from the others, its pivot is noise of either sign, up to this share of its
    variance."""
    return 4 * torch.finfo(covariance.dtype).eps


def _by_elimination(covariance: Tensor, eps: float) -> Tensor:
    """The inverse Cholesky factors of `covariance + eps I`, `(C, 4, 4)`, in float32 or better.

    Elimination takes `[covariance | I]` to `[Lᵀ | L⁻¹]`. Unlike `torch.linalg.cholesky` it cannot fail, does
    not wait for the GPU, and exports to ONNX.
    """
    rounding, covariance = _rounding(covariance), widened(covariance)
    identity = torch.eye(4, dtype=covariance.dtype, device=covariance.device).expand_as(covariance)
    rest = torch.cat([covariance + eps * identity, identity], 2)
    floors = (rest[:, :, :4] * identity).sum(2).detach() * rounding
    rows = []
    for n in range(4):
        row = rest[:, :1] * rest[:, :1, n : n + 1].clamp(min=floors[:, n, None, None]).rsqrt()
        rows.append(row[:, :, 4:])
        if n < 3:
            rest = rest[:, 1:] - row[:, 0, n + 1 : 4, None] * row
    return torch.cat(rows, 1)


@cache
def _constants() -> tuple[Tensor, Tensor]:
    """The identity, and `_SYMMETRIC` as an index."""
    with torch.inference_mode(False):
        return torch.eye(4, dtype=torch.float32, device="cpu"), torch.tensor(_SYMMETRIC, device="cpu")


def _sound_factors(covariance: Tensor, eps: float) -> Tensor | None:
    """The Cholesky factors from LAPACK, in a tenth of the calls. None if a pivot is rounding noise."""
    shifted = covariance.add(_constants()[0], alpha=eps)
    try:
        factors = torch.linalg.cholesky(shifted)
    except torch.linalg.LinAlgError:
        return None
    roots, variances = (factors.detach(), shifted.detach()) if factors.requires_grad else (factors, shifted)
    shares = roots.mul(roots).div_(variances).diagonal(0, 1, 2)
    return factors if shares.min().item() > _rounding(covariance) else None


def _maps(covariance: Tensor, gains: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """`(C, 4, 4)`: whitening, and then the symmetric matrices of `gains`, `(C, 10)`."""
    on_host = covariance.is_cpu and covariance.dtype == dtype and is_eager(covariance, gains)
    if on_host and (factors := _sound_factors(covariance, eps)) is not None:
        identity, index = _constants()
        after = identity.to(dtype) if gains is None else gains.index_select(1, index).view(-1, 4, 4)
        return torch.linalg.solve_triangular(factors, after, upper=False, left=False)
    inverses = _by_elimination(covariance, eps).to(dtype)
    if gains is None:
        return inverses
    entries = gains.unbind(1)
    return _matmul(torch.stack([entries[n] for n in _SYMMETRIC], 1).view(-1, 4, 4), inverses)


def _as_columns(vector: Tensor) -> Tensor:
    """A value for each real channel, as `(C, 4, 1)`."""
    return vector.view(4, -1, 1).transpose(0, 1)


def whiten(
    x: Tensor,
    statistics: tuple[Tensor, Tensor] | None,
    weight: Tensor | None,
    coupling: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the mean and the biased covariance that it used: `statistics`, or else the batch's."""
    with _full_precision(x):
        if statistics is None:
            z, mean, covariance = _centred(x) if is_eager(x) else _stock_centred(x)
            statistics = mean.transpose(0, 1).flatten(), covariance
        else:
            z = _as_matrices(x).sub_(_as_columns(statistics[0]))
        gains = None if weight is None or coupling is None else torch.cat([weight.view(4, -1).T, coupling], 1)
        y = _matmul(_maps(statistics[1], gains, eps, x.dtype), z, None if bias is None else _as_columns(bias))
        return _from_matrices(y, x.shape, is_channels_last(x)), *statistics
