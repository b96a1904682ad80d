"""Trains a classifier."""

from pathlib import Path

from . import devices, metrics, plots, recipes  # noqa: F401  (a missing library must not wait for the end)
from .classification import Classification
from .data import Dataset
from .fit import fit
from .recipes import Recipe
from .run_folder import Run


def train(
    data: Dataset,
    out: str | Path,
    model: str = "qcnn",
    recipe: Recipe = recipes.DEFAULT,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
    log_epochs: bool = True,
    resume: bool = False,
) -> Run:
    """Trains a model and writes its run folder. The test split is scored, once, if `data` has one."""
    task = Classification(model, data, recipe, devices.prepare(device))
    return fit(task, out, seed, overwrite, resume, log_epochs)
