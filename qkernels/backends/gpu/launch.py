"""Compiles a kernel once and launches it with little work on the host."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .cards import Card

INTERPRETED = triton.knobs.runtime.interpret
ALIGNMENT = 16  # bytes: the widest load
INT32_ROOM = 2**31 - 2**16  # a ragged last tile counts a little past the end
SOURCES = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
).hexdigest()

_MOST_BOUND = 256  # a momentum or a dropout rate may be new in every step
_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}


@dataclass(frozen=True)
class _Constants:
    """A spec whose numbers reach the compiler as `constexpr`, which shapes and unrolled loops need."""

    _spec: Any

    @property
    def cache_key(self) -> str:
        """Triton hashes the kernels, but not the spec's properties that they read."""
        return f"{self._spec} {SOURCES}"

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._spec, name)
        if isinstance(value, tuple):  # read only by constexpr functions
            return value
        return triton.language.constexpr(_Constants(value) if is_dataclass(value) else value)


@lru_cache(maxsize=4096)
def _compile(
    kernel: Any,
    types: tuple,
    aligned: tuple[bool, ...],
    spec: Any,
    warps: int,
    stages: int,
    capability: int,
    device: int,
) -> CompiledKernel:
    """`device` only keeps each card's loaded code apart."""
    signature = dict(zip(kernel.arg_names, (*types, "constexpr"), strict=True))
    hints = {(index,): [["tt.divisibility", ALIGNMENT]] for index, yes in enumerate(aligned) if yes}
    source = ASTSource(kernel, signature, {kernel.arg_names[-1]: _Constants(spec)}, hints)
    return triton.compile(
        source, GPUTarget("cuda", capability, 32), {"num_warps": warps, "num_stages": stages}
    )


@dataclass(frozen=True)
class Launch:
    """A kernel with all its arguments but the tensors, which come first.

    Numbers are never specialised on their value, so only a new spec compiles anything.
    """

    kernel: Any
    programs: int
    dtypes: tuple[torch.dtype, ...]
    numbers: tuple[Any, ...]
    spec: Any
    aligned: tuple[bool, ...]
    warps: int = 4
    stages: int = 1

    def compile(self, capability: int, device: int = 0) -> CompiledKernel:
        """The code that a launch on this architecture runs. Needs no GPU."""

        def kind(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(kind, value))
            return "fp32" if isinstance(value, float) else "i64" if self.spec.wide else "i32"

        types = (*(_POINTERS[dtype] for dtype in self.dtypes), *kind(self.numbers))
        return _compile(
            self.kernel, types, self.aligned, self.spec, self.warps, self.stages, capability, device
        )

    def bind(self, device: torch.device) -> Callable[..., None]:
        """A function of the tensors, that runs on the device's current stream."""
        rest = (*self.numbers, self.spec)
        if INTERPRETED:
            # The last integer may count a loop, which Triton 3.6 cannot do with a tensor on NumPy 2.4.
            if self.kernel.arg_names[-2] in ("steps", "slabs", "tiles"):
                rest = (*rest[:-2], triton.language.constexpr(rest[-2]), self.spec)
            return lambda *tensors: self.kernel[(self.programs,)](*tensors, *rest)
        index, programs, address = device.index, self.programs, Tensor.data_ptr
        current_device, stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        with torch.cuda.device(index):
            code = self.compile(Card.of(device).capability, index)
            run = code.run  # loads the code

        def launch(*tensors: Tensor) -> None:
            if current_device() == index:
                # Triton's own entry points spend half of a launch on hooks and metadata: the Nones skip them.
                where = (programs, 1, 1, stream(index), code.function, code.packed_metadata)
                run(*where, None, None, None, *map(address, tensors), *rest)
            else:
                with torch.cuda.device(index):
                    launch(*tensors)

        return launch


class Launches(dict[Hashable, Any]):
    """Launches that are bound to one device, by whatever tells their calls apart."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def add(self, key: Hashable, *lowered: Any) -> tuple[Any, ...]:
        """Keeps and returns these, with each `Launch` among them bound."""
        if len(self) >= _MOST_BOUND:
            self.clear()
        self[key] = bound = tuple(x.bind(self.device) if isinstance(x, Launch) else x for x in lowered)
        return bound

    def of(self, lower: Callable[..., Any], *arguments: Hashable) -> tuple[Any, ...]:
        """What `lower(*arguments)` returns, bound."""
        key = (lower, *arguments)
        return self.get(key) or self.add(key, *lower(*arguments))
