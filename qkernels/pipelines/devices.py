"""Chooses the training device and its arithmetic."""

import platform

import torch

from .errors import PipelineError


def prepare(name: str | None = None) -> torch.device:
    """The named device, or a GPU if there is one. A GPU is made current, with `cudnn.benchmark` on."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    gpus = (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )
    usable = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in usable:
        raise PipelineError(f"device {name!r} is not available: use {' or '.join(usable)}")
    if name != "cuda":
        torch.cuda.set_device(name)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", torch.cuda.current_device())


def precision(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that has it in hardware."""
    fast = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if fast else torch.float32


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        threads = torch.get_num_threads()
        hardware = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    return f"{hardware}, {str(precision(device)).removeprefix('torch.')}"
