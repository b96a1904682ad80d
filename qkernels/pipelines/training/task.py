"""What a pipeline gives the training loop."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..recipes import Optimisation


class Task(ABC):
    """A model, its data and its loss. `indices` are on the device, and number a split's volumes from 0.

    Draw every random number from PyTorch's default generators, and keep nothing that changes during
    training outside the model's state dict. A resumed run then equals an unbroken one.
    """

    name: str  # `task` in run.json
    label: str  # for the log
    recipe: Optimisation
    device: torch.device
    train_count: int  # the volumes in an epoch
    val_count: int
    capturable = True  # `loss` never waits for the device, so a CUDA graph can hold it
    autocast = True  # `loss` and `evaluate` may run in bfloat16 on a GPU

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The task's part of run.json: `model`, `preprocessing`, `data` and any more.

        A run is resumed only if this is unchanged, so `data` should hold the volumes' `store.digest`.
        """

    @abstractmethod
    def build(self) -> nn.Module:
        """The model that `describe` names, with random weights."""

    def initialise(self, model: nn.Module) -> None:  # noqa: B027
        """Sets starting weights, on the device. One process calls it, and a resumed run does not."""

    def rate_factor(self, parameter: str) -> float:
        """Multiplies the learning rate of the parameter with this name."""
        return 1.0

    def filters(self, model: nn.Module) -> dict[Tensor, int]:
        """The weights that a recipe with Muon gives to it, and how many matrices each one stacks."""
        return {p: 1 for p in model.parameters() if p.requires_grad and p.dim() > 3}

    def order(self) -> Tensor:
        """An epoch's `train_count` indices, on the CPU."""
        return torch.randperm(self.train_count)

    @abstractmethod
    def loss(self, model: nn.Module, indices: Tensor) -> Tensor:
        """The mean loss of these training volumes, augmented. It must reach every trainable parameter."""

    @abstractmethod
    def evaluate(self, model: nn.Module, indices: Tensor) -> Tensor:
        """One row for each of these validation volumes, such as its logits or its error."""

    @abstractmethod
    def scores(self, rows: np.ndarray) -> dict[str, float]:
        """An epoch's entries in the history, such as `val_loss`, from the rows of the whole split."""

    def rank(self, scores: dict[str, float]) -> tuple[float, ...]:
        """The epoch that ranks highest is kept."""
        return (-scores["val_loss"],)

    @abstractmethod
    def conclude(self, model: nn.Module, fit: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The kept model's entries in metrics.json, and more files by name. One process calls it, once.

        `fit` has `history` and `best_epoch`. The model is in evaluation mode, and gradients are off.
        """
