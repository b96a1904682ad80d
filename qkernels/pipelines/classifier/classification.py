"""Classification, as a task for the training loop. Its steps need only PyTorch and NumPy."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import MODELS
from ...nn import QConv2d
from ..datasets import preprocessing
from ..errors import PipelineError
from ..inference import Probabilities
from ..recipes import Recipe
from ..storage import store
from ..storage.data import Dataset, Split
from ..training import devices
from ..training.task import Task
from .batches import Batches


@torch.no_grad()
def probabilities(
    predictor: Probabilities, split: Split, batch_size: int, device: torch.device
) -> np.ndarray:
    """`(N, classes)`. The model sees about `batch_size` views at once."""
    volumes, count = store.Store(split.volumes, device), max(1, batch_size // len(predictor.views))
    with devices.autocast(device):
        rows = [predictor(volumes[i][:, None]) for i in torch.arange(len(split), device=device).split(count)]
    return torch.cat(rows).cpu().numpy()


class Classification(Task):
    name = "classification"
    recipe: Recipe

    def __init__(self, model: str, data: Dataset, recipe: Recipe, device: torch.device) -> None:
        if model not in MODELS:
            raise PipelineError(f"model {model!r} is unknown: use one of {', '.join(MODELS)}")
        self.model_name, self.data, self.device = model, data, device
        self.recipe = recipe.for_data(data.mirror_safe, len(data.train))
        self.label = f"{model} on {data.name} at {data.size}³"
        self.train, self.val = Batches(data.train, device), Batches(data.val, device)
        self.train_count, self.val_count = len(data.train), len(data.val)
        self.capturable = self.train.store.resident
        self.arguments: dict[str, Any] = {
            "num_classes": len(data.classes),
            "size": data.size,
            "dropout": recipe.dropout,
            "feature_dropout": recipe.feature_dropout,
        }

    def describe(self) -> dict[str, Any]:
        data = self.data
        digests = {
            f"{name}_{part}": store.digest(getattr(split, part))
            for name, split in (("train", data.train), ("val", data.val))
            for part in ("volumes", "labels")
        }
        return {
            "model": {"name": self.model_name, "arguments": self.arguments},
            "classes": data.classes,
            "preprocessing": preprocessing.for_arrays(data.size) | data.preprocessing,
            "views": self.recipe.views(),
            "data": {"name": data.name, **digests},
        }

    def build(self) -> nn.Module:
        return MODELS[self.model_name](**self.arguments)

    def filters(self, model: nn.Module) -> dict[Tensor, int]:
        return super().filters(model) | {m.weight: 4 for m in model.modules() if isinstance(m, QConv2d)}

    def order(self) -> Tensor:
        """Each volume comes its expected number of times, rounded up or down at random."""
        order = super().order()
        if not self.recipe.balance:
            return order
        labels = torch.tensor(self.data.train.labels)
        ends = (labels.bincount().double() ** -self.recipe.balance)[labels[order]].cumsum(0)
        marks = (torch.arange(len(order)).double() + torch.rand((), dtype=torch.float64)) * (
            ends[-1] / len(order)
        )
        return order[torch.bucketize(marks, ends[:-1])][super().order()]

    def inputs(self, indices: Tensor) -> Tensor:
        """A training batch: loaded, augmented and normalised."""
        return self.train.inputs(indices, bool(self.recipe.mirror), round(self.recipe.shift * self.data.size))

    def loss(self, model: nn.Module, indices: Tensor) -> Tensor:
        return F.cross_entropy(model(self.inputs(indices)).float(), self.train.labels[indices])

    def evaluate(self, model: nn.Module, indices: Tensor) -> Tensor:
        """Of the volumes as stored: every view in every epoch would cost a third of the run."""
        return model(self.val.inputs(indices)).double().softmax(1)

    def scores(self, rows: np.ndarray) -> dict[str, float]:
        from ..reports import metrics  # needs the medical extra, which the demo does without

        labels = self.data.val.labels
        return {"val_loss": metrics.loss(labels, rows), "val_auc": metrics.auc(labels, rows)}

    def rank(self, scores: dict[str, float]) -> tuple[float, ...]:
        return scores["val_auc"], -scores["val_loss"]

    def conclude(self, model: nn.Module, fit: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
        from ..reports import metrics, plots

        data, scores = self.data, {}
        predictor = Probabilities(model, self.recipe.views())
        splits = {"val": data.val} | ({} if data.test is None else {"test": data.test})
        for name, split in splits.items():
            predicted = probabilities(predictor, split, self.recipe.batch_size, self.device)
            scores[name] = metrics.report(split.labels, predicted, data.train.labels)
        title = f"{self.model_name}, {data.name}, {name} split"
        sheet = {"split.csv": data.split_sheet.encode(errors="surrogateescape")} if data.split_sheet else {}
        return scores, sheet | {
            "curves.png": plots.curves(fit["history"], fit["best_epoch"]),
            "roc.png": plots.roc(split.labels, predicted, data.classes, title),
            "confusion.png": plots.confusion(scores[name]["confusion"], data.classes, title),
        }
