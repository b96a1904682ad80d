"""A finished autoencoder run, working in its scans' own units."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models import CAE3D
from .. import run_folder
from ..reading import scans
from ..training import devices

TASK = "autoencoder"


def on_grid(path: str | Path, shape: Sequence[int], affine: np.ndarray) -> np.ndarray:
    """The scan's voxels at the grid's places, by its header, in the file's units."""
    return scans.resample(scans.read(path), shape, affine).voxels


class Autoencoder:
    """Goes a scan at a time, so that memory is flat and no result depends on its batch."""

    def __init__(self, run: run_folder.Run, device: torch.device) -> None:
        self.description, self.device = run.description, device
        self.model: Any = run.model.to(device)
        grid = run.description["preprocessing"]
        self.shape: tuple[int, ...] = tuple(grid["shape"])
        self.affine: np.ndarray = np.array(grid["affine"], float)
        self.scale: float = grid["scale"]  # the intensity that is 1 to the model
        if isinstance(self.model, CAE3D):
            self._code_shape = (1, *(edge >> self.model.depth for edge in self.shape))
        else:
            self._code_shape = (run.description["model"]["arguments"]["code_size"],)
        self.code_size = int(np.prod(self._code_shape))

    def read(self, path: str | Path) -> np.ndarray:
        return on_grid(path, self.shape, self.affine)

    def encode(self, volumes: np.ndarray) -> np.ndarray:
        """`(N, D, H, W)` on the run's grid to `(N, code_size)`."""
        return self._each(
            lambda x: self.model.encode(x / self.scale), volumes, (1, *self.shape), (self.code_size,)
        )

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """`(N, code_size)` to `(N, D, H, W)`."""
        return self._each(lambda z: self.model.decode(z) * self.scale, codes, self._code_shape, self.shape)

    @torch.no_grad()
    def _each(
        self,
        function: Callable[[Tensor], Tensor],
        rows: np.ndarray,
        given: Sequence[int],
        result: Sequence[int],
    ) -> np.ndarray:
        results = np.empty((len(rows), *result), np.float32)
        for number, row in enumerate(rows):
            one = torch.from_numpy(np.array(row, np.float32, order="C")).view(1, *given)
            results[number] = function(one.to(self.device)).reshape(tuple(result)).cpu().numpy()
        return results


def load(folder: str | Path, device: str | None = None) -> Autoencoder:
    run, where = run_folder.load(folder, TASK), devices.prepare(device)
    with run_folder.damage_named(Path(folder)):
        return Autoencoder(run, where)
