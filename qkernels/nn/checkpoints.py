"""Loads the checkpoints of libraries whose layers keep `r_weight`, `i_weight`, `j_weight` and `k_weight`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import reference
from .batchnorm import QBatchNorm2d
from .linear import QLinear
from .weighted import WeightedLayer

_PARTS = ("r_weight", "i_weight", "j_weight", "k_weight")
_SOURCES = ("parcollet", "speechbrain", "htorch", "quaternion-neural-networks")


def _conjugate(parts: list[Tensor]) -> list[Tensor]:
    return [parts[0], *(-part for part in parts[1:])]


def _right_product_matrix(parts: list[Tensor]) -> Tensor:
    """The real weight that computes `x ⊗ w`, which is `conj(conj(w) ⊗ conj(x))`, from parts of (in, out)."""
    weight = torch.cat(_conjugate(parts), 1).T
    basis = torch.eye(4 * weight.shape[1], dtype=weight.dtype, device=weight.device)
    images = reference.qlinear(torch.cat(_conjugate([*basis.chunk(4)])), weight, product="hamilton")
    return torch.cat(_conjugate([*images.T.chunk(4)]))


def _weight(name: str, layer: nn.Module, parts: list[Tensor], source: str) -> Tensor:
    if source == "quaternion-neural-networks" and parts[0].dim() == 2:
        if isinstance(layer, nn.Linear):
            return _right_product_matrix(parts)
        raise ValueError(
            f"{name} is a {type(layer).__name__}, but this library's QuaternionLinear computes "
            "input ⊗ weight: use an nn.Linear there, or source='parcollet' if it was QuaternionLinearAutograd"
        )
    if not isinstance(layer, WeightedLayer):
        raise ValueError(
            f"{name} is a {type(layer).__name__}, but the checkpoint has a quaternion weight for it: "
            "use a qkernels layer there"
        )
    if layer.product != "hamilton":
        raise ValueError(
            f"{name} has product={layer.product!r}, but these weights were trained with the Hamilton "
            "product: build it with product='hamilton'"
        )
    if getattr(layer, "groups", 1) != 1:
        raise ValueError(
            f"{name} has groups={layer.groups}, but other libraries' groups cut across a quaternion's parts, "
            "so its outputs would differ: keep the original layer there, or train this one afresh"
        )
    if source == "htorch" or isinstance(layer, QLinear):
        parts = [part.transpose(0, 1) for part in parts]
    # Their transposed layers hand the forward block matrix to conv_transpose, which conjugates the weight.
    return torch.cat(_conjugate(parts) if getattr(layer, "transposed", False) else parts)


def _import_layer(name: str, prefix: str, layer: nn.Module, state: dict[str, Any], source: str) -> None:
    if missing := [prefix + part for part in _PARTS if prefix + part not in state]:
        raise ValueError(f"the checkpoint lacks {', '.join(missing)}, but a weight needs all four parts")
    if prefix + "zero_kernel" in state:
        raise ValueError(f"{name} was saved by a rotation (spinor) layer: keep the original layer there")
    state[prefix + "weight"] = _weight(name, layer, [state.pop(prefix + part) for part in _PARTS], source)
    state.pop(prefix + "scale_param", None)  # only rotation layers use it
    if prefix + "b" in state:  # SpeechBrain's linear layer
        state[prefix + "bias"] = state.pop(prefix + "b")


def _import_norm(name: str, prefix: str, norm: QBatchNorm2d, state: dict[str, Any]) -> None:
    """quaternion-neural-networks' batch norm is our "variance" mode, with its tensors shaped to broadcast."""
    if norm.mode != "variance":
        raise ValueError(
            f"{name} has mode={norm.mode!r}, but was saved with one variance per quaternion: "
            "build it with mode='variance'"
        )
    state[prefix + "running_cov"] = state.pop(prefix + "running_var")
    for key in ("weight", "bias", "running_mean", "running_cov"):
        if prefix + key in state:
            state[prefix + key] = state[prefix + key].flatten()


def import_checkpoint(
    model: nn.Module, state_dict: Mapping[str, Any], source: str, *, strict: bool = True
) -> Any:
    """`model.load_state_dict` for a checkpoint of Parcollet-style layers, so that the outputs are the same.

    `model` has the original's module names, with qkernels layers of `product="hamilton"`.

    Args:
        source: "parcollet", "speechbrain", "htorch" or "quaternion-neural-networks". It has no default,
            since the same names and shapes mean different things in each.
    """
    if source not in _SOURCES:
        raise ValueError(f"source={source!r} is unknown: use {' or '.join(map(repr, _SOURCES))}")
    state = dict(state_dict)
    for path, module in model.named_modules(remove_duplicate=False):
        name, prefix = (repr(path), f"{path}.") if path else ("the model", "")
        if prefix + _PARTS[0] in state and not hasattr(module, _PARTS[0]):
            _import_layer(name, prefix, module, state, source)
        elif isinstance(module, QBatchNorm2d) and getattr(state.get(prefix + "running_var"), "ndim", 1) == 5:
            _import_norm(name, prefix, module, state)
    return model.load_state_dict(state, strict)
