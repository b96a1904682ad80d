"""One run: train, choose the epoch on validation, score the test split once, and store the result."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..backends import record
from . import devices, metrics, plots, progress, recipes, run_folder, versions
from .batches import NORMALISATION, Batches
from .data import Dataset
from .errors import PipelineError
from .recipes import Recipe
from .run_folder import Run
from .trainer import Trainer, model_arguments, probabilities


def train(
    data: Dataset,
    out: str | Path,
    model: str = "qcnn",
    recipe: Recipe = recipes.DEFAULT,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
    log_epochs: bool = True,
) -> Run:
    """Trains a model and writes its run folder. The test split is scored if `data` has one."""
    where = devices.prepare(device)
    with run_folder.claim(Path(out), overwrite) as save:
        trainer = Trainer(model, data, recipe, seed, where)
        label = f"{model} on {data.name} at {data.size}³, seed {seed}"
        if log_epochs:
            progress.say(f"Training {label}: {recipe.epochs} epochs on {devices.describe(where)}")
        fit, predicted = _fit(trainer, data.val.labels, label, log_epochs)

        name, split = "val", data.val
        scores = {name: metrics.report(split.labels, predicted, data.train.labels)}
        if data.test is not None:
            name, split = "test", data.test
            predicted = probabilities(trainer.model, Batches(split, where), recipe.batch_size)
            scores[name] = metrics.report(split.labels, predicted, data.train.labels)

        title = f"{model}, {data.name}, {name} split"
        pictures = {
            "curves.png": plots.curves(fit["history"], fit["best_epoch"]),
            "roc.png": plots.roc(split.labels, predicted, data.classes, title),
            "confusion.png": plots.confusion(scores[name]["confusion"], data.classes, title),
        }
        run = Run(_describe(model, data, trainer.recipe, seed, where), trainer.model, scores | fit)
        save(run, pictures)
    return run


def _fit(trainer: Trainer, labels: np.ndarray, label: str, log: bool) -> tuple[dict[str, Any], np.ndarray]:
    """Leaves the best epoch's weights in the model; returns the record and that epoch's probabilities."""
    epochs, history, kernels = trainer.recipe.epochs, [], set()
    best_rank = (-np.inf, -np.inf)
    start = time.perf_counter()
    with progress.bar(label, epochs * trainer.steps_per_epoch) as advance:
        for epoch in range(1, epochs + 1):
            with record() as passes:
                train_loss = trainer.train_epoch(epoch - 1, advance)
            kernels |= {f"{p.backend} {p.form}" for p in passes}
            predicted = trainer.validate()
            if not (np.isfinite(train_loss) and np.isfinite(predicted).all()):
                raise PipelineError(
                    f"training diverged in epoch {epoch}: try another seed, or a lower learning rate than "
                    f"{trainer.recipe.learning_rate}"
                )
            auc, loss = metrics.auc(labels, predicted), metrics.loss(labels, predicted)
            history.append({"epoch": epoch, "train_loss": train_loss, "val_loss": loss, "val_auc": auc})
            if (auc, -loss) > best_rank:
                best_rank, best_epoch, best_predicted = (auc, -loss), epoch, predicted
                best_weights = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
            seconds = time.perf_counter() - start
            if log:
                progress.say(
                    f"epoch {epoch:{len(str(epochs))}}/{epochs}  loss {train_loss:.4f}  val loss {loss:.4f}  "
                    f"val AUC {auc:.4f}  {progress.duration(seconds)}"
                )
    trainer.model.load_state_dict(best_weights)
    return {
        "best_epoch": best_epoch,
        "train_seconds": seconds,
        "parameters": sum(p.numel() for p in trainer.model.parameters()),
        "kernels": sorted(kernels),
        "history": history,
    }, best_predicted


def _describe(model: str, data: Dataset, recipe: Recipe, seed: int, device: torch.device) -> dict[str, Any]:
    return {
        "task": "classification",
        "model": {"name": model, "arguments": model_arguments(data, recipe)},
        "classes": list(data.classes),
        "preprocessing": {"input": "array", "shape": [data.size] * 3, "normalisation": NORMALISATION},
        "data": {"name": data.name},
        "recipe": asdict(recipe),
        "seed": seed,
        "device": devices.describe(device),
        "versions": versions.current(),
    }
