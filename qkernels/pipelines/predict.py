"""A trained classifier's answers for new scans."""

from collections.abc import Iterable, Iterator
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from . import run_folder
from .datasets import preprocessing
from .errors import PipelineError
from .inference import Probabilities
from .reading import preparation
from .training import devices

Source = str | Path | np.ndarray


class Prediction(NamedTuple):
    """For a scan that could not be read, only `error` says anything."""

    label: str | None
    probabilities: dict[str, float]  # by class, in the run's order
    error: str | None = None


class Predictor:
    """A run folder, loaded once. The CPU is the default: a GPU takes longer to start than a scan does."""

    def __init__(self, run: str | Path, device: str = "cpu") -> None:
        folder = Path(expanduser(run))
        description, model, _ = run_folder.load(folder, task="classification")
        self.device = devices.prepare(device)
        with run_folder.damage_named(folder):
            self.classes: list[str] = description["classes"]
            self.settings = preprocessing.checked(description["preprocessing"])
            self.module = Probabilities.of_run(description, model)
        self.module.to(self.device)

    def prepare(self, scan: Source) -> np.ndarray:
        """The prepared volume, float32 `(1, 1, size, size, size)`: what an exported model takes."""
        source = scan if isinstance(scan, np.ndarray) else Path(expanduser(scan))
        return np.array(preprocessing.apply(self.settings, source)[None, None], np.float32, order="C")

    def each(self, scans: Iterable[Source]) -> Iterator[Prediction]:
        """In order, as they become ready. Each scan goes through alone, so no other can change its answer."""
        for volume in preparation.each(scans, self.prepare):
            if isinstance(volume, PipelineError):
                yield Prediction(None, {}, str(volume))
                continue
            with torch.no_grad():
                (row,) = self.module(torch.from_numpy(volume).to(self.device)).tolist()
            yield Prediction(self.classes[np.argmax(row)], dict(zip(self.classes, row, strict=True)))


def predict(run: str | Path, scans: Source | Iterable[Source], device: str = "cpu") -> list[Prediction]:
    """One prediction for each scan: a file, a DICOM folder or, for a run trained on arrays, an array."""
    return list(Predictor(run, device).each([scans] if isinstance(scans, Source) else scans))
