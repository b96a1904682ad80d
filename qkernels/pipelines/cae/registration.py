"""Fits the template model's fields to each training scan freely, and sharpens the template by them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...models import TemplateAutoencoder
from ...models.cae_fields import along_axes, spline_weights
from ...models.cae_template import FIELDS
from .. import progress

_ROUNDS, _STEPS, _RATE = 2, 16, 0.5
_LEVELS = (1, 2, 4)  # node spacings; a field is the sum of these, so that large moves take few steps
_VOXELS_A_NODE = 7  # the weight of the mean squared error at each node, against these penalties
_ROUGHNESS, _SIZE = (2e-3, 2e-3, 2e-3, 1.2e-2, 1.2e-2), 1e-4  # shading must not stand in for anatomy


def register(model: TemplateAutoencoder, scans: Sequence[int], read: Callable[[int], Tensor]) -> Tensor:
    """Sets the model's template, and returns each scan's fields, `(N, FIELDS, *nodes)`."""
    mean = sum(map(read, scans), torch.zeros_like(model.template)) / len(scans)
    refiners = [
        [
            torch.linalg.pinv(spline) @ spline_weights(len(spline), level * model.spacing).to(spline)
            for spline in model.splines()
        ]
        for level in _LEVELS
    ]
    template, fields = mean, mean.new_zeros(len(scans), *model.mean_fields.shape)
    with progress.bar("Fitting the template to each scan", _ROUNDS * len(scans)) as advance:
        for _ in range(_ROUNDS):
            correction = torch.zeros_like(mean)
            for number, scan in enumerate(scans):
                volume, own = read(scan)[None], fields[number : number + 1]
                own.copy_(_improved(model, template, volume, own, refiners))
                leaf = template.clone().requires_grad_()
                image = model.render(leaf, own)
                correction += torch.autograd.grad(image, leaf, volume - image.detach())[0]
                advance()
            template = template + correction / len(scans)
    # A code aligns a scan less closely than free fields do, so it is served by a softer template.
    model.template.detach().copy_((template + mean) / 2)
    return fields


def _improved(
    model: TemplateAutoencoder, template: Tensor, volume: Tensor, start: Tensor, refiners: list[list[Tensor]]
) -> Tensor:
    levels = [
        start.new_zeros(1, FIELDS, *(m.shape[1] for m in refiner)).requires_grad_() for refiner in refiners
    ]
    # The large epsilon leaves nodes that the image says little about nearly still.
    optimiser = torch.optim.Adam(levels, betas=(0.7, 0.95), eps=2e-2)
    roughness = start.new_tensor(_ROUGHNESS).view(FIELDS, 1, 1, 1)

    def total() -> Tensor:
        return sum(map(along_axes, levels, refiners), start)

    for step in range(_STEPS):
        optimiser.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
        lattice, fields = model.lattices[step % len(model.lattices)], total()
        error = (model.render(template, fields, lattice) - volume[:, *lattice]).square().mean()
        loss = error * _VOXELS_A_NODE * fields[0, 0].numel() + _SIZE * fields.square().sum()
        for axis in (2, 3, 4):
            loss = loss + (roughness * fields.diff(dim=axis).square()).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return total().detach()
