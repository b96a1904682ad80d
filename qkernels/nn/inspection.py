"""Reads what a module's `forward` does from its bytecode, since `convert` has no input to run it on."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

_CHANNEL_MOVES = {"cat", "concat", "concatenate", "chunk", "split", "tensor_split", "channel_shuffle"}
# A quaternion weight answers these as the real one did.
_HARMLESS = {"dtype", "device", "is_cuda", "requires_grad"}


def _steps(code: CodeType) -> list[dis.Instruction]:
    """A function's instructions, then those of its comprehensions and closures."""
    inner = [
        step for constant in code.co_consts if isinstance(constant, CodeType) for step in _steps(constant)
    ]
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"] + inner


def _names(steps: list[dis.Instruction]) -> set[str]:
    """The attributes and globals that are mentioned."""
    return {step.argval for step in steps if step.opcode in dis.hasname}


def _forward_methods(module: nn.Module) -> Iterator[list[dis.Instruction]]:
    """`forward`, and the methods and properties that it can reach."""
    classes = [cls for cls in type(module).__mro__ if cls not in nn.Module.__mro__]
    names = ["forward"]
    for name in names:
        for cls in classes:
            member = vars(cls).get(name)
            function = member.fget if isinstance(member, property) else member
            if callable(function) and inspect.isfunction(function := inspect.unwrap(function)):
                yield (steps := _steps(function.__code__))
                names += _names(steps).difference(names)


def layers_read_by(module: nn.Module) -> Iterator[nn.Module]:
    """The descendants whose `.weight` the module may use itself, in place of calling them."""
    for steps in _forward_methods(module):
        mentioned = _names(steps)
        for owner, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            if (step.opname, step.argval) != ("LOAD_ATTR", "weight") or owner.argval == "self":
                continue
            if after.opname == "LOAD_ATTR" and after.argval in _HARMLESS:
                continue
            for path, layer in module.named_modules(remove_duplicate=False):
                first, last = path.partition(".")[0], path.rpartition(".")[2]
                # Behind a local name or an index may be anything under a child that the method mentions.
                if last == owner.argval if owner.opname == "LOAD_ATTR" else first in mentioned:
                    yield layer


def may_move_channels(module: nn.Module) -> bool:
    """Whether the module joins, splits or shuffles tensors with torch's own functions, on whatever axis."""
    used = {name for steps in _forward_methods(module) for name in _names(steps)}
    return isinstance(module, nn.ChannelShuffle) or ("qkernels" not in used and bool(used & _CHANNEL_MOVES))
