"""Reads what a module's `forward` does from its bytecode, since `convert` has no input to run it on."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

_CHANNEL_MOVES = {"cat", "concat", "concatenate", "chunk", "split", "tensor_split", "channel_shuffle"}
# A quaternion weight answers these as the real one did.
_HARMLESS = {"dtype", "device", "is_cuda", "requires_grad"}


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _forward_code(module: nn.Module) -> list[CodeType]:
    """`forward`, and the methods and properties that it can reach."""
    classes = [cls for cls in type(module).__mro__ if cls not in nn.Module.__mro__]
    codes: list[CodeType] = []
    names = ["forward"]
    for name in names:
        for cls in classes:
            member = vars(cls).get(name)
            function = member.fget if isinstance(member, property) else member
            if callable(function) and inspect.isfunction(function := inspect.unwrap(function)):
                codes += _with_inner(function.__code__)
        names += {used for code in codes for used in code.co_names}.difference(names)
    return codes


def layers_read_by(module: nn.Module) -> Iterator[nn.Module]:
    """The descendants whose `.weight` the module may use itself, in place of calling them."""
    for code in _forward_code(module):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for owner, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            if (step.opname, step.argval) != ("LOAD_ATTR", "weight") or owner.argval == "self":
                continue
            if after.opname == "LOAD_ATTR" and after.argval in _HARMLESS:
                continue
            for path, layer in module.named_modules(remove_duplicate=False):
                first, last = path.partition(".")[0], path.rpartition(".")[2]
                # Behind a local name or an index may be anything under a child that the code mentions.
                if last == owner.argval if owner.opname == "LOAD_ATTR" else first in code.co_names:
                    yield layer


def may_move_channels(module: nn.Module) -> bool:
    """Whether the module joins, splits or shuffles tensors with torch's own functions, on whatever axis."""
    used = {name for code in _forward_code(module) for name in code.co_names}
    return isinstance(module, nn.ChannelShuffle) or ("qkernels" not in used and bool(used & _CHANNEL_MOVES))
