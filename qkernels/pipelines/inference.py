"""From prepared volumes to class probabilities. Scoring, `predict` and `export` all use this one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .errors import PipelineError

NORMALISATION = "nonzero-zscore"  # what run folders call the rule of `centre_and_spread`
View = Sequence[int]  # the axes 1, 2 and 3 in their new order; a minus sign reverses one
AS_STORED: View = (1, 2, 3)
_SPACE = (-3, -2, -1)


def _total(volumes: Tensor) -> Tensor:
    """Axis by axis, which keeps float32 sums accurate in any runtime."""
    return volumes.sum(-3, keepdim=True).sum(-2, keepdim=True).sum(-1, keepdim=True)


def centre_and_spread(volumes: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and deviation of the non-zero voxels of each of `(..., D, H, W)`, as `(..., 1, 1, 1)`.

    A z-score would blank a mask, so voxels that are all equal get what turns them into 1.
    """
    highest, lowest = volumes.amax(_SPACE, keepdim=True), volumes.amin(_SPACE, keepdim=True)
    peak = torch.where(highest >= -lowest, highest, lowest)
    peak = torch.where(peak == 0, 1.0, peak)
    # In units of the peak no square overflows, and equal voxels have a deviation of exactly zero.
    relative, inside = volumes / peak, volumes.sign().abs()
    count = _total(inside).clamp(min=1)
    mean = _total(relative) / count
    deviation = (_total(((relative - mean) * inside).square()) / count).sqrt()
    flat = deviation == 0
    return torch.where(flat, 0.0, mean * peak), torch.where(flat, peak, deviation * peak.abs())


def normalise_(volumes: Tensor, centre: Tensor | None, spread: Tensor) -> Tensor:
    """In place. Zero voxels stay zero. None stands for centres that are all zero."""
    if centre is not None:
        volumes.addcmul_(volumes.sign().abs_(), -centre)
    return volumes.div_(spread)


def seen_as(volumes: Tensor, view: View) -> Tensor:
    """`(N, 1, D, H, W)`, turned and mirrored."""
    turned = volumes.permute(0, 1, *(abs(axis) + 1 for axis in view))
    reversed_axes = [place for place, axis in enumerate(view, 2) if axis < 0]
    return turned.flip(reversed_axes) if reversed_axes else turned


class Probabilities(nn.Module):
    """Maps prepared volumes `(N, 1, D, H, W)` of any type to probabilities `(N, classes)`.

    It normalises each volume and averages over its `views`, which reach the model as one batch.
    The default float64 keeps confident predictions apart.
    """

    def __init__(
        self, model: nn.Module, views: Sequence[View] = (AS_STORED,), dtype: torch.dtype = torch.float64
    ) -> None:
        super().__init__()
        self.model, self.views, self.dtype = model, [tuple(view) for view in views], dtype
        self.eval()

    @classmethod
    def of_run(
        cls, description: dict[str, Any], model: nn.Module, dtype: torch.dtype = torch.float64
    ) -> "Probabilities":
        """As a run folder's `run.json` says."""
        rule = description["preprocessing"]["normalisation"]
        if rule != NORMALISATION:
            raise PipelineError(
                f"the run's normalisation is {rule!r}, not {NORMALISATION!r}: upgrade qkernels"
            )
        return cls(model, description.get("views", [AS_STORED]), dtype)

    def forward(self, volumes: Tensor) -> Tensor:
        volumes = volumes.to(torch.float32, copy=True)
        inputs = normalise_(volumes, *centre_and_spread(volumes))
        logits = self.model(torch.cat([seen_as(inputs, view) for view in self.views]).contiguous())
        return logits.to(self.dtype).softmax(1).unflatten(0, (len(self.views), -1)).mean(0)
