"""The "torch" back end: the three passes on PyTorch's own convolutions, for any device and dtype."""

from abc import abstractmethod
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..problem import Problem, Sizes, dense_strides
from ..products import Matrix, transpose
from .base import Gradients, Plan, channel_sums

_convolution_backward = torch.ops.aten.convolution_backward.default


def _laid_out(tensor: Tensor, strides: Sizes) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return result.copy_(tensor)


def _add_bias(tensor: Tensor, bias: Tensor | None) -> Tensor:
    return tensor if bias is None else tensor.add_(bias.view(-1, *[1] * (tensor.dim() - 2)))


def _joined(blocks: list[Tensor], axis: int) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, axis)


class _RealConvolution:
    """A problem's geometry on real tensors, with `groups` groups."""

    def __init__(self, problem: Problem, groups: int) -> None:
        p = problem
        self.linear, self.groups = not p.kernel, groups
        # PyTorch's grouped float64 convolution on a CPU is up to five times slower channels-last.
        self.contiguous = p.device.type == "cpu" and p.dtype == torch.float64 and p.groups > 1
        # PyTorch pads both ends alike. "same" with an even kernel needs one more zero at the far end, and
        # a transposed layer's output_padding may reach past the last window. Those are padded by hand.
        self.extra: list[int] = []
        self.uneven = False
        sizes = p.input_shape[2:], p.output_shape[2:]
        for size, result, taps, step, pad, gap in zip(
            *sizes, p.kernel, p.stride, p.padding, p.dilation, strict=True
        ):
            slack = size + 2 * pad - ((result - 1) * step + gap * (taps - 1) + 1)
            self.extra[:0] = pad, pad - slack
            self.uneven |= not 0 <= slack < step
        zeros = (0,) * len(p.kernel)
        self.geometry = (p.stride, zeros if self.uneven else p.padding, p.dilation, False, zeros, groups)

    def _times(self, x: Tensor, w: Tensor, transposed: bool) -> Tensor:
        """Each group's columns of `x` times its rows of `w`, or their transpose."""
        pairs = zip(x.chunk(self.groups, 1), w.chunk(self.groups), strict=True)
        return _joined([a @ (b.T if transposed else b) for a, b in pairs], 1)

    def forward(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if self.linear:
            return F.linear(x, w, bias) if self.groups == 1 else _add_bias(self._times(x, w, True), bias)
        if self.contiguous:
            x, w = x.contiguous(), w.contiguous()
        return torch.convolution(F.pad(x, self.extra) if self.uneven else x, w, bias, *self.geometry)

    def backward(self, x: Tensor, w: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        """Reads only the shape of `x` unless the weight's gradient is needed, and likewise of `w`."""
        if self.linear:
            pairs = zip(dy.chunk(self.groups, 1), x.chunk(self.groups, 1), strict=True)
            return (
                self._times(dy, w, False) if needs[0] else None,
                _joined([a.T @ b for a, b in pairs], 0) if needs[1] else None,
                dy.sum(0) if needs[2] else None,
            )
        if self.contiguous:
            x, w, dy = x.contiguous(), w.contiguous(), dy.contiguous()
        x = F.pad(x, self.extra) if self.uneven else x
        dx, dw, db = _convolution_backward(dy, x, w, w.shape[:1], *self.geometry, needs)
        if self.uneven and needs[0]:
            dx = F.pad(dx, [-n for n in self.extra])
        return dx if needs[0] else None, dw if needs[1] else None, db if needs[2] else None


class StockPlan(Plan):
    """Runs the passes outside autocast, and gives their results the problem's layout."""

    name: str

    def form(self, stage: str) -> str:
        return f"torch {self.name}"

    @abstractmethod
    def _forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients: ...

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch._C._DisableAutocast():
            return _laid_out(self._forward(x, weight, bias), self.problem.output_strides)

    def backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        with torch._C._DisableAutocast():
            dx, dw, db = self._backward(x, weight, dy, needs)
        return (
            None if dx is None else _laid_out(dx, self.problem.input_strides),
            None if dw is None else dw.contiguous(),
            db,
        )

    def input_grad(self, dy: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dx = self.backward(self.problem.new_input(), weight, dy, (True, False, False))[0]
        assert dx is not None
        return _add_bias(dx, bias)

    def weight_grad(self, x: Tensor, dy: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        _, dw, db = self.backward(x, self.problem.new_weight(), dy, (False, True, with_bias))
        assert dw is not None
        return dw, db


@cache
def _table(values: tuple[float, ...], dtype: torch.dtype, pinned: bool) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=pinned)


def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Never kept on a GPU, where it could land in a CUDA graph's pool. A graph can record a pinned copy.
    return _table(values, dtype, device.type == "cuda").to(device, non_blocking=True)


class DensePlan(StockPlan):
    """One convolution, with the mixes folded into a block weight."""

    name = "dense"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.conv = _RealConvolution(problem, problem.groups)
        _, inputs, self.sources, self.signs = zip(*problem.product.blocks, strict=True)
        self.by_source = tuple(sorted(range(len(self.sources)), key=self.sources.__getitem__))
        # Where a block's weight part is its input part, broadcasting does the indexing.
        self.indexed = inputs != self.sources

    def _sign_blocks(self) -> Tensor:
        p = self.problem
        return _constant(self.signs, p.dtype, p.device).view(1, p.product.parts, 1, p.product.parts, 1)

    def _fold(self, weight: Tensor) -> Tensor:
        p, parts = self.problem, self.problem.product.parts
        blocks = weight.reshape(parts, p.groups, p.group_outputs, -1)
        if self.indexed:
            blocks = blocks.index_select(0, _constant(self.sources, torch.int64, p.device))
        # (output part, input part, group, filter, taps) → (group, output part, filter, input part, taps)
        blocks = blocks.view(-1, parts, *blocks.shape[1:]).permute(2, 0, 3, 1, 4)
        dense = weight.new_empty(p.groups, parts, p.group_outputs, parts, blocks.shape[-1])
        return torch.mul(blocks, self._sign_blocks(), out=dense).view(weight.shape[0], -1, *p.kernel)

    def _unfold(self, dense: Tensor) -> Tensor:
        p, parts = self.problem, self.problem.product.parts
        signed = dense.reshape(p.groups, parts, p.group_outputs, parts, -1) * self._sign_blocks()
        blocks = signed.permute(1, 3, 0, 2, 4)
        if self.indexed:
            order = _constant(self.by_source, torch.int64, p.device)
            blocks = blocks.flatten(0, 1).index_select(0, order).view(blocks.shape).transpose(0, 1)
        return blocks.sum(0).reshape(p.weight_shape)

    def _regroup(self, tensor: Tensor, to_groups: bool, axis: int = 1) -> Tensor:
        """Channels ordered (part, group) as (group, part), or back."""
        groups, parts = self.problem.groups, self.problem.product.parts
        if groups == 1:
            return tensor
        outer = (parts, groups) if to_groups else (groups, parts)
        return tensor.unflatten(axis, (*outer, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)

    def _forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else self._regroup(bias, True, 0)
        return self._regroup(self.conv.forward(self._regroup(x, True), self._fold(weight), bias), False)

    def _backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        dx, dw, db = self.conv.backward(
            self._regroup(x, True), self._fold(weight), self._regroup(dy, True), needs
        )
        return (
            None if dx is None else self._regroup(dx, False),
            None if dw is None else self._unfold(dw),
            None if db is None else self._regroup(db, False, 0),
        )


def is_identity(matrix: Matrix) -> bool:
    return all(value == (i == j) for i, row in enumerate(matrix) for j, value in enumerate(row))


class GroupedPlan(StockPlan):
    """One grouped convolution for all of a product's real ones, between the mixes."""

    name = "grouped"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.conv = _RealConvolution(problem, problem.groups * problem.product.rank)

    def mix(self, matrix: Matrix, tensor: Tensor, bias: Tensor | None = None, axis: int = 1) -> Tensor:
        """`matrix` applied to the blocks of `axis`, plus `bias`. A back end may do this in one pass."""
        blocks = tensor.chunk(len(matrix[0]), axis)
        shape = list(tensor.shape)
        shape[axis] = blocks[0].shape[axis] * len(matrix)
        strides = dense_strides(shape, self.problem.channels_last)
        result = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
        # Rows of four signs share the sums and differences of their pairs: 8 passes, not 16.
        pair = cache(lambda first, sign: torch.add(blocks[first], blocks[first + 1], alpha=sign))
        for row, out in zip(matrix, result.chunk(len(matrix), axis), strict=True):
            terms = [(scale, block) for scale, block in zip(row, blocks, strict=True) if scale]
            if len(row) == 4 and all(abs(scale) == 1 for scale in row):
                terms = [(row[i], pair(i, row[i] * row[i + 1])) for i in (0, 2)]
            (scale, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
            if scale != 1 or not rest:
                total = torch.mul(total, scale, out=out)
            for scale, block in rest:
                total = torch.add(total, block, alpha=scale, out=out)
        return _add_bias(result, bias)

    def _mixed(self, matrix: Matrix, tensor: Tensor, bias: Tensor | None = None, axis: int = 1) -> Tensor:
        return _add_bias(tensor, bias) if is_identity(matrix) else self.mix(matrix, tensor, bias, axis)

    def _forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = self.problem.product
        x, weight = self._mixed(product.input_mix, x), self._mixed(product.weight_mix, weight, axis=0)
        return self._mixed(product.output_mix, self.conv.forward(x, weight, None), bias)

    def _backward(self, x: Tensor, weight: Tensor, dy: Tensor, needs: tuple[bool, ...]) -> Gradients:
        product, adjoint = self.problem.product, self.problem.product.adjoint
        x, weight = self._mixed(product.input_mix, x), self._mixed(product.weight_mix, weight, axis=0)
        dx, dw, _ = self.conv.backward(x, weight, self._mixed(adjoint.input_mix, dy), (*needs[:2], False))
        return (
            None if dx is None else self._mixed(adjoint.output_mix, dx),
            None if dw is None else self._mixed(transpose(product.weight_mix), dw, axis=0),
            channel_sums(dy) if needs[2] else None,
        )


def unavailable() -> None:
    return None


def refusal(problem: Problem) -> None:
    return None


def plan(problem: Problem, forced: bool = False) -> Plan:
    """The faster form, by a fixed rule so that results repeat."""
    # The dense form does four times the arithmetic in fewer passes, and float64's arithmetic is slow.
    pairs = problem.group_inputs * problem.group_outputs
    narrow = problem.groups == 1 and pairs < (32 if problem.dtype == torch.float64 else 512)
    return DensePlan(problem) if narrow or problem.product.rank > 4 else GroupedPlan(problem)


def block_plan(block: object, forced: bool) -> None:
    """The separate modules are this back end's fused block."""
