"""PyTorch's grouped convolution, with its mixes in one pass each."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...problem import Problem, dense_strides
from ...products import Matrix
from ..stock import GroupedPlan
from .launch import ALIGNMENT, INT32_ROOM, Launch
from .registers import mix_row
from .specs import Mix

_BLOCK = tl.constexpr(1024)


@dataclass(frozen=True)
class _Spec:
    mix: Mix
    width: int  # channels of one part
    run: int
    has_bias: bool
    wide: bool


@triton.jit
def _mix(
    source: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    runs: tl.tensor,
    area: tl.tensor,
    total: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Both tensors are (outer, parts, `runs` runs), and a channel has `area` elements in a row."""
    run = tl.program_id(0).to(tl.int64 if S.wide else tl.int32) * (_BLOCK // S.run) + tl.arange(
        0, _BLOCK // S.run
    )
    inner = (run % runs * S.run)[:, None] + tl.arange(0, S.run)
    offset, valid = (run // runs * runs * (S.mix.rows * S.run))[:, None] + inner, (run < total)[:, None]
    parts = ()
    for part in tl.static_range(S.mix.rows):
        parts = parts + (tl.load(source + offset + runs * (part * S.run), valid).to(tl.float32),)
    for part in tl.static_range(S.mix.rows):
        values = mix_row(parts, S.mix, part)
        if S.has_bias:
            values += tl.load(bias + part * S.width + inner // area).to(tl.float32)
        tl.store(result + offset + runs * (part * S.run), values, valid)


def lower_mix(
    matrix: Matrix, shape: tuple[int, ...], channels_last: bool, has_bias: bool, dtype: torch.dtype
) -> Launch:
    """For a square matrix of signs, and dense, aligned tensors."""
    width, area = shape[1] // len(matrix), 1 if channels_last else prod(shape[2:])
    run = gcd(width * area, ALIGNMENT // dtype.itemsize)
    spec = _Spec(Mix(matrix), width, run, has_bias, prod(shape) >= INT32_ROOM)
    count = prod(shape) // len(matrix)
    integers = (width * area // run, area, count // run)
    return Launch(_mix, triton.cdiv(count, _BLOCK.value), (dtype,) * 3, integers, spec, (True, False, True))


class MixingPlan(GroupedPlan):
    """For products that mix only activations, with as many real convolutions as parts."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._bound: dict[tuple[Any, ...], tuple[tuple[int, ...], Callable[..., None]]] = {}

    def mix(self, matrix: Matrix, tensor: Tensor, bias: Tensor | None = None, axis: int = 1) -> Tensor:
        p, key = self.problem, (matrix, tensor.shape, bias is not None)
        if key not in self._bound:
            launch = lower_mix(matrix, tuple(tensor.shape), p.channels_last, bias is not None, p.dtype)
            self._bound[key] = dense_strides(tensor.shape, p.channels_last), launch.bind(p.device)
        strides, run = self._bound[key]
        result = tensor.new_empty_strided(tensor.shape, strides)
        if tensor.stride() != strides or tensor.data_ptr() % ALIGNMENT:
            tensor = torch.empty_like(result).copy_(tensor)
        run(tensor, result if bias is None else bias.contiguous(), result)
        return result
