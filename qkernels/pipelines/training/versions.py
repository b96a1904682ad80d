"""The releases in use."""

import platform
from importlib import metadata

import numpy as np
import torch


def current() -> dict[str, str | None]:
    try:
        own = metadata.version("qkernels")
    except metadata.PackageNotFoundError:  # a source folder that was never installed
        own = None
    libraries = {"torch": str(torch.__version__), "numpy": np.__version__}
    return {"qkernels": own, **libraries, "python": platform.python_version()}
