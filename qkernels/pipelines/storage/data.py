"""Labelled volumes as stored, in memory or in a mapped file."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Split:
    volumes: np.ndarray  # (N, size, size, size), in the stored type; may be a memmap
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
    # How the volumes were made, for run.json; it overrides the entries that describe a plain array.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    split_sheet: str = ""  # CSV that says which scans went to which split, for the run folder

    @property
    def size(self) -> int:
        return self.train.volumes.shape[-1]
