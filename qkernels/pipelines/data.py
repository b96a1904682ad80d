"""Labelled volumes in memory, as stored."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Split:
    volumes: np.ndarray  # (N, size, size, size), in the stored type
    labels: np.ndarray  # (N,), int64

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, count: int) -> "Split":
        return Split(self.volumes[:count], self.labels[:count])


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: tuple[str, ...]
    mirror_safe: bool
    train: Split
    val: Split
    test: Split | None = None

    @property
    def size(self) -> int:
        return self.train.volumes.shape[-1]
