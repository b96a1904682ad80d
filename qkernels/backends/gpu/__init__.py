"""The "triton" back end. Triton itself is imported with the first plan."""

from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec

import torch

from ...problem import Problem
from ..base import Plan, say_once
from ..blocks import Block, BlockPlan


@cache
def _interpreted() -> bool:
    from .launch import INTERPRETED

    return INTERPRETED


def _unsupported(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is not an NVIDIA GPU of capability 8.0 or later"
    return None


@cache
def unavailable() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed (PyTorch's CUDA builds for Linux bring it)"
    if _interpreted():
        return None
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA GPU (TRITON_INTERPRET=1 runs the kernels on the CPU, slowly)"
    reasons = [_unsupported(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    if all(reasons):
        return reasons[0]
    try:
        import_module("triton").runtime.driver.active.get_current_device()
    except Exception as error:
        return f"Triton cannot start ({error}); it needs a C compiler and a writable TRITON_CACHE_DIR"
    return None


def refusal(problem: Problem) -> str | None:
    if problem.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels take float32, float16 and bfloat16, not {problem.dtype}"
    if _interpreted():
        return "Triton's interpreter cannot multiply bfloat16" if problem.dtype == torch.bfloat16 else None
    if problem.device.type != "cuda":
        return f"the tensors are on {problem.device}, not on a CUDA GPU"
    return _unsupported(problem.device)


def plan(problem: Problem, forced: bool) -> Plan:
    from .tuned import TunedPlan

    return TunedPlan(problem, forced)


@lru_cache(maxsize=1024)
def block_plan(block: Block, forced: bool) -> BlockPlan | None:
    from .fused import TritonBlockPlan

    plan = TritonBlockPlan(block, forced)
    try:
        plan.compile_ahead()
    except Exception as error:  # such as a cache that Triton cannot write, or a card it fails on
        if forced:
            raise
        say_once(
            f"qkernels runs a block's modules separately, as Triton failed to build its kernels: {error}"
        )
        return None
    return plan
