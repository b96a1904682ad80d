"""The "cpu" back end: the C++ kernels, which compute in float32."""

from functools import lru_cache

import torch

from ...problem import Problem
from .. import stock
from ..base import Plan
from ..blocks import Block, BlockPlan
from .blocks import KernelBlockPlan
from .boxes import too_large
from .library import instruction_set, instruction_sets, unavailable, use_instruction_set
from .passes import KernelPlan
from .widened import WidenedPlan

__all__ = ["instruction_set", "instruction_sets", "plan", "refusal", "unavailable", "use_instruction_set"]


def refusal(problem: Problem) -> str | None:
    if problem.device.type != "cpu":
        return f"the tensors are on {problem.device}, and the C++ kernels run on the CPU"
    if problem.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"the tensors are {problem.dtype}, and the C++ kernels take float32, bfloat16 and float16"
    return too_large(problem)


def plan(problem: Problem, forced: bool) -> Plan:
    # Intel's matrix units multiply 16-bit numbers many times faster than vectors do, and PyTorch uses them.
    if problem.dtype != torch.float32 and torch.cpu.get_capabilities().get("amx_bf16") and not forced:
        return stock.plan(problem)
    return WidenedPlan(problem) if problem.dtype == torch.float16 else KernelPlan(problem)


_block_plan = lru_cache(maxsize=1024)(KernelBlockPlan)


def block_plan(block: Block, forced: bool) -> BlockPlan | None:
    if block.problem.dtype != torch.float32:
        return None
    plan = _block_plan(block, instruction_set(), torch.get_num_threads())
    return None if plan.wastes_memory and not forced else plan
