"""Swaps a model's real convolution and linear layers for quaternion ones."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..arguments import check_product, is_channels_last
from .conv import QConv1d, QConv2d, QConv3d, QConvTranspose1d, QConvTranspose2d, QConvTranspose3d
from .inspection import layers_read_by, may_move_channels
from .linear import QLinear

_COUNTERPARTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Conv1d: QConv1d,
    nn.Conv2d: QConv2d,
    nn.Conv3d: QConv3d,
    nn.ConvTranspose1d: QConvTranspose1d,
    nn.ConvTranspose2d: QConvTranspose2d,
    nn.ConvTranspose3d: QConvTranspose3d,
    nn.Linear: QLinear,
}
_CONVOLUTION = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def _arguments(layer: nn.Module) -> dict[str, Any]:
    names: tuple[str, ...] = ("in_features", "out_features")
    if not isinstance(layer, nn.Linear):
        names = (*_CONVOLUTION, "output_padding" if layer.transposed else "padding_mode")
    return {name: getattr(layer, name) for name in names}


def _obstacle(layer: Any) -> str | None:
    """Why this layer cannot be swapped, whatever surrounds it."""
    if type(layer) not in _COUNTERPARTS:
        return f"{type(layer).__name__} is a subclass, which may do more than the stock layer"
    if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "hooks or a replaced forward would be lost"
    if extra := {*layer._buffers, *layer._parameters, *layer._modules} - {"weight", "bias"}:
        return f"its {', '.join(sorted(extra))} would be lost"
    if not layer.weight.is_floating_point():
        return f"the weight is {layer.weight.dtype}, not real floating point"
    if not layer.weight.requires_grad:
        return "the weight is frozen, so a new one would never train"
    inputs, outputs, *_ = _arguments(layer).values()
    groups = getattr(layer, "groups", 1)
    if groups == inputs > 1:
        return "depthwise, so a group holds less than one quaternion"
    if any(count % (4 * groups) or not count for count in (inputs, outputs)):
        return f"{inputs} to {outputs} channels, which must be multiples of {4 * groups}"
    return None


def _obstacles(model: nn.Module, layers: Iterable[nn.Module], skip: Iterable[str]) -> dict[nn.Module, str]:
    found = {layer: "named in skip" for name in skip for layer in model.get_submodule(name).modules()}
    owners = defaultdict(list)
    for module in model.modules():
        for layer in layers_read_by(module):
            found.setdefault(layer, f"{type(module).__name__} reads the weight directly")
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(module)
    for layer in layers:
        if reason := _obstacle(layer):
            found.setdefault(layer, reason)

    def kind(module: nn.Module) -> object:
        return type(module), getattr(module, "groups", 1), module in found

    # A layer that stays may hold back another one that it is tied to, and so on.
    while tied := [
        module
        for sharing in owners.values()
        for module in sharing
        if module not in found and len({kind(other) for other in sharing}) > 1
    ]:
        found.update(dict.fromkeys(tied, "a parameter is tied to a module that stays real"))
    return found


def _counterpart(layer: Any, product: str, copies: dict[int, Any]) -> nn.Module:
    weight = layer.weight
    placement = {"device": weight.device, "dtype": weight.dtype}
    new: Any = _COUNTERPARTS[type(layer)](
        **_arguments(layer), bias=layer.bias is not None, **placement, product=product
    )
    if is_channels_last(weight):
        new.to(memory_format=torch.channels_last if weight.dim() == 4 else torch.channels_last_3d)
    for name, old in layer.named_parameters(recurse=False):
        setattr(new, name, copies.setdefault(id(old), getattr(new, name).requires_grad_(old.requires_grad)))
    for name in vars(layer).keys() - vars(new).keys():  # such as a user's marks for weight decay
        if name != "_reversed_padding_repeated_twice":
            setattr(new, name, getattr(layer, name))
    return new.train(layer.training)


def _report(model: nn.Module, names: dict[nn.Module, str], obstacles: dict[nn.Module, str]) -> str:
    left = defaultdict(list)
    for layer, name in names.items():
        if layer in obstacles:
            left[obstacles[layer]].append(name or "the model itself")
    swapped = sum(layer not in obstacles for layer in names)
    lines = [f"qkernels.convert swapped {swapped} of {len(names)} convolution and linear layers."]
    if swapped:
        lines[0] += " They start from new weights: train the model that it returned."
        lines[0] += " If code outside the model reads a swapped layer's weight, name that layer in skip=."
    lines += [f"Left {', '.join(layers)}: {reason}." for reason, layers in left.items()]
    movers = sorted({type(module).__name__ for module in model.modules() if may_move_channels(module)})
    if swapped and movers:
        lines.append(
            f"Tensors are joined, split or shuffled in {', '.join(movers)}. On the channel axis that mixes "
            "up the r, i, j and k parts: use qkernels.cat, chunk and channel_shuffle there."
        )
    return "\n".join(lines)


def convert(model: nn.Module, product: str = "separable", *, skip: Iterable[str] = ()) -> nn.Module:
    """A copy of `model` with quaternion layers in place of its eligible convolution and linear layers.

    The new layers have new weights, and the device, dtype and mode of those they replace. A warning lists
    the layers that stayed real, and why. `model` is not changed.

    Args:
        product: "separable" or "hamilton".
        skip: names of submodules to leave real, with all that they contain.
    """
    check_product(product)
    names: dict[Any, str] = {
        layer: name for name, layer in model.named_modules() if isinstance(layer, tuple(_COUNTERPARTS))
    }
    obstacles = _obstacles(model, names, [skip] if isinstance(skip, str) else skip)
    # deepcopy takes these as already copied, wherever and however often it meets them.
    copies: dict[int, Any] = {}
    for module in model.modules():
        if module in names and module not in obstacles:
            copies[id(module)] = _counterpart(module, product, copies)
        # Pruning, weight norm and feature taps keep computed tensors, which deepcopy refuses.
        computed = [
            value for value in tree_leaves(vars(module)) if isinstance(value, Tensor) and value.grad_fn
        ]
        copies.update({id(value): value.detach().clone() for value in computed})
    converted = copy.deepcopy(model, copies)
    warnings.warn(_report(model, names, obstacles), stacklevel=2)
    return converted
