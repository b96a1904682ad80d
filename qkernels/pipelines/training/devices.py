"""Chooses the training device and its arithmetic."""

import os
import platform

import torch

from ..errors import PipelineError
from . import team


def prepare(name: str | None = None) -> torch.device:
    """The named device, or a GPU if there is one. A GPU is made current, with `cudnn.benchmark` on.

    Under torchrun, each process on a machine takes the GPU of its own number.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    gpus = (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )
    usable = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in usable:
        raise PipelineError(f"device {name!r} is not available: use {' or '.join(usable)}")
    if team.launched():
        own = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
        if name not in ("cuda", own) or own not in gpus:
            raise PipelineError(
                f"this process of torchrun needs {own}, but the device is {name!r} and the machine has "
                f"{', '.join(gpus)}: use --device cuda with one process for each GPU, or --device cpu"
            )
        name = own
    if name != "cuda":
        torch.cuda.set_device(name)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", torch.cuda.current_device())


def precision(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that has it in hardware."""
    fast = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if fast else torch.float32


def autocast(device: torch.device, allowed: bool = True) -> torch.autocast:
    # Cached casts of the weights would not be redone when a graph is replayed.
    enabled = allowed and precision(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        threads = torch.get_num_threads()
        hardware = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    return f"{hardware}, {str(precision(device)).removeprefix('torch.')}"
