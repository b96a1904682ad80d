"""Chooses the back end that serves a problem.

Each back end is a module with:

- `unavailable() -> str | None`: why it cannot run on this machine;
- `refusal(problem) -> str | None`: why it cannot serve this problem;
- `plan(problem, forced) -> Plan`: unless `forced`, the plan may use stock PyTorch where that is faster;
- `block_plan(block, forced) -> BlockPlan | None`: None leaves the block to the separate modules.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from types import ModuleType

from ..problem import Problem
from . import recording
from .base import Plan, say_once
from .blocks import Block, BlockPlan
from .recording import record

__all__ = ["record", "use_backend"]

_MODULES = {"cpu": ".cpu", "triton": ".gpu", "torch": ".stock"}
_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}
_forced: list[str] = []


def _module(name: str) -> ModuleType:
    if name not in _MODULES:
        raise ValueError(f"back end {name!r} is unknown: use 'cpu', 'triton' or 'torch'")
    return import_module(_MODULES[name], __name__)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces "cpu", "triton" or "torch" in the whole process, as `QKERNELS_BACKEND` does.

    A call that the back end cannot serve raises; nothing falls back, except while exporting.
    """
    _module(name)
    _forced.append(name)
    try:
        yield
    finally:
        _forced.pop()


def availability() -> dict[str, str | None]:
    """Each back end, with the reason that it cannot run here or None."""
    return {name: _module(name).unavailable() for name in _MODULES}


def forced_backend() -> str | None:
    return _forced[-1] if _forced else os.environ.get("QKERNELS_BACKEND")


def refused(forced: str | None, reason: str) -> RuntimeError:
    return RuntimeError(
        f"the forced back end {forced!r} cannot serve this call: {reason}. "
        "Unset QKERNELS_BACKEND, or leave use_backend(), to let qkernels choose"
    )


@lru_cache(maxsize=1024)
def _backend_for(problem: Problem, forced: str | None) -> ModuleType:
    backend = _module(forced or _BY_DEVICE.get(problem.device.type, "torch"))
    missing = backend.unavailable()
    reason = missing or backend.refusal(problem)
    if reason and forced:
        raise refused(forced, reason)
    if missing:
        say_once(f"qkernels runs {problem.device.type.upper()} calls on plain PyTorch: {missing}")
    return _module("torch") if reason else backend


@lru_cache(maxsize=1024)
def choose_plan(problem: Problem, forced: str | None) -> Plan:
    return _backend_for(problem, forced).plan(problem, bool(forced))


def choose_block_plan(block: Block, forced: str | None) -> BlockPlan | None:
    return _backend_for(block.problem, forced).block_plan(block, bool(forced))


def observed(plan: Plan) -> Plan:
    """The plan, reporting to `record` if that is active."""
    return recording.RecordingPlan(plan) if recording.logs else plan
