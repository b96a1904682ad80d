"""Turns stored volumes into a model's input, a batch at a time, on the training device."""

import torch
from torch import Tensor

from ..inference import centre_and_spread, normalise_
from ..storage.data import Split
from ..storage.store import Store

# A CPU takes this many at a time: the temporaries stay in cache, and are reused with no page fault.
_CACHED_VOXELS = 2**20


def moved(volumes: Tensor, mirror: bool, shift: int) -> Tensor:
    """Each of `(N, D, H, W)`, randomly mirrored and moved by up to `shift` voxels. The border is repeated.

    Every row of the result is a run of voxels in a padded, and perhaps reversed, copy. Copying whole runs
    is ten times as fast as gathering voxels.
    """
    (count, depth, height, width), device = volumes.shape, volumes.device
    moves = torch.randint(-shift, shift + 1, (3, count, 1), device=device)
    flips = torch.rand(3, count, 1, device=device) < 0.5 * mirror

    def sources(axis: int, edge: int) -> Tensor:
        places = (torch.arange(edge, device=device) + moves[axis]).clamp_(0, edge - 1)
        return torch.where(flips[axis], edge - 1 - places, places)

    left, right = (volumes[..., end, None].expand(-1, -1, -1, shift) for end in (0, -1))
    voxels, length = torch.cat([left, volumes, right], 3).view(-1), width + 2 * shift
    slices = torch.arange(count, device=device)[:, None] * depth + sources(0, depth)  # (N, D)
    starts = (slices * height * length + shift + moves[2])[:, :, None] + length * sources(1, height)[:, None]
    if mirror:
        voxels = torch.cat([voxels, voxels.flip(0)])
        starts = torch.where(flips[2, ..., None], len(voxels) - width - starts, starts)
    return voxels.unfold(0, width, 1).index_select(0, starts.flatten()).view(volumes.shape)


class Batches:
    """A split on a device. No method waits for a GPU that holds the split, so a CUDA graph can hold them."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self.store, self.labels = Store(split.volumes, device), torch.tensor(split.labels, device=device)
        self.statistics = torch.empty(len(split), 2, 1, 1, 1, device=device)
        for index in torch.arange(len(split), device=device).split(1):
            self.statistics[index] = torch.stack(centre_and_spread(self.store[index].float()), 1)
        self._centred = bool(self.statistics[:, 0].any())  # masks are only scaled
        self._buffer = torch.empty(0)

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, indices: Tensor, mirror: bool = False, shift: int = 0) -> Tensor:
        """`(N, 1, D, H, W)` in float32, `moved` and normalised. The next call may overwrite it."""
        stored = self.store[indices]
        centres, spreads = self.statistics[indices].unbind(1)
        if stored.is_cuda:
            inputs, step = torch.empty_like(stored, dtype=torch.float32), len(stored)
        else:
            # A fresh tensor of this size would cost more in page faults than all the rest.
            if len(self._buffer) < len(stored):
                self._buffer = torch.empty_like(stored, dtype=torch.float32)
            inputs, step = self._buffer[: len(stored)], max(1, _CACHED_VOXELS // stored[0].numel())
        parts = (tensor.split(step) for tensor in (inputs, stored, centres, spreads))
        for part, voxels, centre, spread in zip(*parts, strict=True):
            part.copy_(moved(voxels, mirror, shift) if mirror or shift else voxels)
            normalise_(part, centre if self._centred else None, spread)
        return inputs.unsqueeze(1)
