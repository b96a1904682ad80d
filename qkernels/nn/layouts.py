"""Steers round a fault of PyTorch's CPU batch norm.

An axis of size 1 may have any stride. With some, a channels-last tensor passes for contiguous, and the norm's
backward kernel then reads it in the wrong order. A batch of one and `y.flatten(2).mT` is enough.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..dispatch import is_eager


def unambiguous(tensor: Tensor) -> Tensor:
    """The same tensor; if it is channels-last, with the usual strides on every axis."""
    if 1 not in tensor.shape or tensor.is_contiguous() or not (last := tensor.movedim(1, -1)).is_contiguous():
        return tensor
    return last.view(-1).view(last.shape).movedim(-1, 1)


def guarded(norm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`norm(x)`, with `x` and the output's gradient made unambiguous."""
    if not (torch.is_grad_enabled() and x.is_cpu and is_eager(x) and 1 in x.shape and x.dim() > 2):
        return norm(x)
    y = norm(unambiguous(x))
    if y.requires_grad:
        y.register_hook(lambda dy: dy if dy is None else unambiguous(dy))
    return y
