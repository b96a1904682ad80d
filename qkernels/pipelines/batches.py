"""Turns stored volumes into a model's input, a batch at a time, on the training device."""

import numpy as np
import torch
from torch import Tensor

from .data import Split
from .inference import centre_and_spread, normalise_
from .store import Store


class Batches:
    """A split on a device. No method waits for a GPU that holds the split, so a CUDA graph can hold them."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self.store, self.labels = (
            Store(split.volumes, device),
            torch.tensor(np.asarray(split.labels), device=device),
        )
        each = torch.arange(len(split), device=device).split(1)
        self.statistics = torch.stack([torch.cat(centre_and_spread(self.store[i].float())) for i in each])

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, indices: Tensor, mirror: bool = False, shift: int = 0) -> Tensor:
        """`(N, 1, D, H, W)` in float32, each volume randomly mirrored and moved by up to `shift` voxels."""
        stored = self._moved(indices, mirror, shift) if mirror or shift else self.store[indices]
        return normalise_(stored.float(), *self.statistics[indices].unbind(1)).unsqueeze(1)

    def _moved(self, indices: Tensor, mirror: bool, shift: int) -> Tensor:
        count, device, (_, depth, height, width) = len(indices), indices.device, self.store.volumes.shape

        def sources(edge: int) -> Tensor:
            """(N, edge): where each voxel along one axis comes from. A move repeats the border."""
            moves = torch.randint(-shift, shift + 1, (count, 1), device=device)
            places = (torch.arange(edge, device=device) + moves).clamp_(0, edge - 1)
            if not mirror:
                return places
            return torch.where(torch.rand(count, 1, device=device) < 0.5, edge - 1 - places, places)

        slices = torch.arange(count, device=device)[:, None] * depth + sources(depth)
        rows = slices[:, :, None] * height + sources(height)[:, None, :]
        picked = (
            self.store[indices]
            .view(-1, width)
            .index_select(0, rows.flatten())
            .view(count, depth, height, width)
        )
        return picked.gather(3, sources(width)[:, None, None, :].expand_as(picked))
