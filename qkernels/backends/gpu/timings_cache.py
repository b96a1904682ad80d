"""Keeps measured timings in memory and on disk, one small file per bucket of shapes."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from math import gcd
from pathlib import Path

import torch
import triton

from ...problem import Problem
from .cards import Card
from .launch import SOURCES
from .stopwatch import Timing

_known: dict[str, dict[str, Timing]] = {}


def bucket(problem: Problem, stage: str, precision: str, forms: list[str]) -> str:
    """Calls that share their timings: any batch, and sizes within a factor of two that align alike."""
    p, size = problem, problem.input_shape[2:]
    sizes = [(n - 1).bit_length() for n in size], [gcd(n, 8) for n in size[-1:]]
    layer = (
        p.product.name,
        p.weight_shape,
        p.stride,
        p.padding,
        p.dilation,
        p.groups,
        p.channels_last,
        p.dtype,
    )
    versions = (str(torch.__version__), torch.backends.cudnn.version(), triton.__version__, SOURCES)
    setting = (precision, torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark)
    return repr((Card.of(p.device).name, versions, stage, layer, sizes, setting, forms))


def _path(key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "qkernels", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json")


def load(key: str, forms: list[str]) -> dict[str, Timing] | None:
    """None if there are no timings, or if their file is damaged."""
    if key not in _known:
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads(_path(key).read_bytes())["timings"]
            _known[key] = {name: Timing(*map(float, stored[name])) for name in forms}
    return _known.get(key)


def store(key: str, timings: dict[str, Timing]) -> None:
    """A folder that cannot be written only costs the next process its own timing."""
    _known[key], path = timings, _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".part", delete=False) as file:
            json.dump({"bucket": key, "timings": timings}, file)
        os.replace(file.name, path)
