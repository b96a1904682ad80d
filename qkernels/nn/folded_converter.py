"""Folds a `QConverter` into the separable convolution after it, so that its image is never computed.

Each projection and each part's convolution is linear, so their product is one real filter that reads the
volume directly, with an axis as its channels. The zero real part, and the image's gradient, cost nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import Options
from ..dispatch import convolve, is_eager
from ..products import SEPARABLE
from .converter import QConverter
from .stages import Stage


class _Mix(NamedTuple):
    weight: Tensor
    bias: None = None


def can_fold(converter: QConverter, stage: Stage, volumes: Tensor) -> bool:
    size, o, weight = converter.size, stage.options, stage.conv.weight
    fits = volumes.shape[1:] == (1, size, size, size) and weight.shape[1] == size
    alike = (
        converter.weight.dtype == weight.dtype and converter.weight.device == weight.device == volumes.device
    )
    separable = (o.dims, o.product, o.groups) == (2, SEPARABLE.name, 1)
    return fits and alike and separable and is_eager(weight, converter.weight, converter.bias)


def fold(converter: QConverter, stage: Stage, volumes: Tensor) -> tuple[Tensor, Stage]:
    """The four real convolutions' results, and a stage that only mixes them before its pointwise layers."""
    weight, bias, size = stage.conv.weight, stage.conv.bias, converter.size
    real = tuple(stage.options._replace(product="real"))
    channels, kernel = weight.shape[0] // 4, weight.shape[2:]
    with torch.autocast(volumes.device.type, enabled=False):
        taps = weight.flatten(2).unflatten(0, (4, channels))[1:]  # (axis, filter, channel, tap)
        filters = (converter.weight.mT.unsqueeze(1) @ taps).unflatten(3, kernel)
        # The padding stays zero, so near the border the projections' biases reach fewer taps.
        reach = (converter.bias[:, None, None] @ taps).view(3 * channels, 1, *kernel)
        reach = torch.cat([torch.zeros_like(reach[:channels]), reach])
        mix = weight.new_tensor(SEPARABLE.output_mix)
        unmixed = None if bias is None else (mix.T @ bias.view(4, channels) / 4).flatten()
        offsets = convolve(weight.new_ones(1, 1, size, size), reach, unmixed, real)

    cube = volumes.squeeze(1)
    parts = [convolve(cube.movedim(axis + 1, 1), filters[axis], None, real) for axis in range(3)]
    results = torch.cat([torch.zeros_like(parts[0]), *parts], 1).add_(offsets)
    only_mix = _Mix(results.new_ones(4 * channels, 1, 1, 1))
    return results, stage._replace(conv=only_mix, options=Options(2, SEPARABLE.name, groups=channels))
