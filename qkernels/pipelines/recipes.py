"""How a model is trained."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from .errors import PipelineError


@dataclass(frozen=True)
class Recipe:
    """Settings for AdamW, which is Adam when `weight_decay` is zero."""

    name: str
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    warmup: float  # the share of the steps over which the rate rises
    schedule: Literal["cosine", "exponential"]
    decay: float | None  # an exponential schedule's factor for each epoch after the warm-up
    dropout: float
    feature_dropout: float
    mirror: bool | None  # flip each axis half the time; None does so only on data known to allow it
    shift: float  # the largest move along each axis, as a share of the edge

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            if getattr(self, name) < 1:
                raise PipelineError(f"{name} is {getattr(self, name)}, but must be at least 1")

    def for_data(self, mirror_safe: bool) -> "Recipe":
        """The recipe with its mirroring decided."""
        return replace(self, mirror=mirror_safe) if self.mirror is None else self

    def learning_rates(self, steps_per_epoch: int) -> list[float]:
        """The rate of every step of a run."""
        steps = self.epochs * steps_per_epoch
        rising = round(self.warmup * steps)
        later = range(steps - rising)
        if self.schedule == "cosine":
            falling = [(1 + math.cos(math.pi * step / len(later))) / 2 for step in later]
        else:
            falling = [(self.decay or 1) ** (step // steps_per_epoch) for step in later]
        return [self.learning_rate * share for share in [(n + 1) / rising for n in range(rising)] + falling]


DEFAULT = Recipe(
    name="default",
    epochs=20,
    batch_size=32,
    learning_rate=1e-3,
    weight_decay=0.05,
    warmup=0.1,
    schedule="cosine",
    decay=None,
    dropout=0.2,
    feature_dropout=0.0,
    mirror=None,
    shift=0.0,
)
PAPER = Recipe(
    name="paper",
    epochs=50,
    batch_size=32,
    learning_rate=1e-3,
    weight_decay=0.0,
    warmup=0.1,
    schedule="exponential",
    decay=0.96,
    dropout=0.2,
    feature_dropout=0.2,
    mirror=True,
    shift=0.0,
)
RECIPES = {recipe.name: recipe for recipe in (DEFAULT, PAPER)}
