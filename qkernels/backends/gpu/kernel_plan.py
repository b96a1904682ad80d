"""The three passes on the Triton kernels, with one tile."""

from typing import Any

import torch
from torch import Tensor

from ...problem import Problem, dense_strides
from ..base import Plan
from .cards import Card
from .epilogue import Moments
from .launch import ALIGNMENT, Launches
from .lowering import Layout, Lowered, convolution, correlation, evenly_tapped
from .specs import PLAIN, Epilogue, Tile
from .tiles import shrunk

STAGES = ("forward", "input_grad", "weight_grad")


def dot_precision(problem: Problem) -> str:
    """PyTorch's setting for the stock operator. Three TF32 products give float32's accuracy."""
    if problem.dtype != torch.float32:
        return "ieee"
    setting = torch.backends.cudnn.conv if problem.kernel else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if problem.device.type == "cuda" and setting.fp32_precision == "tf32" else "tf32x3"


class KernelPlan(Plan):
    def __init__(self, problem: Problem, tile: Tile, precision: str) -> None:
        super().__init__(problem)
        self.tile, self.precision = tile, precision
        self._bound = Launches(problem.device)

    def form(self, stage: str) -> str:
        return f"triton {self.tile}"

    def lower(
        self, stage: str, a: Layout, b: Layout, has_bias: bool, card: Card, epilogue: Epilogue = PLAIN
    ) -> Lowered:
        """The launches of a pass over such operands. The tile shrinks until it fits the card."""
        p, tile = self.problem, self.tile
        while True:
            if stage == "weight_grad":
                lowered = correlation(p, a, b, has_bias, tile, self.precision, card.processors)
            else:
                lowered = convolution(
                    p, stage == "input_grad", a, b, has_bias, tile, self.precision, epilogue
                )
            if (smaller := shrunk(lowered.first.spec, stage, p.dtype.itemsize, card)) is None:
                return lowered
            tile = smaller

    def lower_dense(self, stage: str, card: Card, epilogue: Epilogue = PLAIN) -> Lowered:
        """The launches of the usual call: dense operands in the problem's layout, and a bias."""
        p = self.problem
        x, dy = Layout(p.input_shape, p.input_strides), Layout(p.output_shape, p.output_strides)
        weight = Layout(p.weight_shape, dense_strides(p.weight_shape, False))
        a, b = {"forward": (x, weight), "input_grad": (dy, weight), "weight_grad": (x, dy)}[stage]
        return self.lower(stage, a, b, stage != "input_grad", card, epilogue)

    def _launches(
        self, stage: str, a: Tensor, b: Tensor, has_bias: bool, epilogue: Epilogue | None = None
    ) -> tuple[Any, ...]:
        """A `Lowered`, bound, and the pixels of its tile."""
        key = (
            stage,
            has_bias,
            epilogue,
            a.stride(),
            b.stride(),
            a.data_ptr() % ALIGNMENT,
            b.data_ptr() % ALIGNMENT,
        )
        if (bound := self._bound.get(key)) is None:
            card = Card.of(self.problem.device)
            lowered = self.lower(stage, Layout.of(a), Layout.of(b), has_bias, card, epilogue or PLAIN)
            bound = self._bound.add(key, *lowered, lowered.first.spec.tile.pixels)
        return bound

    def _convolve(
        self,
        stage: str,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        result: Tensor,
        epilogue: Epilogue | None = None,
    ) -> Moments | None:
        weight = evenly_tapped(weight)
        pack, convolve, size, _, pixels = self._launches(stage, source, weight, bias is not None, epilogue)
        packed = weight.new_empty(size)
        pack(weight, packed)
        moments = Moments.empty(result, pixels) if epilogue and epilogue.moments else None
        convolve(
            source,
            packed,
            packed if bias is None else bias.contiguous(),
            result,
            moments.tiles if moments else packed,
        )
        return moments

    def activate(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue
    ) -> tuple[Tensor, Moments | None]:
        """The forward pass, with more than the bias in its epilogue."""
        result = self.problem.new_output()
        return result, self._convolve("forward", x, weight, bias, result, epilogue)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._convolve("forward", x, weight, bias, result := self.problem.new_output())
        return result

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._convolve("input_grad", dy, weight, bias, result := self.problem.new_input())
        return result

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        correlate, sum_slabs, size, dtype, _ = self._launches("weight_grad", x, dy, with_bias)
        slabs = x.new_empty(size, dtype=dtype)
        correlate(x, dy, slabs)
        dw, db = self.problem.new_weight(), self.problem.new_bias() if with_bias else None
        sum_slabs(slabs, dw, dw if db is None else db)
        return dw, db
