"""Turns stored volumes into a model's input, a batch at a time, on the training device."""

import numpy as np
import torch
from torch import Tensor

from .data import Split

NORMALISATION = "nonzero-zscore"  # what run folders call the rule of `_offset_and_scale`


def _offset_and_scale(volume: np.ndarray) -> tuple[float, float]:
    """A z-score of the non-zero voxels. That would blank a mask, so equal voxels become 1 instead."""
    foreground = volume[volume != 0]
    if not foreground.size:
        return 0.0, 1.0
    if foreground.min() == foreground.max():
        return 0.0, 1 / float(foreground[0])
    return float(foreground.mean(dtype=np.float64)), 1 / float(foreground.std(dtype=np.float64))


class Batches:
    """A split on a device. No method waits for the device, so a CUDA graph can hold them."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self.volumes = torch.as_tensor(split.volumes, device=device).contiguous()
        self.labels = torch.as_tensor(split.labels, device=device)
        statistics = [_offset_and_scale(volume) for volume in split.volumes]
        self.statistics = torch.tensor(statistics, dtype=torch.float32, device=device)

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, indices: Tensor, mirror: bool = False, shift: int = 0) -> Tensor:
        """`(N, 1, D, H, W)` in float32, each volume randomly mirrored and moved by up to `shift` voxels."""
        stored = self._moved(indices, mirror, shift) if mirror or shift else self.volumes[indices]
        offset, scale = self.statistics[indices].T[..., None, None, None]
        return stored.float().sub_(offset).mul_(scale).masked_fill_(stored == 0, 0).unsqueeze(1)

    def _moved(self, indices: Tensor, mirror: bool, shift: int) -> Tensor:
        count, device, (_, depth, height, width) = len(indices), indices.device, self.volumes.shape

        def sources(edge: int) -> Tensor:
            """(N, edge): where each voxel along one axis comes from. A move repeats the border."""
            moves = torch.randint(-shift, shift + 1, (count, 1), device=device)
            places = (torch.arange(edge, device=device) + moves).clamp_(0, edge - 1)
            if not mirror:
                return places
            return torch.where(torch.rand(count, 1, device=device) < 0.5, edge - 1 - places, places)

        slices = indices[:, None] * depth + sources(depth)
        rows = slices[:, :, None] * height + sources(height)[:, None, :]
        picked = (
            self.volumes.view(-1, width).index_select(0, rows.flatten()).view(count, depth, height, width)
        )
        return picked.gather(3, sources(width)[:, None, None, :].expand_as(picked))
