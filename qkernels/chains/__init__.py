"""Runs consecutive fused blocks as one autograd node, so that only their activations are stored."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import backends
from . import eager
from .eager import Origin
from .layout import Operands, Step

__all__ = ["Operands", "Origin", "Step", "run"]


def _has_fixed_images(x: Tensor) -> bool:
    """What a block stores has the back end's own shape, which a compiler can scale only by the batch."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # loads SymPy, which is slow

    return all([has_static_value(size) for size in x.shape[2:]])


def run(
    x: Tensor, steps: Sequence[Step], operands: Sequence[Operands], origin: Origin | None
) -> Tensor | None:
    """The last block's output, or None if a block needs its separate modules."""
    forced = backends.forced_backend()  # compiled code is compiled again when this changes
    if not is_dynamo_compiling():
        return eager.run(x, steps, operands, forced, origin)
    from .compiled import opaque_run  # Dynamo really runs an import that it meets

    plain = all(
        [type(t) in (Tensor, nn.Parameter) for o in ([x], *operands) for t in o if isinstance(t, Tensor)]
    )
    if not (plain and _has_fixed_images(x)):
        return None
    return opaque_run(x, [tuple(step) for step in steps], [tuple(o) for o in operands], forced)
