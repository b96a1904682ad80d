"""Fused quaternion convolutions for PyTorch.

Names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import functional as functional
    from . import reference as reference
    from .backends import record as record
    from .backends import use_backend as use_backend
    from .nn import *  # noqa: F403

_SUBMODULES = ("backends", "functional", "models", "nn", "reference")
_FROM_BACKENDS = ("record", "use_backend")


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*_SUBMODULES, *_FROM_BACKENDS, *import_module(".nn", __name__).__all__]
    if name.isidentifier() and not name.startswith("_"):
        # `from . import ops` asks here first, and must not import the layers that import it.
        if find_spec(f".{name}", __name__):
            return import_module(f".{name}", __name__)
        home = import_module(".backends" if name in _FROM_BACKENDS else ".nn", __name__)
        if name in home.__all__:
            globals()[name] = getattr(home, name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
