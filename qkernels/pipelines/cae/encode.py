"""`cae encode` and `cae reconstruct`: a trained run, applied to scans that pass its check."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import run_folder
from ..errors import PipelineError
from ..reading import preparation, scans
from ..reading.scans import Scan
from . import outputs, trained
from .guard import Guard


class Encoding(NamedTuple):
    """One scan's code, or why there is none."""

    code: np.ndarray | None
    error: str | None = None


class Encoder:
    """A run folder, loaded once."""

    def __init__(self, run: str | Path, device: str = "cpu") -> None:
        self.folder = Path(run).expanduser()
        self.model = trained.load(self.folder, device)
        with run_folder.damage_named(self.folder):
            self._guard = Guard(self.model.description["guard"])

    def read(self, path: str | Path) -> np.ndarray:
        """The scan on the run's grid, unless its code would mean nothing."""
        volume = self.model.read(Path(path).expanduser())
        self._guard.check(volume, path)
        return volume

    def code(self, volume: np.ndarray) -> np.ndarray:
        (code,) = self.model.encode(volume[None])
        if not np.isfinite(code).all():
            raise PipelineError(f"the run in {self.folder} gives codes that are not finite: train it again")
        return code

    def each(self, paths: Iterable[str | Path]) -> Iterator[Encoding]:
        """In order, as they become ready."""
        for volume in preparation.each(paths, self.read):
            bad = isinstance(volume, PipelineError)
            yield Encoding(None, str(volume)) if bad else Encoding(self.code(np.asarray(volume)))


def encode(run: str | Path, paths: outputs.Paths, device: str = "cpu") -> list[Encoding]:
    """One result for each scan."""
    return list(Encoder(run, device).each(outputs.listed(paths)))


def reconstruct(
    run: str | Path, paths: outputs.Paths, out: str | Path, device: str = "cpu", overwrite: bool = False
) -> list[outputs.Written]:
    """Writes what each scan's code decodes to, as float32 with the scan's own name, grid and units."""
    encoder = Encoder(run, device)

    def write(source: Path, target: Path) -> None:
        (volume,) = encoder.model.decode(encoder.code(encoder.read(source))[None])
        scans.write(scans.resample(Scan(volume, encoder.model.affine), *scans.grid(source)), target)

    return outputs.write_each(paths, out, write, "Reconstructing", overwrite)
