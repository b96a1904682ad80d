"""One run of any task: the epochs with their checkpoints, the choice among them, and the run folder."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...backends import record
from .. import progress, run_folder
from ..errors import PipelineError
from ..run_folder import Checkpoint, Run
from . import devices, team, versions
from .task import Task
from .trainer import Trainer

_FREE_TO_CHANGE = ("device", "versions", "files", "data.name")  # of run.json, when a run is resumed
_CHANGES_SHOWN = 3


@dataclass
class _Record:
    """The loop's entries in metrics.json."""

    best_epoch: int = 0
    train_seconds: float = 0.0
    kernels: list[str] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)


def fit(
    task: Task,
    out: str | Path,
    seed: int = 0,
    overwrite: bool = False,
    resume: bool = False,
    log_epochs: bool = True,
) -> Run:
    """Trains the task's model and writes its run folder. Under torchrun, every process calls it."""
    folder = Path(out)
    description = team.share(lambda: _describe(task, seed))
    with ExitStack() as held:
        team.share(lambda: held.enter_context(run_folder.claim(folder, overwrite, resume)))
        earlier = team.share(lambda: _earlier(folder, description, overwrite) if resume else None)
        if isinstance(earlier, Run):
            progress.say(f"The run in {folder} is already finished.")
            return earlier
        if log_epochs:
            where = description["device"]
            progress.say(f"Training {task.label}, seed {seed}: {task.recipe.epochs} epochs on {where}")
        try:
            return _Loop(task, folder, description, earlier, log_epochs).run()
        except (KeyboardInterrupt, OSError):
            if log_epochs and run_folder.is_unfinished(folder):
                progress.say(f"{folder} holds the last whole epoch: repeat the command with --resume.")
            raise


def _describe(task: Task, seed: int) -> dict[str, Any]:
    processes = f", {team.size()} processes" if team.size() > 1 else ""
    description = {
        "task": task.name,
        **task.describe(),
        "recipe": asdict(task.recipe),
        "seed": seed,
        "device": devices.describe(task.device) + processes,
        "versions": versions.current(),
    }
    return json.loads(json.dumps(description))  # as it will be read back, with lists for tuples


def _earlier(folder: Path, description: dict[str, Any], overwrite: bool) -> Checkpoint | Run | None:
    """What the folder holds of this run. Another run is refused, unless finished and to be overwritten."""
    earlier: Checkpoint | Run
    if run_folder.is_unfinished(folder):
        earlier = run_folder.read_checkpoint(folder)
    elif run_folder.is_finished(folder):
        earlier = run_folder.load(folder)
    else:
        return None
    # Options come first, since another seed or size also changes the data.
    changes = sorted(_changes(earlier.description, description), key=lambda name: name.startswith("data."))
    if not changes:
        return earlier
    if overwrite and isinstance(earlier, Run):
        return None
    raise PipelineError(
        f"{folder} holds a run with {'; '.join(changes[:_CHANGES_SHOWN])}. "
        "Only the same data and options can resume it: repeat those, choose another --out, or start again "
        "with --overwrite in place of --resume"
    )


def _changes(earlier: Any, now: Any, name: str = "") -> Iterator[str]:
    if name in _FREE_TO_CHANGE or earlier == now:
        return
    if isinstance(earlier, dict) and isinstance(now, dict):
        for key in earlier | now:
            yield from _changes(earlier.get(key), now.get(key), f"{name}.{key}" if name else key)
    elif name.startswith("data."):
        yield f"{name} changed"
    else:
        yield f"{name} {earlier!r}, not {now!r}"


class _Loop:
    def __init__(
        self, task: Task, folder: Path, description: dict[str, Any], earlier: Checkpoint | None, log: bool
    ) -> None:
        self.task, self.folder, self.description, self.log = task, folder, description, log
        self.record, self.best = _Record(), {}
        if earlier is None:
            self.trainer = Trainer(task, description["seed"])
            team.share(self.save_checkpoint)  # an initialisation from the data can take minutes
            return
        with run_folder.damage_named(folder):
            self.trainer = Trainer(task, description["seed"], earlier.tensors)
            self.record, self.best = _Record(**earlier.record), earlier.tensors.get("best", {})
        progress.say(f"Resuming {folder} after epoch {len(self.record.history)}.")
        if any(earlier.description[key] != description[key] for key in ("device", "versions")):
            progress.say(
                f"It began on {earlier.description['device']} with {earlier.description['versions']}, "
                "so its weights will not be exactly those of an unbroken run."
            )

    def run(self) -> Run:
        trainer, remaining = self.trainer, range(len(self.record.history), self.task.recipe.epochs)
        with progress.bar(self.task.label, len(remaining) * trainer.steps_per_epoch) as advance:
            for epoch in remaining:
                start = time.perf_counter()
                with record() as passes:
                    loss = trainer.train_epoch(epoch, advance)
                self.record.kernels = sorted(
                    {*self.record.kernels, *(f"{p.backend} {p.form}" for p in passes)}
                )
                self.judge(epoch + 1, loss)
                self.record.train_seconds += time.perf_counter() - start
                team.share(self.save_checkpoint)
                if self.log:
                    progress.say(self.last_line())
        trainer.result.load_state_dict(self.best)
        description, metrics = team.share(self.conclude)
        return Run(description, trainer.result.eval(), metrics)

    def judge(self, epoch: int, loss: float) -> None:
        """Validates the epoch, counted from 1, and keeps its weights if they are the best so far."""
        task, history, rows = self.task, self.record.history, self.trainer.validate()
        if not (math.isfinite(loss) and math.isfinite(rows.sum())):
            team.share(lambda: run_folder.drop_checkpoint(self.folder))  # it would only diverge again
            raise PipelineError(
                f"training diverged in epoch {epoch}: try another seed, or a lower learning rate than "
                f"{task.recipe.learning_rate}"
            )
        history.append({"epoch": epoch, "train_loss": loss, **task.scores(rows)})
        if epoch < task.recipe.settling * task.recipe.epochs:
            return
        if not self.best or task.rank(history[-1]) > task.rank(history[self.record.best_epoch - 1]):
            self.record.best_epoch = epoch
            self.best = {name: tensor.clone() for name, tensor in self.trainer.result.state_dict().items()}

    def last_line(self) -> str:
        scores, epochs = dict(self.record.history[-1]), self.task.recipe.epochs
        count = f"epoch {scores.pop('epoch'):{len(str(epochs))}}/{epochs}"
        shown = (f"{name.replace('_', ' ')} {value:#.4g}" for name, value in scores.items())
        return "  ".join([count, *shown, progress.duration(self.record.train_seconds)])

    def save_checkpoint(self) -> None:
        tensors = self.trainer.state() | {"best": self.best}
        run_folder.save_checkpoint(self.folder, Checkpoint(self.description, asdict(self.record), tensors))

    @torch.no_grad()
    def conclude(self) -> tuple[dict[str, Any], dict[str, Any]]:
        model = self.trainer.result.eval()
        fitted = asdict(self.record) | {"parameters": sum(p.numel() for p in model.parameters())}
        scores, files = self.task.conclude(model, fitted)
        run = Run(self.description | {"files": sorted(files)}, model, scores | fitted)
        run_folder.save(self.folder, run, files)
        return run.description, run.metrics
