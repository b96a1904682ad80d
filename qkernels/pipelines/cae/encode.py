"""`cae encode` and `cae reconstruct`: a trained run, applied to scans that pass its check."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import PipelineError
from ..reading import preparation, scans
from ..reading.scans import Scan
from . import outputs
from .trained import Autoencoder


class Encoding(NamedTuple):
    """One scan's code, or why there is none."""

    code: np.ndarray | None
    error: str | None = None


def encodings(coder: Autoencoder, paths: Iterable[str | Path]) -> Iterator[Encoding]:
    """In order, as they become ready."""
    for volume in preparation.each(paths, coder.read):
        if isinstance(volume, PipelineError):
            yield Encoding(None, str(volume))
        else:
            yield Encoding(coder.code(volume))


def encode(run: str | Path, paths: outputs.Paths, device: str = "cpu") -> list[Encoding]:
    """One result for each scan."""
    return list(encodings(Autoencoder(run, device), outputs.listed(paths)))


def reconstruct(
    run: str | Path, paths: outputs.Paths, out: str | Path, device: str = "cpu", overwrite: bool = False
) -> list[outputs.Written]:
    """Writes what each scan's code decodes to, as float32 with the scan's own name, grid and units."""
    coder = Autoencoder(run, device)

    def write(source: Path, target: Path) -> None:
        (volume,) = coder.decode(coder.encode(coder.read(source)[None]))
        scans.write(scans.resample(Scan(volume, coder.affine), *scans.grid(source)), target)

    return outputs.write_each(paths, out, write, "Reconstructing", overwrite)
