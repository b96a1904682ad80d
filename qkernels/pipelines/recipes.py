"""How a model is trained."""

import math
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

from .errors import PipelineError


@dataclass(frozen=True)
class Optimisation:
    """What the training loop reads of a recipe. It runs AdamW, which is Adam if `weight_decay` is zero."""

    name: str
    epochs: int
    batch_size: int  # of all processes together
    learning_rate: float
    weight_decay: float
    warmup: float  # the share of the steps over which the rate rises
    schedule: Literal["cosine", "exponential"]
    decay: float | None  # an exponential schedule's factor for each epoch after the warm-up
    # The mean age of the averaged weights, as a share of the steps so far; 0 takes no average.
    averaging: float = field(default=0.0, kw_only=True)
    settling: float = field(default=0.0, kw_only=True)  # the share of the epochs before one can be kept
    muon: float = field(default=0.0, kw_only=True)  # Muon updates the filters, at this multiple of the rate

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            if getattr(self, name) < 1:
                raise PipelineError(f"{name} is {getattr(self, name)}, but must be at least 1")
        for name in ("warmup", "averaging", "settling"):
            if not 0 <= getattr(self, name) <= 1:
                raise PipelineError(f"{name} is {getattr(self, name)}, but must be from 0 to 1")

    def averaging_weight(self, step: int) -> float:
        """How far the average moves to the weights after a step, counted from 0."""
        return 1 - (step / (step + 1)) ** (1 / self.averaging - 1) if step else 1.0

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


@dataclass(frozen=True)
class Recipe(Optimisation):
    """How a classifier is trained. Each default turns its setting off."""

    dropout: float
    feature_dropout: float
    mirror: bool | None  # flip each axis half the time; None does so only on data known to allow it
    shift: float  # the largest move along each axis, as a share of the edge
    shift_from: int = 0  # the fewest training volumes that are shifted; smaller sets lose by it
    balance: float = 0.0  # a class of n volumes is drawn in proportion to n ** (1 - balance)
    flip_averaging: bool = False  # predict from all eight mirror images, if training mirrors

    def for_data(self, mirror_safe: bool, count: int) -> "Recipe":
        """The recipe as it applies to `count` training volumes, with its mirroring and shifts decided."""
        mirror = mirror_safe if self.mirror is None else self.mirror
        return replace(self, mirror=mirror, shift=self.shift if count >= self.shift_from else 0.0)

    def views(self) -> list[tuple[int, ...]]:
        """What a prediction is averaged over, as `inference.View`."""
        return (
            list(product((1, -1), (2, -2), (3, -3))) if self.mirror and self.flip_averaging else [(1, 2, 3)]
        )


DEFAULT = Recipe(
    name="default",
    epochs=50,
    batch_size=32,
    learning_rate=3e-3,
    weight_decay=0.05,
    warmup=0.1,
    schedule="cosine",
    decay=None,
    averaging=0.125,
    settling=0.8,
    muon=2.0,
    dropout=0.2,
    feature_dropout=0.0,
    mirror=None,
    shift=0.05,
    shift_from=500,
    balance=0.5,
    flip_averaging=True,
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
