"""The "triton" back end. Triton itself is imported with the first plan."""

from functools import cache
from importlib.util import find_spec

import torch

from ...problem import Problem
from ..base import Plan


@cache
def _interpreted() -> bool:
    from .launch import INTERPRETED

    return INTERPRETED


def unavailable() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed (it has wheels for Linux only)"
    if not torch.cuda.is_available() and not _interpreted():
        return "PyTorch sees no CUDA GPU (TRITON_INTERPRET=1 runs the kernels on the CPU, slowly)"
    return None


def refusal(problem: Problem) -> str | None:
    if problem.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels take float32, float16 and bfloat16, not {problem.dtype}"
    if _interpreted():
        return "Triton's interpreter cannot multiply bfloat16" if problem.dtype == torch.bfloat16 else None
    if problem.device.type != "cuda":
        return f"the tensors are on {problem.device}, not on a CUDA GPU"
    if torch.version.hip or torch.cuda.get_device_capability(problem.device) < (8, 0):
        return f"{torch.cuda.get_device_name(problem.device)} is not an NVIDIA GPU of capability 8.0 or later"
    return None


def plan(problem: Problem, forced: bool) -> Plan:
    from .tuned import TunedPlan

    return TunedPlan(problem, forced)
