"""What a code has to beat: the training scans' mean, and PCA of them with their mirror images and warps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import linalg, ndimage
from torch import Tensor

from ...models.cae_fields import along_axes, sample, voxel_indices
from .. import progress
from ..storage import store
from .recipes import CODE_SIZE

_WARPS, _WARP_NODES, _WARP_SIZE = 16, (5, 6, 5), 1.5 / 96  # a displacement's deviation, of the longest edge
_MOST_SAMPLES = 4096  # more scans get fewer warps each
_MOST_PROBES = 40_000  # the voxels on which samples are compared
_RANK_LIMIT = 1e-6  # of the largest variance; below it, a component is rounding error


class Linear(NamedTuple):
    """Works in the units of the volumes that it was fitted to."""

    mean: np.ndarray  # (D, H, W)
    support: np.ndarray  # the flat indices of the voxels that the components cover
    components: np.ndarray  # (code_size, len(support)), orthonormal

    @property
    def code_size(self) -> int:
        return len(self.components)

    def encode(self, volumes: np.ndarray) -> np.ndarray:
        return (volumes - self.mean).reshape(len(volumes), -1)[:, self.support] @ self.components.T

    def decode(self, codes: np.ndarray) -> np.ndarray:
        volumes = np.repeat(self.mean[None], len(codes), 0)
        volumes.reshape(len(codes), -1)[:, self.support] += codes @ self.components
        return volumes


def _each(volumes: np.ndarray, chosen: np.ndarray) -> Iterator[Tensor]:
    stored = store.Store(volumes, torch.device("cpu"))
    return (stored[number][0].float() for number in torch.tensor(chosen).split(1))


def fit_mean(volumes: np.ndarray, chosen: np.ndarray) -> Linear:
    """A code of no numbers, for the volumes at the `chosen` places."""
    total = sum(_each(volumes, chosen), torch.zeros(volumes.shape[1:], dtype=torch.float64))
    mean = (total / len(chosen)).float().numpy()
    return Linear(mean, np.zeros(0, int), np.zeros((0, 0), np.float32))


def fit_pca(volumes: np.ndarray, components: int = CODE_SIZE, chosen: np.ndarray | None = None) -> Linear:
    """Of `(N, D, H, W)` in RAS order, or the `chosen` ones. Very few scans give fewer components.

    The samples are never all in memory. One pass over a subset of the voxels finds how they combine into
    components, and a second makes those combinations at every voxel.
    """
    chosen = np.arange(len(volumes)) if chosen is None else chosen
    mean, generator = fit_mean(volumes, chosen).mean, torch.Generator().manual_seed(0)
    tissue = np.maximum(mean, mean[::-1]) > mean.max() / 1000
    support = torch.from_numpy(np.flatnonzero(ndimage.binary_dilation(tissue)))
    probes = support[torch.randperm(len(support), generator=generator)[:_MOST_PROBES]].sort().values
    scans = chosen[torch.randperm(len(chosen), generator=generator)[: _MOST_SAMPLES // 2].numpy()]
    warps = min(_WARPS, _MOST_SAMPLES // (2 * len(scans)) - 1)
    moves = torch.randn(len(scans), 2, 1 + warps, 3, *_WARP_NODES, generator=generator)
    moves[:, :, 0] = 0
    moves *= _WARP_SIZE * max(mean.shape)
    count = moves.shape[:3].numel()
    progress.say(f"Fitting PCA to {count} mirrored and warped scans")

    def samples(voxels: Tensor) -> Iterator[tuple[slice, Tensor]]:
        places, start = voxel_indices(mean.shape).flatten(1)[:, voxels], 0
        stretch = [
            F.interpolate(torch.eye(nodes)[None], edge, mode="linear", align_corners=True)[0].T
            for nodes, edge in zip(_WARP_NODES, mean.shape, strict=True)
        ]
        with progress.bar("Fitting PCA", len(scans)) as advance:
            for volume, own in zip(_each(volumes, scans), moves, strict=True):
                for side, fields in zip((volume, volume.flip(0)), own, strict=True):
                    moved = (
                        along_axes(field, stretch).flatten(1).index_select(1, voxels) for field in fields
                    )
                    rows = [sample(side, (places + move).view(1, 3, 1, 1, -1)).flatten() for move in moved]
                    yield slice(start, start := start + len(rows)), torch.stack(rows)
                advance()

    probed = torch.empty(count, len(probes))
    for place, rows in samples(probes):
        probed[place] = rows
    probed -= probed.mean(0)
    leading = [max(count - components, 0), count - 1]
    variances, axes = linalg.eigh((probed @ probed.T).numpy(), subset_by_index=leading)
    del probed
    mixes = torch.tensor(axes[:, variances > _RANK_LIMIT * variances[-1]]).flip(1).T
    # The last row gives the samples' mean, and the others sum to zero, so they need no centring.
    mixes = torch.cat([mixes - mixes.mean(1, keepdim=True), torch.full((1, count), 1 / count)])
    made = torch.zeros(len(mixes), len(support))
    for place, rows in samples(support):
        made.addmm_(mixes[:, place], rows)
    mean.flat[support.numpy()] = made[-1].numpy()
    return Linear(mean, support.numpy(), torch.linalg.qr(made[:-1].T).Q.T.numpy())
