"""The run folder, as `docs/run-folder.md` specifies it. Every later release must open what this writes."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from .. import models
from .errors import PipelineError
from .storage import folders

FORMAT = folders.Format("qkernels-run", 2)
DESCRIPTION, WEIGHTS, METRICS = "run.json", "weights.safetensors", "metrics.json"
CHECKPOINT, SPLIT_SHEET = "checkpoint.safetensors", "split.csv"
_FORMAT_1_FILES = ("confusion.png", "curves.png", "roc.png")


class Run(NamedTuple):
    description: dict[str, Any]
    model: nn.Module
    metrics: dict[str, Any]


class Checkpoint(NamedTuple):
    """A run at the end of an epoch."""

    description: dict[str, Any]
    record: dict[str, Any]  # the metrics so far
    tensors: dict[str, dict[str, Tensor]]  # state dicts, by name


def is_finished(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def is_unfinished(folder: Path) -> bool:
    """Whether there is a run to resume. It may lie beside a finished one that it is to replace."""
    return (folder / CHECKPOINT).is_file()


def read_description(folder: Path) -> dict[str, Any]:
    if is_finished(_staging(folder)):
        recover(folder)
    if is_finished(folder):
        return FORMAT.read(folder / DESCRIPTION)
    if is_unfinished(folder):
        raise PipelineError(f"the run in {folder} is unfinished: repeat its training command with --resume")
    raise PipelineError(f"{folder} has no {DESCRIPTION}: give the --out folder of a finished training")


def read_metrics(folder: Path) -> dict[str, Any]:
    read_description(folder)
    return folders.read_json(folder / METRICS)


def build_model(name: str, arguments: dict[str, Any]) -> nn.Module:
    known = models.MODELS | models.AUTOENCODERS
    if name not in known:
        raise PipelineError(f"model {name!r} is none of {', '.join(known)}: upgrade qkernels")
    return known[name](**arguments)


def load(folder: str | Path, task: str | None = None) -> Run:
    """A finished run, of `task` if given. Its model is on the CPU, in evaluation mode."""
    folder = Path(folder)
    description = read_description(folder)
    if task and (found := description.get("task")) != task:
        raise PipelineError(f"the run in {folder} has the task {found!r}: give a run of the task {task!r}")
    with damage_named(folder):
        model = build_model(description["model"]["name"], description["model"]["arguments"])
        model.load_state_dict(safetensors.torch.load((folder / WEIGHTS).read_bytes()))
        return Run(description, model.eval(), folders.read_json(folder / METRICS))


@contextmanager
def damage_named(folder: Path) -> Iterator[None]:
    """Blames the folder for what goes wrong while its contents are put to use."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (FileNotFoundError, KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise PipelineError(
            f"the run in {folder} is damaged ({error!r}): restore it, or train again with --overwrite"
        ) from error


def check_free(folder: Path, overwrite: bool = False, resume: bool = False) -> None:
    """Refuses a folder that `claim` would refuse, and leaves nothing behind."""
    folders.check_unlocked(folder)
    _check_contents(folder, overwrite, resume)


def _check_contents(folder: Path, overwrite: bool, resume: bool) -> None:
    names = folders.contents(folder)
    if is_finished(folder):
        FORMAT.read(folder / DESCRIPTION)  # a newer format may have files that would be left stale
    finished = is_finished(folder) or is_finished(_staging(folder))
    if not names or overwrite or (resume and (finished or is_unfinished(folder))):
        return
    if is_unfinished(folder):
        raise PipelineError(
            f"{folder} holds an unfinished run: pass --resume to go on with it, or --overwrite to start again"
        )
    held = "an earlier run" if finished else f"other files, such as {names[0]}"
    raise PipelineError(f"{folder} holds {held}: choose another --out, or pass --overwrite")


@contextmanager
def claim(folder: Path, overwrite: bool = False, resume: bool = False) -> Iterator[None]:
    """Holds the folder for one run, which may then be saved in it. An earlier run stays until `save`."""
    check_free(folder, overwrite, resume)  # before the lock, so that a refusal leaves nothing behind
    with folders.locked(folder):
        _move_in(folder)
        _check_contents(folder, overwrite, resume)
        yield


def recover(folder: Path) -> None:
    """Completes a save that was cut off while its files were being moved in."""
    if _staging(folder).exists():
        with folders.locked(folder):
            _move_in(folder)


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """One file, so that it is replaced in one step."""
    tensors = {f"{part}/{key}": t for part, state in checkpoint.tensors.items() for key, t in state.items()}
    header = FORMAT.encode({"description": checkpoint.description, "record": checkpoint.record})
    folders.write_whole(folder / CHECKPOINT, _as_safetensors(tensors, {"qkernels": header.decode()}))


def read_checkpoint(folder: Path) -> Checkpoint:
    tensors: dict[str, dict[str, Tensor]] = {}
    with damage_named(folder), safe_open(folder / CHECKPOINT, "pt") as file:
        header = FORMAT.fields(json.loads(file.metadata()["qkernels"]), folder / CHECKPOINT)
        for name in file.keys():  # noqa: SIM118
            part, key = name.split("/", 1)
            tensors.setdefault(part, {})[key] = file.get_tensor(name).clone()  # the file will be replaced
        return Checkpoint(header["description"], header["record"], tensors)


def drop_checkpoint(folder: Path) -> None:
    (folder / CHECKPOINT).unlink(missing_ok=True)


def save(folder: Path, run: Run, more_files: dict[str, bytes]) -> None:
    """Replaces the earlier run and the checkpoint, once the new run is completely on disk."""
    files = {
        WEIGHTS: _as_safetensors(run.model.state_dict()),
        METRICS: folders.as_json(run.metrics),
        **more_files,
        DESCRIPTION: FORMAT.encode(run.description),  # last: it marks the set as complete
    }
    _staging(folder).mkdir()
    try:
        for name, content in files.items():
            folders.write_whole(_staging(folder) / name, content)
    finally:
        _move_in(folder)


def _as_safetensors(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    copies = {
        name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    return safetensors.torch.save(copies, metadata)


def _staging(folder: Path) -> Path:
    return folders.scratch_path(folder, "staging")


def _move_in(folder: Path) -> None:
    """Moves a complete staged run into the folder, and drops an incomplete one. Safe to repeat."""
    staging = _staging(folder)
    if is_finished(staging):
        drop_checkpoint(folder)
        if is_finished(folder):
            # The description goes first and comes last, so a mixture of two runs never passes for a run.
            earlier = FORMAT.read(folder / DESCRIPTION).get("files", _FORMAT_1_FILES)
            for name in set(earlier).intersection(folders.contents(folder)):
                (folder / name).unlink()
            (folder / DESCRIPTION).unlink()
        for name in sorted(folders.contents(staging), key=lambda name: name == DESCRIPTION):
            (staging / name).replace(folder / name)
    if staging.exists():
        shutil.rmtree(staging)
