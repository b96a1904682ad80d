"""Allocates each pass's results and hands the tensors' addresses to the kernels."""

from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import Problem, Sizes
from ..base import Plan
from . import library
from .boxes import Layout
from .lowering import lower, skips
from .tiling import Planner


class Planned(NamedTuple):
    call: Any
    form: str


def plan_pass(problem: Problem, stage: str, layout: Layout, instruction_set: str, threads: int) -> Planned:
    compiled, kernels = library.module(), library.instruction_sets()[instruction_set]
    adjoint = stage == "input_grad"
    conv = lower(problem, adjoint)
    bfloat16 = problem.dtype == torch.bfloat16
    if bfloat16 and instruction_set == "avx512" and torch.cpu.get_capabilities()["avx512_bf16"]:
        layout = layout._replace(pairs=True)
    tiling = Planner(conv, stage == "weight_grad", layout, kernels.lanes, threads).best()
    # A depthwise weight's first axis has the result's channels in either direction.
    swapped = adjoint and not conv.depthwise
    call = compiled.Call(kernels, compiled.Convolution(*conv), compiled.Tiling(*tiling), swapped, bfloat16)
    return Planned(call, f"cpu {tiling.form.name.lower()} {instruction_set}")


def sampling(problem: Problem) -> Sizes | None:
    """The factors on an input's strides that leave out what `lowering.skips` does; None if it is nothing."""
    return (1, 1, *skips(problem)) if max(skips(problem), default=1) > 1 else None


def plain(tensor: Tensor, factors: Sizes | None = None) -> tuple[Any, ...]:
    """An `Image` of csrc/module.cpp."""
    strides = tuple(map(mul, tensor.stride(), factors)) if factors else tensor.stride()
    return tensor.data_ptr(), strides, False, None


def run(
    kernel: Any, source: tuple[Any, ...], weight: Tensor, bias: Tensor | None, result: tuple[Any, ...]
) -> None:
    bias_place = (0, 0) if bias is None else (bias.data_ptr(), bias.stride(0))
    kernel(source, weight.data_ptr(), weight.stride(), *bias_place, result)


class KernelPlan(Plan):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._calls: dict[tuple[str, str, int], Planned] = {}
        self._sampling = sampling(problem)

    def _planned(self, stage: str) -> Planned:
        """The instruction set and the thread count may change between calls."""
        key = stage, library.instruction_set(), torch.get_num_threads()
        if key not in self._calls:
            layout = Layout(self.problem.channels_last or not self.problem.kernel)
            self._calls[key] = plan_pass(self.problem, stage, layout, *key[1:])
        return self._calls[key]

    def form(self, stage: str) -> str:
        return self._planned(stage).form

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self.problem.new_output()
        self.forward_into(x, weight, y, bias)
        return y

    def forward_into(self, x: Tensor, weight: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
        run(self._planned("forward").call.convolve, plain(x, self._sampling), weight, bias, plain(y))

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dx = self.problem.new_input()
        run(self._planned("input_grad").call.convolve, plain(dy), weight, bias, plain(dx))
        return dx

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        dw, db = self.problem.new_weight(), self.problem.new_bias() if with_bias else None
        run(self._planned("weight_grad").call.weight_gradient, plain(x, self._sampling), dw, db, plain(dy))
        return dw, db
