"""Float16 calls, as float32 ones between two conversions."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem
from ..base import Gradients, Plan
from .passes import KernelPlan


def _as(dtype: torch.dtype, *tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in tensors)


class WidenedPlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._wide = KernelPlan(replace(problem, dtype=torch.float32))

    def form(self, stage: str) -> str:
        return self._wide.form(stage)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._wide.forward(*_as(torch.float32, x, weight, bias)).to(x.dtype)

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._wide.input_grad(*_as(torch.float32, dy, weight, bias)).to(dy.dtype)

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        return _as(x.dtype, *self._wide.weight_grad(x.float(), dy.float(), with_bias))

    def backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        return _as(x.dtype, *self._wide.backward(x.float(), weight.float(), dy.float(), needs))
