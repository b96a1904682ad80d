"""A finished autoencoder run, working in its scans' own units."""

from collections.abc import Callable, Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models import CAE3D
from .. import run_folder
from ..errors import PipelineError
from ..reading import scans
from ..training import devices
from .guard import Guard

TASK = "autoencoder"


class Autoencoder:
    """Goes a scan at a time, so that memory is flat and no result depends on its batch."""

    def __init__(self, folder: str | Path, device: str | None = "cpu") -> None:
        self.folder = Path(expanduser(folder))
        run, self.device = run_folder.load(self.folder, TASK), devices.prepare(device)
        self.description = run.description
        self.model: Any = run.model.to(self.device)
        with run_folder.damage_named(self.folder):
            grid = run.description["preprocessing"]
            self.shape: tuple[int, ...] = tuple(grid["shape"])
            self.affine: np.ndarray = np.array(grid["affine"], float)
            self.scale: float = grid["scale"]  # the intensity that is 1 to the model
            self.guard = Guard(run.description["guard"])
        if isinstance(self.model, CAE3D):
            self._code_shape = (1, *(edge >> self.model.depth for edge in self.shape))
        else:
            self._code_shape = (run.description["model"]["arguments"]["code_size"],)
        self.code_size = int(np.prod(self._code_shape))

    def on_grid(self, path: str | Path) -> np.ndarray:
        """The scan on the run's grid, by its header."""
        return scans.resample(scans.read(Path(expanduser(path))), self.shape, self.affine).voxels

    def read(self, path: str | Path) -> np.ndarray:
        """The same, unless its code would mean nothing."""
        volume = self.on_grid(path)
        self.guard.check(volume, path)
        return volume

    def encode(self, volumes: np.ndarray) -> np.ndarray:
        """`(N, D, H, W)` on the run's grid to `(N, code_size)`."""
        codes = self._each(
            lambda x: self.model.encode(x / self.scale), volumes, (1, *self.shape), (self.code_size,)
        )
        if not np.isfinite(codes).all():
            raise PipelineError(f"the run in {self.folder} gives codes that are not finite: train it again")
        return codes

    def code(self, volume: np.ndarray) -> np.ndarray:
        return self.encode(volume[None])[0]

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
