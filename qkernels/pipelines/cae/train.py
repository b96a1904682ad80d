"""Reconstruction, as a task for the training loop."""

import time
from os.path import expanduser
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import AUTOENCODERS, TemplateAutoencoder
from ...models.cae import BLOCK_LENGTHS
from .. import progress, run_folder
from ..errors import PipelineError
from ..recipes import Optimisation
from ..run_folder import Run
from ..storage import sheets, store
from ..training import devices, resumption
from ..training.attempt import attempt
from ..training.fit import fit
from ..training.task import Task
from . import cohort, measures, modes, recipes, registration
from .cohort import Cohort
from .trained import TASK

_VOXELS_A_NUMBER = 64  # a grid too small for 150 numbers gets fewer
_MOST_REGISTERED = 400  # scans behind the modes, which bounds time and memory; the epochs see every scan


class Reconstruction(Task):
    name = TASK
    capturable = False

    def __init__(self, data: Cohort, recipe: Optimisation, depth: int | None, device: torch.device) -> None:
        self.data, self.recipe, self.device = data, recipe, device
        self.shape = data.volumes.shape[1:]
        self.arguments: dict[str, Any]
        if recipe.name == recipes.PAPER.name:
            self.model_name, self.arguments = "cae3d", {"depth": _depth(self.shape, depth)}
            self.label = f"CAE3D of depth {self.arguments['depth']} on {data.name}"
        else:
            code_size = min(recipes.CODE_SIZE, int(np.prod(self.shape)) // _VOXELS_A_NUMBER)
            self.model_name, self.arguments = "template", {"shape": self.shape, "code_size": code_size}
            self.label = f"the template autoencoder on {data.name}"
            self.autocast = False  # bfloat16 cannot tell neighbouring places apart
        self.train, self.val = (store.Store(data.split(name), device) for name in ("train", "val"))
        self.train_count, self.val_count = len(self.train), len(self.val)

    def describe(self) -> dict[str, Any]:
        data = self.data
        digests = {f"{name}_volumes": store.digest(data.split(name)) for name in ("train", "val")}
        return {
            "model": {"name": self.model_name, "arguments": self.arguments},
            "preprocessing": {"shape": self.shape, "affine": data.affine.tolist(), "scale": data.scale},
            "guard": data.guard,
            "data": {"name": data.name, **digests},
        }

    def build(self) -> nn.Module:
        return AUTOENCODERS[self.model_name](**self.arguments)

    def initialise(self, model: nn.Module) -> None:
        if not isinstance(model, TemplateAutoencoder):
            return
        start, chosen = time.perf_counter(), self.order()[:_MOST_REGISTERED].tolist()
        progress.say(f"Learning the template and its {model.code_size} modes from {len(chosen)} scans")
        fields = registration.register(
            model,
            chosen,
            lambda scan: self._inputs(self.train, torch.tensor([scan], device=self.device))[0, 0],
        )
        modes.choose(model, fields)
        progress.say(f"That took {progress.duration(time.perf_counter() - start)}")

    def rate_factor(self, parameter: str) -> float:
        """Depth 1 has 29 weights, which must move far; the deep networks' ReLUs die at such a rate."""
        return 2.0 ** (4 - self.arguments["depth"]) if self.model_name == "cae3d" else 1.0

    def loss(self, model: nn.Module, indices: Tensor) -> Tensor:
        volumes = self._inputs(self.train, indices)
        return F.mse_loss(model(volumes).float(), volumes)

    def evaluate(self, model: nn.Module, indices: Tensor) -> Tensor:
        volumes = self._inputs(self.val, indices)
        return measures.errors(volumes, model(volumes))

    def scores(self, rows: np.ndarray) -> dict[str, float]:
        rmse, snr = rows.mean(0).tolist()
        return {"val_loss": float(np.mean((rows[:, 0] / 100) ** 2)), "val_rmse": rmse, "val_snr": snr}

    def rank(self, scores: dict[str, float]) -> tuple[float, ...]:
        return (-scores["val_rmse"],)

    def conclude(self, model: nn.Module, fit: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
        from ..reports import plots

        kept = fit["history"][fit["best_epoch"] - 1]
        curves = plots.curves(
            fit["history"], fit["best_epoch"], "Mean squared error", ("val_rmse", "RMSE (%)")
        )
        files = {
            "curves.png": curves,
            run_folder.SPLIT_SHEET: self.data.split_sheet.encode(errors="surrogateescape"),
        }
        return {"val": {"rmse": kept["val_rmse"], "snr": kept["val_snr"]}}, files

    def _inputs(self, volumes: store.Store, indices: Tensor) -> Tensor:
        return volumes[indices][:, None] / self.data.scale


def _depth(shape: tuple[int, ...], asked: int | None) -> int:
    """The depth asked for, or the greatest that the grid has."""
    depths = [n for n in range(1, len(BLOCK_LENGTHS) + 1) if not any(edge % 2**n for edge in shape)]
    if depths and asked in (None, *depths):
        return asked or depths[-1]
    way = f"use a --depth of at most {depths[-1]}, or " if depths else ""
    raise PipelineError(
        f"depth {asked or 1} needs edges that are multiples of {2 ** (asked or 1)}, but the scans have "
        f"{' × '.join(map(str, shape))} voxels: {way}run them through `qkernels cae prepare --voxel 1`"
    )


def train(
    sheet: str | Path,
    out: str | Path,
    recipe: Optimisation = recipes.DEFAULT,
    depth: int | None = None,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Run:
    """Trains on a sheet's scans and writes the run folder. The test split is checked, but never scored."""
    if depth is not None and recipe.name != recipes.PAPER.name:
        raise PipelineError(
            f"--depth {depth} is for the paper's network: add --recipe paper, or leave it out"
        )
    source, folder, where = Path(expanduser(sheet)), Path(expanduser(out)), devices.prepare(device)

    def load(rows: list[sheets.Row] | None) -> Cohort:
        # A run's scans passed the check when it began, and a stricter release must not strand it.
        check = not resumption.goes_on(folder, overwrite, resume)
        return cohort.load(source.name, rows or [], seed, folder, check)

    return attempt(
        source,
        folder,
        (recipe, depth, seed),
        lambda: sheets.read(source),
        load,
        lambda data: data.split("train"),
        lambda data: fit(Reconstruction(data, recipe, depth, where), folder, seed, overwrite, resume),
        overwrite,
        resume,
    )
