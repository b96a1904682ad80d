"""The training loop. It needs only PyTorch and NumPy, and treats every model alike."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import MODELS
from . import devices
from .batches import Batches
from .data import Dataset
from .errors import PipelineError
from .graphs import Replayed
from .recipes import Recipe


def model_arguments(data: Dataset, recipe: Recipe) -> dict[str, Any]:
    rates = {"dropout": recipe.dropout, "feature_dropout": recipe.feature_dropout}
    return {"num_classes": len(data.classes), "size": data.size, **rates}


def build_model(name: str, arguments: dict[str, Any]) -> nn.Module:
    if name not in MODELS:
        raise PipelineError(f"model {name!r} is unknown: use one of {', '.join(MODELS)}")
    return MODELS[name](**arguments)


def _autocast(device: torch.device) -> torch.autocast:
    # Cached casts of the weights would not be redone when a graph is replayed.
    enabled = devices.precision(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


@torch.no_grad()
def probabilities(model: nn.Module, batches: Batches, batch_size: int) -> np.ndarray:
    """`(N, classes)` in float64, where confident predictions still differ."""
    device = batches.labels.device
    model.eval()
    logits = []
    for indices in torch.arange(len(batches), device=device).split(batch_size):
        inputs = batches.inputs(indices)
        with _autocast(device):
            logits.append(model(inputs))
    return torch.cat(logits).double().softmax(1).cpu().numpy()


class Step:
    """One update. The rate and the running loss are tensors on the device, so the host never waits."""

    def __init__(self, model: nn.Module, batches: Batches, recipe: Recipe) -> None:
        self.model, self.batches, self.device = model, batches, batches.labels.device
        self.mirror, self.shift = bool(recipe.mirror), round(recipe.shift * batches.volumes.shape[-1])
        self.rate = torch.zeros((), device=self.device)
        self.loss_sum = torch.zeros((), device=self.device)
        weights = [p for p in model.parameters() if p.dim() > 1]
        biases_and_gains = [p for p in model.parameters() if p.dim() <= 1]
        groups: list[dict[str, Any]] = [
            {"params": weights},
            {"params": biases_and_gains, "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(
            groups,
            lr=self.rate,
            weight_decay=recipe.weight_decay,
            fused=True,
            capturable=self.device.type == "cuda",
        )

    def __call__(self, indices: Tensor) -> None:
        inputs = self.batches.inputs(indices, self.mirror, self.shift)
        with _autocast(self.device):
            logits = self.model(inputs)
        loss = F.cross_entropy(logits.float(), self.batches.labels[indices])
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.loss_sum.add_(loss.detach(), alpha=len(indices))


class Trainer:
    """A new model with its optimiser and data. Seeds PyTorch's generators."""

    def __init__(self, model: str, data: Dataset, recipe: Recipe, seed: int, device: torch.device) -> None:
        self.recipe, self.device = recipe.for_data(data.mirror_safe), device
        torch.manual_seed(seed)
        self.model = build_model(model, model_arguments(data, recipe)).to(device)
        self.train, self.val = Batches(data.train, device), Batches(data.val, device)
        self.step = Step(self.model, self.train, self.recipe)
        self.run_step: Callable[[Tensor], None] = Replayed(self.step) if device.type == "cuda" else self.step
        self.steps_per_epoch = math.ceil(len(self.train) / recipe.batch_size)
        rates = recipe.learning_rates(self.steps_per_epoch)
        self.rates = torch.tensor(rates, device=device).view(recipe.epochs, -1)

    def train_epoch(self, epoch: int, after_step: Callable[[], object] | None = None) -> float:
        """Runs an epoch, counted from 0, and returns its mean loss."""
        self.model.train()
        self.step.loss_sum.zero_()
        order = torch.randperm(len(self.train)).to(self.device)
        for indices, rate in zip(order.split(self.recipe.batch_size), self.rates[epoch], strict=True):
            self.step.rate.copy_(rate)
            self.run_step(indices)
            if after_step:
                after_step()
        return self.step.loss_sum.item() / len(self.train)

    def validate(self) -> np.ndarray:
        return probabilities(self.model, self.val, self.recipe.batch_size)
