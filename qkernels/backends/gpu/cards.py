"""What tile rules need to know of a GPU."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    processors: int
    shared_memory: int  # bytes that one program may use

    @staticmethod
    @cache
    def of(device: torch.device) -> "Card":
        if device.type != "cuda":  # the interpreter
            return H100
        p = torch.cuda.get_device_properties(device)
        shared = p.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return Card(p.name, 10 * p.major + p.minor, p.multi_processor_count, shared)


# For compiling without a GPU. The limits are from the CUDA C++ Programming Guide.
A100 = Card("A100", 80, 108, 163 * 1024)
L4 = Card("L4", 89, 58, 99 * 1024)
H100 = Card("H100", 90, 132, 227 * 1024)
