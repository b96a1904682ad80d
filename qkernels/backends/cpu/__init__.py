"""The "cpu" back end: the C++ kernels, for float32."""

from functools import lru_cache
from math import prod

import torch

from ...problem import Problem
from .. import stock
from ..base import Plan
from ..blocks import Block, BlockPlan
from .blocks import KernelBlockPlan
from .library import instruction_set, instruction_sets, unavailable, use_instruction_set
from .passes import KernelPlan
from .tiling import too_large

__all__ = ["instruction_set", "instruction_sets", "plan", "refusal", "unavailable", "use_instruction_set"]


def refusal(problem: Problem) -> str | None:
    if problem.device.type != "cpu":
        return f"the tensors are on {problem.device}, and the C++ kernels run on the CPU"
    if problem.dtype != torch.float32:
        return f"the tensors are {problem.dtype}, and the C++ kernels take torch.float32"
    return too_large(problem)


def _is_only_a_copy(p: Problem) -> bool:
    """A 1×1 layer of one or two quaternions leaves most lanes empty, and does little but move its data.

    PyTorch runs a large one in place as a matrix product, if it is channels-last.
    """
    narrow = p.groups == 1 and max(p.group_inputs, p.group_outputs) <= 2
    return narrow and p.channels_last and prod(p.kernel + p.stride) == 1 and prod(p.output_shape) >= 1 << 18


def plan(problem: Problem, forced: bool) -> Plan:
    return stock.DensePlan(problem) if not forced and _is_only_a_copy(problem) else KernelPlan(problem)


_block_plan = lru_cache(maxsize=1024)(KernelBlockPlan)


def block_plan(block: Block, forced: bool) -> BlockPlan | None:
    plan = _block_plan(block, instruction_set(), torch.get_num_threads())
    return None if plan.wastes_memory and not forced else plan
