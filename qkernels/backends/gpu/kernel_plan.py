"""The three passes on the Triton kernels, with one tile."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import Problem, dense_strides
from ..base import Plan
from .cards import Card
from .launch import ALIGNMENT
from .lowering import Layout, Lowered, convolution, correlation, evenly_tapped
from .specs import Tile
from .tiles import shrunk

STAGES = ("forward", "input_grad", "weight_grad")


def dot_precision(problem: Problem) -> str:
    """PyTorch's setting for the stock operator. Three TF32 products give float32's accuracy."""
    if problem.dtype != torch.float32:
        return "ieee"
    setting = torch.backends.cudnn.conv if problem.kernel else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if problem.device.type == "cuda" and setting.fp32_precision == "tf32" else "tf32x3"


class _Bound(NamedTuple):
    first: Callable[..., None]
    second: Callable[..., None]
    scratch: int
    scratch_dtype: torch.dtype


class KernelPlan(Plan):
    def __init__(self, problem: Problem, tile: Tile, precision: str) -> None:
        super().__init__(problem)
        self.tile, self.precision = tile, precision
        self._bound: dict[tuple[Any, ...], _Bound] = {}

    def form(self, stage: str) -> str:
        return f"triton {self.tile}"

    def lower(self, stage: str, a: Layout, b: Layout, has_bias: bool, card: Card) -> Lowered:
        """The launches of a pass over such operands. The tile shrinks until it fits the card."""
        p, tile = self.problem, self.tile
        while True:
            if stage == "weight_grad":
                lowered = correlation(p, a, b, has_bias, tile, self.precision, card.processors)
            else:
                lowered = convolution(p, stage == "input_grad", a, b, has_bias, tile, self.precision)
            if (smaller := shrunk(lowered.first.spec, stage, p.dtype.itemsize, card)) is None:
                return lowered
            tile = smaller

    def lower_dense(self, stage: str, card: Card) -> Lowered:
        """The launches of the usual call: dense operands in the problem's layout, and a bias."""
        p = self.problem
        x, dy = Layout(p.input_shape, p.input_strides), Layout(p.output_shape, p.output_strides)
        weight = Layout(p.weight_shape, dense_strides(p.weight_shape, False))
        a, b = {"forward": (x, weight), "input_grad": (dy, weight), "weight_grad": (x, dy)}[stage]
        return self.lower(stage, a, b, stage != "input_grad", card)

    def _launches(self, stage: str, a: Tensor, b: Tensor, has_bias: bool) -> _Bound:
        key = (stage, has_bias, a.stride(), b.stride(), a.data_ptr() % ALIGNMENT, b.data_ptr() % ALIGNMENT)
        if (bound := self._bound.get(key)) is None:
            device = self.problem.device
            first, second, *scratch = self.lower(stage, Layout.of(a), Layout.of(b), has_bias, Card.of(device))
            bound = self._bound[key] = _Bound(first.bind(device), second.bind(device), *scratch)  # type: ignore[arg-type]
        return bound

    def _convolve(
        self, stage: str, source: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor
    ) -> Tensor:
        weight = evenly_tapped(weight)
        pack, convolve, size, _ = self._launches(stage, source, weight, bias is not None)
        packed = weight.new_empty(size)
        pack(weight, packed)
        convolve(source, packed, packed if bias is None else bias.contiguous(), result)
        return result

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolve("forward", x, weight, bias, self.problem.new_output())

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolve("input_grad", dy, weight, bias, self.problem.new_input())

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        correlate, sum_slabs, size, dtype = self._launches("weight_grad", x, dy, with_bias)
        slabs = x.new_empty(size, dtype=dtype)
        correlate(x, dy, slabs)
        dw, db = self.problem.new_weight(), self.problem.new_bias() if with_bias else None
        sum_slabs(slabs, dw, dw if db is None else db)
        return dw, db
