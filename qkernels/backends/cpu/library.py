"""Loads the compiled module, and chooses among its instruction sets."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

_VARIABLE = "QKERNELS_CPU_ISA"
_forced: list[str] = []


@cache
def module() -> ModuleType:
    compiled = import_module("_qkernels_cpu")
    # A look-up through PyTorch's library finds the OpenMP runtime that it was linked with, if any.
    with suppress(OSError, AttributeError):
        compiled.use_openmp(ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value)
    return compiled


@cache
def unavailable() -> str | None:
    try:
        module()
    except ImportError as error:
        return (
            f"its C++ kernels did not load ({error}); "
            "install a C++ compiler, then reinstall qkernels with --no-cache"
        )
    return None


@cache
def instruction_sets() -> dict[str, Any]:
    """The kernels that this processor can run, by name, widest first."""
    return dict(module().instruction_sets())


def _checked(name: str, origin: str) -> str:
    if name not in instruction_sets():
        usable = ", ".join(map(repr, instruction_sets()))
        raise ValueError(f"{origin}={name!r} is no instruction set of this processor: use one of {usable}")
    return name


@cache
def _default() -> str:
    return _checked(os.environ.get(_VARIABLE) or next(iter(instruction_sets())), _VARIABLE)


def instruction_set() -> str:
    """The set in use: "avx512", "avx2" or "baseline". `QKERNELS_CPU_ISA` chooses one at start-up."""
    return _forced[-1] if _forced else _default()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Forces one of `instruction_sets()` in the whole process."""
    _forced.append(_checked(name, "name"))
    try:
        yield
    finally:
        _forced.pop()
