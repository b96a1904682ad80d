"""The arithmetic of the batch norm that divides a quaternion's four parts by one deviation."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import gradients_by_rerun, is_eager, is_final, plain_apply

Normalised = tuple[Tensor, Tensor, Tensor]


def by_statistics(
    x: Tensor, mean: Tensor, shared: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """`shared` has one variance for each quaternion channel."""
    variance = torch.cat([shared] * 4)
    return torch.batch_norm(
        x, weight, bias, mean, variance, False, 0.0, eps, x.is_cuda and torch.backends.cudnn.enabled
    )


def _in_operators(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Normalised:
    axes, shape = [0, *range(2, x.dim())], (-1, *[1] * (x.dim() - 2))
    variance, mean = torch.var_mean(x, axes, correction=0)
    shared = variance.view(4, -1).mean(0)
    y = (x - mean.view(shape)) * (weight.reshape(4, -1) * (shared + eps).rsqrt()).view(shape)
    return y if bias is None else y + bias.view(shape), mean.detach(), shared.detach()


class _OnKernels(torch.autograd.Function):
    """`_in_operators` on the stock norm's kernels, which are several times faster."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Normalised:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        shared = variance.view(4, -1).mean(0)
        ctx.save_for_backward(x, weight, bias, mean, shared)
        ctx.mark_non_differentiable(mean, shared)
        ctx.eps = eps
        return by_statistics(x, mean, shared, weight, bias, eps), mean, shared

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
        (x, weight, bias, mean, shared), needs = ctx.saved_tensors, ctx.needs_input_grad
        if not is_final(dy):
            found = gradients_by_rerun(
                lambda x, w, b: _in_operators(x, w, b, ctx.eps)[0], (x, weight, bias), dy, needs[:3]
            )
            return *found, None
        inverse, shape = torch.cat([(shared + ctx.eps).rsqrt_()] * 4), (-1, *[1] * (x.dim() - 2))
        dx, dw, db = torch.ops.aten.native_batch_norm_backward.default(
            dy, x, weight, None, None, mean, inverse, True, ctx.eps, [needs[0], True, True]
        )
        if needs[0]:
            # The stock kernel went back through each part's own variance. This trades that for the shared.
            own = (weight * dw).view(4, -1)
            bend = (own - own.mean(0)).view(-1).mul_(inverse.square())
            dx.addcmul_(x - mean.view(shape), bend.view(shape), value=x.shape[1] / x.numel())
        return dx, dw if needs[1] else None, db if needs[2] else None, None


_on_kernels = plain_apply(_OnKernels)


def by_batch(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalised:
    """The output and, without gradients, each real channel's mean and the biased `shared` variances."""
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    fast = is_eager(x, weight, bias) and (x.is_cpu or x.is_cuda)
    return (_on_kernels if fast else _in_operators)(x, weight, bias, eps)
