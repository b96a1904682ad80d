"""A fused block on the C++ kernels.

Activations and private images are packed, `(N, vectors, *size, lanes)`: the layout of the kernels' own
scratch, which they read and write without transposing.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ...problem import Sizes, dense_strides
from ..base import Gradients
from ..blocks import Block, BlockPlan, Image, Keep
from . import library
from .boxes import Layout
from .lowering import axes, lower
from .passes import Planned, plain, plan_pass, run, sampling


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _packed(tensor: Tensor, tail: Any = None, factors: Sizes | None = None) -> tuple[Any, ...]:
    return *plain(tensor, factors or (1,) * (tensor.dim() - 1))[:2], True, tail


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class KernelBlockPlan(BlockPlan):
    """Packed tensors depend on the instruction set, so a plan keeps to one."""

    def __init__(self, block: Block, instruction_set: str, threads: int) -> None:
        super().__init__(block)
        self._setting, self._lanes = (
            (instruction_set, threads),
            library.instruction_sets()[instruction_set].lanes,
        )
        self._calls: dict[str, Planned] = {}
        self._sampling, self._pool = sampling(block.problem), axes(block.pool)
        self._output_shape, conv = block.output_shape, lower(block.problem, False)
        per_group = (conv.results if conv.depthwise else conv.sources, conv.results)
        parts = block.problem.product.parts
        self._input_vectors, self._vectors = (conv.groups * -(-parts * n // self._lanes) for n in per_group)
        # Each group's channels are padded to whole vectors.
        mostly_padding = self._vectors * self._lanes > 2 * self._output_shape[1]
        self.wastes_memory = mostly_padding and (block.normed or block.private_output)

    def _planned(self, stage: str) -> Planned:
        if stage not in self._calls:
            b = self.block
            packed = (True, b.private_input) if stage == "input_grad" else (b.private_input, True)
            layout = Layout(b.problem.channels_last, *packed, self._pool if stage == "forward" else axes(()))
            self._calls[stage] = plan_pass(b.problem, stage, layout, *self._setting)
        return self._calls[stage]

    def form(self, stage: str) -> str:
        return f"{self._planned(stage).form} fused"

    def _new_packed(self, shape: Sizes, vectors: int) -> Tensor:
        return _empty(shape[0], vectors, *shape[2:], self._lanes)

    def _new_statistics(self) -> Tensor:
        return _empty(2, self._output_shape[1])

    def _tail(
        self, table: Tensor | None, keys: Tensor | None, kept: Tensor | None, statistics: Tensor | None = None
    ) -> Any:
        b, is_signs = self.block, kept is not None and kept.dtype == torch.int16
        return library.module().Tail(
            b.slope,
            1 / ((1 - b.dropout) * prod(b.pool)),
            b.threshold,
            self._pool,
            _address(table),
            0 if table is None else len(table),
            _address(keys),
            *((0, _address(kept)) if is_signs else (_address(kept), 0)),
            _address(statistics),
        )

    def _source(self, x: Image) -> tuple[Any, ...]:
        if not self.block.private_input:
            return plain(x.values, self._sampling)
        tail = (
            None
            if x.affine is None
            else library.module().Tail(1, 1, 0, axes(()), x.affine.data_ptr(), 3, 0, 0, 0, 0)
        )
        return _packed(x.values, tail, self._sampling)

    def _new_output(self, tail: Any) -> tuple[Image, tuple[Any, ...]]:
        shape = self._output_shape
        if self.block.private_output:
            y = self._new_packed(shape, self._vectors)
            return Image(y), _packed(y, tail)
        strides = dense_strides(shape, self.block.problem.channels_last)
        y = torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
        return Image(y), (*plain(y)[:-1], tail)

    def _only_keep(self, x: Image, weight: Tensor, bias: Tensor | None, moments: Tensor | None) -> Tensor:
        kept = self._new_packed(self.block.problem.output_shape, self._vectors)
        no_output = 0, kept.stride()[:-1], True, self._tail(None, None, kept, moments)
        run(self._planned("forward").call.convolve, self._source(x), weight, bias, no_output)
        return kept

    def forward(
        self,
        x: Image,
        weight: Tensor,
        bias: Tensor | None,
        affine: Tensor | None,
        keys: Tensor | None,
        keep: Keep,
    ) -> tuple[Image, Tensor | None]:
        shape, kept = self.block.problem.output_shape, None
        if self.block.is_affine_only:
            kept = self._only_keep(x, weight, bias, None)
            return Image(kept, affine), kept
        if keep == "values":
            kept = self._new_packed(shape, self._vectors)
        elif keep == "signs":
            kept = _empty(shape[0], self._vectors, *shape[2:], dtype=torch.int16)
        y, result = self._new_output(self._tail(affine, keys, kept))
        run(self._planned("forward").call.convolve, self._source(x), weight, bias, result)
        return y, kept

    def activate(self, x: Image, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        moments = self._new_statistics()
        return self._only_keep(x, weight, bias, moments), moments

    def finish(self, kept: Tensor, affine: Tensor, keys: Tensor | None) -> Image:
        if self.block.is_affine_only:
            return Image(kept, affine)
        y, result = self._new_output(self._tail(affine, keys, kept))
        self._planned("forward").call.finish(result)
        return y

    def receive(self, dy: Tensor) -> Tensor:
        if self.block.private_output:
            return dy
        packed = self._new_packed(self._output_shape, self._vectors)
        self._planned("forward").call.pack(plain(dy), _packed(packed, self._tail(None, None, None)))
        return packed

    def sums(self, kept: Tensor, dy: Tensor, affine: Tensor, keys: Tensor | None) -> Tensor:
        sums, (kept, affine, keys) = self._new_statistics(), _dense(kept, affine, keys)
        self._planned("forward").call.gradient_sums(_packed(dy, self._tail(affine, keys, kept, sums)))
        return sums

    def backward(
        self,
        x: Image,
        weight: Tensor,
        kept: Tensor,
        dy: Tensor,
        slopes: Tensor | None,
        keys: Tensor | None,
        needs: tuple[bool, ...],
    ) -> Gradients:
        p, private, dx, dw, db = self.block.problem, self.block.private_input, None, None, None
        kept, keys = _dense(kept, keys)
        x = Image(*_dense(*x)) if private else x
        dz = _packed(dy, self._tail(slopes, keys, kept))
        if needs[1] or needs[2]:
            dw, db = p.new_weight(), p.new_bias() if needs[2] else None
            run(self._planned("weight_grad").call.weight_gradient, self._source(x), dw, db, dz)
        if needs[0]:
            dx = self._new_packed(p.input_shape, self._input_vectors) if private else p.new_input()
            run(
                self._planned("input_grad").call.convolve,
                dz,
                weight,
                None,
                _packed(dx) if private else plain(dx),
            )
        return dx, dw, db


def _dense(*tensors: Tensor | None) -> list[Any]:
    """A hook on saved tensors may hand back copies with other strides, or off the vectors' alignment."""
    return [
        t
        if t is None or (t.is_contiguous() and t.data_ptr() % 64 == 0)
        else t.clone(memory_format=torch.contiguous_format)
        for t in tensors
    ]
