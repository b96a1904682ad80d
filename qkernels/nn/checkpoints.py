"""Loads the checkpoints of libraries whose layers keep `r_weight`, `i_weight`, `j_weight` and `k_weight`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .batchnorm import QBatchNorm2d
from .linear import QLinear
from .weighted import WeightedLayer

_PARTS = ("r_weight", "i_weight", "j_weight", "k_weight")
# Whether a library's convolutions have their two channel axes the other way round from torch's.
_SWAPS_AXES = {"parcollet": False, "speechbrain": False, "quaternion-neural-networks": False, "htorch": True}


def _check_layer(prefix: str, layer: nn.Module, state: Mapping[str, Any]) -> None:
    name = repr(prefix.removesuffix(".")) if prefix else "the model"
    if not isinstance(layer, WeightedLayer):
        raise ValueError(
            f"{name} is a {type(layer).__name__}, but the checkpoint has a quaternion weight for it: "
            "use a qkernels layer there"
        )
    if missing := [prefix + part for part in _PARTS if prefix + part not in state]:
        raise ValueError(f"the checkpoint lacks {', '.join(missing)}, but a weight needs all four parts")
    if layer.product != "hamilton":
        raise ValueError(
            f"{name} has product={layer.product!r}, but these weights were trained with the Hamilton "
            "product: build it with product='hamilton'"
        )
    if prefix + "zero_kernel" in state:
        raise ValueError(f"{name} was saved by a rotation (spinor) layer, which has no counterpart here")
    if getattr(layer, "groups", 1) != 1:
        raise ValueError(
            f"{name} has groups={layer.groups}, but other libraries' groups cut across a quaternion's parts, "
            "so its outputs would differ: keep the original layer there, or train this one afresh"
        )


def _weight(layer: Any, parts: list[Tensor], swap: bool) -> Tensor:
    if swap or isinstance(layer, QLinear):
        parts = [part.transpose(0, 1) for part in parts]
    # Their transposed layers hand the forward block matrix to conv_transpose, which conjugates the weight.
    if getattr(layer, "transposed", False):
        parts = [parts[0], *(-part for part in parts[1:])]
    return torch.cat(parts)


def _swaps_axes(source: str | None, layers: dict[str, nn.Module], state: Mapping[str, Tensor]) -> bool:
    if source is not None:
        if source not in _SWAPS_AXES:
            raise ValueError(f"source={source!r} is unknown: use {' or '.join(map(repr, _SWAPS_AXES))}")
        return _SWAPS_AXES[source]
    shapes = [
        (layer.get_parameter("weight").shape, state[prefix + _PARTS[0]].shape)
        for prefix, layer in layers.items()
        if not isinstance(layer, QLinear)
    ]
    for ours, saved in shapes:
        if saved[0] != saved[1]:
            return saved[:2] == (ours[1], ours[0] // 4)
    if any(saved[0] > 1 for _, saved in shapes):
        raise ValueError(
            "every convolution has as many inputs as outputs, so the shapes do not show which axis is which: "
            f"name the library with source={' or '.join(map(repr, _SWAPS_AXES))}"
        )
    return False


def _flatten_norm(prefix: str, norm: QBatchNorm2d, state: dict[str, Any]) -> None:
    """quaternion-neural-networks' batch norm is our "variance" mode, with its tensors shaped to broadcast."""
    if norm.mode != "variance":
        raise ValueError(
            f"{prefix.removesuffix('.')!r} has mode={norm.mode!r}, but was saved with one variance per "
            "quaternion: build it with mode='variance'"
        )
    state[prefix + "running_cov"] = state.pop(prefix + "running_var")
    for name in ("weight", "bias", "running_mean", "running_cov"):
        if prefix + name in state:
            state[prefix + name] = state[prefix + name].flatten()


def import_checkpoint(
    model: nn.Module, state_dict: Mapping[str, Any], source: str | None = None, *, strict: bool = True
) -> Any:
    """`model.load_state_dict` for a checkpoint of Parcollet-style layers, so that the outputs are the same.

    `model` has the original's module names, with qkernels layers of `product="hamilton"`.

    Args:
        source: "parcollet", "speechbrain", "quaternion-neural-networks" or "htorch". It is needed only
            where the shapes cannot tell hTorch's layout from the others'.
    """
    state = dict(state_dict)
    modules = {f"{name}." if name else "": m for name, m in model.named_modules(remove_duplicate=False)}
    layers = {
        prefix: module
        for prefix, module in modules.items()
        if prefix + _PARTS[0] in state and not hasattr(module, _PARTS[0])
    }
    for prefix, layer in layers.items():
        _check_layer(prefix, layer, state)
    swap = _swaps_axes(source, layers, state)
    for prefix, layer in layers.items():
        state[prefix + "weight"] = _weight(layer, [state.pop(prefix + part) for part in _PARTS], swap)
        state.pop(prefix + "scale_param", None)  # only rotation layers use it
        if prefix + "b" in state:  # SpeechBrain's linear layer
            state[prefix + "bias"] = state.pop(prefix + "b")
    for prefix, module in modules.items():
        if isinstance(module, QBatchNorm2d) and getattr(state.get(prefix + "running_var"), "ndim", 1) == 5:
            _flatten_norm(prefix, module, state)
    return model.load_state_dict(state, strict)
