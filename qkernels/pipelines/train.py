"""Trains a classifier."""

from pathlib import Path

from . import recipes
from .classifier.classification import Classification
from .recipes import Recipe
from .reports import metrics, plots  # noqa: F401  (a missing library must not wait for the end)
from .run_folder import Run
from .storage.data import Dataset
from .training import devices
from .training.fit import fit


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
