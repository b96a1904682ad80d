"""The run folder, as `docs/run-folder.md` specifies it. Every later release must open what this writes."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from safetensors import SafetensorError
from torch import nn

from . import folders
from .errors import PipelineError
from .trainer import build_model

FORMAT = folders.Format("qkernels-run", 1)
DESCRIPTION, WEIGHTS, METRICS = "run.json", "weights.safetensors", "metrics.json"


class Run(NamedTuple):
    description: dict[str, Any]
    model: nn.Module
    metrics: dict[str, Any]


def is_finished(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def read_metrics(folder: Path) -> dict[str, Any]:
    _read_description(folder)
    return folders.read_json(folder / METRICS)


def load(folder: str | Path) -> Run:
    """A finished run, with its model on the CPU in evaluation mode. Nothing is unpickled."""
    folder = Path(folder)
    description = _read_description(folder)
    try:
        model = build_model(description["model"]["name"], description["model"]["arguments"])
        model.load_state_dict(safetensors.torch.load((folder / WEIGHTS).read_bytes()))
        return Run(description, model.eval(), folders.read_json(folder / METRICS))
    except (FileNotFoundError, KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise PipelineError(
            f"the run in {folder} is damaged ({error!r}): restore it, or train again"
        ) from error


@contextmanager
def claim(folder: Path, overwrite: bool = False) -> Iterator[Callable[[Run, dict[str, bytes]], None]]:
    """Holds the folder for one run, and gives `save(run, pictures)`. An earlier run stays until that call."""
    _check_free(folder, overwrite)  # before the lock, so that a refusal leaves nothing behind
    with folders.locked(folder):
        _move_in(folder)
        _check_free(folder, overwrite)
        yield partial(_save, folder)


def recover(folder: Path) -> None:
    """Completes a save that was cut off while its files were being moved in."""
    if _staging(folder).exists():
        with folders.locked(folder):
            _move_in(folder)


def _read_description(folder: Path) -> dict[str, Any]:
    if is_finished(_staging(folder)):
        recover(folder)
    if not is_finished(folder):
        raise PipelineError(f"{folder} has no {DESCRIPTION}: give the --out folder of a finished training")
    return FORMAT.read(folder / DESCRIPTION)


def _check_free(folder: Path, overwrite: bool) -> None:
    names = folders.contents(folder)
    if names and not overwrite:
        held = "an earlier run" if is_finished(folder) else f"other files, such as {names[0]}"
        raise PipelineError(f"{folder} holds {held}: choose another --out, or pass --overwrite")
    if is_finished(folder):
        FORMAT.read(folder / DESCRIPTION)  # a newer format may have files that would be left stale


def _staging(folder: Path) -> Path:
    return folders.scratch_path(folder, "staging")


def _save(folder: Path, run: Run, pictures: dict[str, bytes]) -> None:
    weights = {name: tensor.cpu().contiguous() for name, tensor in run.model.state_dict().items()}
    files = {
        WEIGHTS: safetensors.torch.save(weights),
        METRICS: folders.as_json(run.metrics),
        **pictures,
        DESCRIPTION: FORMAT.encode(run.description),  # last: it marks the set as complete
    }
    _staging(folder).mkdir()
    try:
        for name, content in files.items():
            folders.write_whole(_staging(folder) / name, content)
    finally:
        _move_in(folder)


def _move_in(folder: Path) -> None:
    """Moves a complete staged run into the folder, and drops an incomplete one. Safe to repeat."""
    staging = _staging(folder)
    if is_finished(staging):
        # The description goes first and comes last, so a mixture of two runs never passes for a run.
        (folder / DESCRIPTION).unlink(missing_ok=True)
        for name in sorted(folders.contents(staging), key=lambda name: name == DESCRIPTION):
            (staging / name).replace(folder / name)
    if staging.exists():
        shutil.rmtree(staging)
