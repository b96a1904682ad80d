"""Builds the dense block weight for cuDNN, and takes its gradient apart, in one launch each."""

from dataclasses import dataclass
from math import prod

import triton
import triton.language as tl

from ...problem import Problem
from .launch import INT32_ROOM, Launch
from .lowering import Layout, block_mix
from .registers import entry
from .specs import Mix

_BLOCK = tl.constexpr(256)


@dataclass(frozen=True)
class _Spec:
    blocks: Mix  # (dense blocks, weight parts)
    groups: int
    filters: int  # of one part of one group
    inputs: int
    taps: int
    unfold: bool
    wide: bool


@triton.jit
def _fold(
    weight: tl.tensor, dense: tl.tensor, strides: tl.tuple, dense_strides: tl.tuple, S: tl.constexpr
) -> None:
    """The dense weight is (group, output part, filter) × (input part, input) × taps."""
    PARTS: tl.constexpr = S.blocks.columns
    index = tl.program_id(0).to(tl.int64 if S.wide else tl.int32) * _BLOCK + tl.arange(0, _BLOCK)
    tap, input, filter = index % S.taps, index // S.taps % S.inputs, index // (S.taps * S.inputs)
    valid = filter < S.groups * S.filters
    dense_filter = filter // S.filters * (PARTS * S.filters) + filter % S.filters
    for part in tl.static_range(PARTS):
        values = (
            weight
            + (filter + part * S.groups * S.filters) * strides[0]
            + input * strides[1]
            + tap * strides[2]
        )
        total = tl.zeros((_BLOCK,), tl.float32) if S.unfold else tl.load(values, valid, 0.0).to(tl.float32)
        for slot in tl.static_range(S.blocks.rows):
            if entry(S.blocks, slot, part) != 0:
                block = dense + (dense_filter + slot // PARTS * S.filters) * dense_strides[0]
                block += (input + slot % PARTS * S.inputs) * dense_strides[1] + tap * dense_strides[2]
                if S.unfold:
                    total += entry(S.blocks, slot, part) * tl.load(block, valid, 0.0).to(tl.float32)
                else:
                    tl.store(block, entry(S.blocks, slot, part) * total, valid)
        if S.unfold:
            tl.store(values, total, valid)


def lower_fold(p: Problem, weight: Layout, dense: Layout, unfold: bool) -> Launch:
    """Takes (weight, dense weight), and writes the first if `unfold` and else the second."""
    wide = max(weight.extent, dense.extent) >= INT32_ROOM
    spec = _Spec(
        block_mix(p.product), p.groups, p.group_outputs, p.group_inputs, prod(p.kernel), unfold, wide
    )
    programs = triton.cdiv(prod(p.weight_shape) // p.product.parts, _BLOCK.value)
    return Launch(_fold, programs, (p.dtype,) * 2, (weight.filter_strides, dense.filter_strides), spec, ())
