"""Allocates each pass's results and hands the tensors' addresses to the kernels."""

from typing import Any

import torch
from torch import Tensor

from ...problem import Problem
from ..base import Plan
from . import library
from .lowering import lower, skips
from .tiling import Planner, Tiling


def _run(kernel: Any, source: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor) -> None:
    kernel(
        source.data_ptr(),
        source.stride(),
        weight.data_ptr(),
        weight.stride(),
        *((0, 0) if bias is None else (bias.data_ptr(), bias.stride(0))),
        result.data_ptr(),
        result.stride(),
    )


class KernelPlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._calls: dict[tuple[str, str, int], tuple[Any, Tiling]] = {}
        self._skips = skips(problem)

    def _sampled(self, x: Tensor) -> Tensor:
        if max(self._skips, default=1) == 1:
            return x
        return x[:, :, *(slice(None, None, step) for step in self._skips)]

    def _planned(self, stage: str) -> tuple[Any, Tiling]:
        """The instruction set and the thread count may change between calls."""
        key = _, name, threads = stage, library.instruction_set(), torch.get_num_threads()
        if key not in self._calls:
            compiled, kernels = library.module(), library.instruction_sets()[name]
            adjoint = stage == "input_grad"
            conv = lower(self.problem, adjoint)
            planner = Planner(
                conv, stage == "weight_grad", self.problem.channels_last, kernels.lanes, threads
            )
            tiling = planner.best()
            # A depthwise weight's first axis has the result's channels in either direction.
            swapped = adjoint and not conv.depthwise
            call = compiled.Call(kernels, compiled.Convolution(*conv), compiled.Tiling(*tiling), swapped)
            self._calls[key] = call, tiling
        return self._calls[key]

    def form(self, stage: str) -> str:
        _, tiling = self._planned(stage)
        return f"cpu {'winograd' if tiling.winograd else 'direct'} {library.instruction_set()}"

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self.problem.new_output()
        _run(self._planned("forward")[0].convolve, self._sampled(x), weight, bias, y)
        return y

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dx = self.problem.new_input()
        _run(self._planned("input_grad")[0].convolve, dy, weight, bias, dx)
        return dx

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        dw, db = self.problem.new_weight(), self.problem.new_bias() if with_bias else None
        _run(self._planned("weight_grad")[0].weight_gradient, self._sampled(x), dw, db, dy)
        return dw, db
