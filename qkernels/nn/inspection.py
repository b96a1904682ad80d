"""Reads what a module's `forward` does from its bytecode, since `convert` has no input to run it on."""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

Steps = list[dis.Instruction]

_CHANNEL_MOVES = {"cat", "concat", "concatenate", "chunk", "split", "tensor_split", "channel_shuffle"}
# A quaternion weight answers these as the real one did.
_HARMLESS = {"dtype", "device", "is_cuda", "requires_grad"}
# Their functions take tensors, or treat all modules alike.
_LIBRARIES = {"torch", "numpy", "qkernels", *sys.stdlib_module_names}


@lru_cache(maxsize=4096)
def _steps(code: CodeType) -> Steps:
    """A function's instructions, then those of its comprehensions and closures."""
    inner = [
        step for constant in code.co_consts if isinstance(constant, CodeType) for step in _steps(constant)
    ]
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"] + inner


def _names(steps: Steps) -> set[str]:
    """The attributes and globals that are mentioned."""
    return {step.argval for step in steps if step.opcode in dis.hasname}


def _values(steps: Steps) -> set[str]:
    """The attributes that are used whole, and so may be handed on: not called, and not looked into."""
    return {
        step.argval
        for step, after in pairwise(steps)
        if step.opname == "LOAD_ATTR"
        and "NULL" not in step.argrepr  # how Python 3.12 marks a call, which was LOAD_METHOD before
        and after.opname not in ("LOAD_ATTR", "LOAD_METHOD")
    }


def _function(value: Any) -> FunctionType | None:
    for kind, inner in ((property, "fget"), (partial, "func"), (MethodType, "__func__")):
        if isinstance(value, kind):
            return _function(getattr(value, inner))
    if isinstance(value, FunctionType | staticmethod | classmethod):
        value = inspect.unwrap(value)  # type: ignore[arg-type]
    return value if isinstance(value, FunctionType) else None


def _forward_methods(module: nn.Module) -> list[FunctionType]:
    """`forward`, and the methods and properties that it can reach."""
    classes = [cls for cls in type(module).__mro__ if cls not in nn.Module.__mro__]
    names, methods = ["forward"], []
    for name in names:
        for cls in classes:
            if function := _function(vars(cls).get(name)):
                methods.append(function)
                names += _names(_steps(function.__code__)).difference(names)
    return methods


def _named_by(function: FunctionType, module: nn.Module) -> Iterator[Any]:
    """What its globals, its closure and the module's attributes stand for, also behind dots."""
    names = _names(_steps(function.__code__))
    found = [space[name] for space in (function.__globals__, vars(module)) for name in names & space.keys()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            found.append(cell.cell_contents)
    seen = set()
    for value in found:
        if not isinstance(value, ModuleType | type):
            yield value
        elif id(value) not in seen and not _is_library(
            value.__module__ if isinstance(value, type) else value.__name__
        ):
            seen.add(id(value))
            found += [vars(value)[name] for name in {*names, "forward"} & vars(value).keys()]


def _is_library(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARIES


def _helpers(module: nn.Module, methods: list[FunctionType]) -> list[FunctionType]:
    """The other functions that the methods can reach, and the module's forward hooks."""
    hooks = [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        vars(module).get("forward"),
    ]
    found = [*methods, *filter(None, map(_function, hooks))]
    for function in found:
        for other in filter(None, map(_function, _named_by(function, module))):
            if other not in found and not _is_library(other.__module__):
                found.append(other)
    return found[len(methods) :]


def _weight_owners(steps: Steps) -> Iterator[str | None]:
    """For each use of a `.weight`, the attribute before it, or None after a local name or an index."""
    for owner, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        # From Python 3.13, one instruction may load two local names.
        name = owner.argval[-1] if owner.opname.count("FAST") == 2 else owner.argval
        reads = (step.opname, step.argval) == ("LOAD_ATTR", "weight") and name != "self"
        if reads and not (after.opname == "LOAD_ATTR" and after.argval in _HARMLESS):
            yield owner.argval if owner.opname == "LOAD_ATTR" else None


def layers_read_by(module: nn.Module) -> Iterator[nn.Module]:
    """The descendants whose `.weight` the module may use, or have used, in place of calling them."""
    functions = _forward_methods(module)
    methods = [_steps(function.__code__) for function in functions]
    helpers = [_steps(function.__code__) for function in _helpers(module, functions)]
    handed = {name for steps in methods + helpers for name in _values(steps)}
    by_name = {owner for steps in methods + helpers for owner in _weight_owners(steps)}
    # Behind a local name or an index may be anything under a child that the same method mentions.
    under = {name for steps in methods if None in _weight_owners(steps) for name in _names(steps)}
    children = [
        _steps(function.__code__) for child in module.children() for function in _forward_methods(child)
    ]
    # Elsewhere it may be a layer that is handed on.
    if any(None in _weight_owners(steps) for steps in methods + helpers + children):
        by_name |= handed
    for path, layer in module.named_modules(remove_duplicate=False):
        if path.rpartition(".")[2] in by_name or path.partition(".")[0] in under:
            yield layer


def may_move_channels(module: nn.Module) -> bool:
    """Whether the module joins, splits or shuffles tensors with torch's own functions, on whatever axis."""
    used = {name for function in _forward_methods(module) for name in _names(_steps(function.__code__))}
    return isinstance(module, nn.ChannelShuffle) or ("qkernels" not in used and bool(used & _CHANNEL_MOVES))
