"""The "cpu" back end: the C++ kernels, for float32."""

import torch

from ...problem import Problem
from ..base import Plan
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


def plan(problem: Problem, forced: bool) -> Plan:
    return KernelPlan(problem)
