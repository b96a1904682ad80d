"""Models × data sets × seeds: the experiment behind the paper's Table 2."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from . import progress, recipes, run_folder
from .classifier import costs
from .errors import PipelineError
from .recipes import Recipe
from .reports import plots, tables
from .storage import folders
from .storage.data import Dataset
from .train import train
from .training import devices, team

FORMAT = folders.Format("qkernels-comparison", 1)
_STATE = "comparison.json"


def compare(
    datasets: Sequence[Dataset],
    out: str | Path,
    models: Sequence[str],
    seeds: Sequence[int],
    recipe: Recipe = recipes.PAPER,
    device: str | None = None,
) -> list[tables.Row]:
    """Trains the runs that `out` lacks, and writes the tables after each. Returns the table's rows."""
    if team.launched():
        raise PipelineError("a comparison times its runs on one device: start it without torchrun")
    if not (datasets and models and seeds):
        raise PipelineError("a comparison needs at least one data set, one model and one seed")
    kinds = {(data.size, "val" if data.test is None else "test") for data in datasets}
    if len(kinds) > 1:
        raise PipelineError(f"the data sets have the sizes and last splits {sorted(kinds)}: load them alike")
    (size, split), where = kinds.pop(), devices.prepare(device)
    recipe = _as_begun(Path(out), recipe)
    settings = {"size": size, "split": split, "device": devices.describe(where), **asdict(recipe)}
    comparison = _Comparison(Path(out), datasets, models, seeds, settings)

    comparison.read_state()  # before the lock, so that a refusal leaves nothing behind
    with folders.locked(comparison.folder):
        comparison.read_state()
        pending = comparison.pending()
        expected = {}
        if pending:
            progress.say("Timing a few steps of each model, to tell how long this will take.")
        for data, model in comparison.cells:
            unfinished = any(d is data and m == model for d, m, _ in pending)
            if unfinished or comparison.peak(data, model) is None:
                cost = costs.measure(model, data, recipe, where)
                expected[data.name, model] = cost.seconds
                comparison.note_peak(data, model, cost.peak_bytes)
                progress.say(f"{model} on {data.name}: about {progress.duration(cost.seconds)} a run")
        total, seconds = len(comparison.cells) * len(seeds), sum(expected[d.name, m] for d, m, _ in pending)
        progress.say(
            f"{total - len(pending)} of {total} runs are finished. Expect the other {len(pending)} to train "
            f"for about {progress.duration(seconds)} on {settings['device']}."
        )

        for number, (data, model, seed) in enumerate(pending, total - len(pending) + 1):
            folder = comparison.run_path(data, model, seed)
            result = train(data, folder, model, recipe, seed, device, log_epochs=False, resume=True).metrics
            progress.say(
                f"run {number}/{total}  {model} on {data.name}, seed {seed}: {split} AUC "
                f"{result[split]['auc']:.4f}, accuracy {result[split]['accuracy']:.4f}, "
                f"{progress.duration(result['train_seconds'])}"
            )
            if number < total:
                comparison.write_tables()
        rows = comparison.write_tables()
    progress.say("\n" + tables.as_markdown(rows, comparison.caption))
    return rows


def _stored_recipe(settings: dict[str, Any]) -> Recipe:
    """A setting that is newer than the folder takes its default, which turns it off."""
    return Recipe(**{field.name: settings[field.name] for field in fields(Recipe) if field.name in settings})


def _as_begun(folder: Path, recipe: Recipe) -> Recipe:
    """A comparison that began with an earlier release's default recipe goes on with that one."""
    if recipe.name != recipes.DEFAULT.name or not (folder / _STATE).is_file():
        return recipe
    settings, default = FORMAT.read(folder / _STATE)["settings"], asdict(recipes.DEFAULT)
    if settings["name"] != recipe.name or default.keys() <= settings.keys():
        return recipe
    progress.say(f"{folder} began with an earlier default recipe, and goes on with it.")
    return replace(_stored_recipe(settings), **{k: v for k, v in asdict(recipe).items() if v != default[k]})


class _Comparison:
    """The folder of a comparison: its settings, its runs and its tables."""

    def __init__(
        self,
        folder: Path,
        datasets: Sequence[Dataset],
        models: Sequence[str],
        seeds: Sequence[int],
        settings: dict[str, Any],
    ) -> None:
        self.folder, self.seeds, self.settings = folder, seeds, settings
        self.cells = list(product(datasets, models))
        self.peaks: dict[str, int] = {}
        self.caption = (
            "Mean ± sample deviation on the {split} split at {size}³. "
            "Recipe: {name}, {epochs} epochs. Device: {device}."
        ).format(**settings)

    def read_state(self) -> None:
        """Refuses a folder that holds anything but a comparison with these settings."""
        names = folders.contents(self.folder)
        if not names:
            return
        if _STATE not in names:
            raise PipelineError(f"{self.folder} holds other files, such as {names[0]}: choose another --out")
        state = FORMAT.read(self.folder / _STATE)
        stored = state["settings"] | asdict(_stored_recipe(state["settings"]))
        for key, value in self.settings.items():
            if (earlier := stored.get(key)) != value:
                raise PipelineError(
                    f"{self.folder} holds a comparison with {key} {earlier!r}, not {value!r}, and one table "
                    "cannot mix them: repeat the earlier options, or choose another --out"
                )
        self.settings, self.peaks = state["settings"], state["peak_bytes"]

    def peak(self, data: Dataset, model: str) -> int | None:
        return self.peaks.get(f"{data.name}/{model}")

    def note_peak(self, data: Dataset, model: str, peak_bytes: int) -> None:
        self.peaks[f"{data.name}/{model}"] = peak_bytes
        state = {"settings": self.settings, "peak_bytes": self.peaks}
        folders.write_whole(self.folder / _STATE, FORMAT.encode(state))

    def run_path(self, data: Dataset, model: str, seed: int) -> Path:
        return self.folder / data.name / model / f"seed-{seed}"

    def pending(self) -> list[tuple[Dataset, str, int]]:
        """Seed by seed, so that an interrupted comparison has every row as early as it can."""
        runs = [(data, model, seed) for seed in self.seeds for data, model in self.cells]
        for run in runs:
            run_folder.recover(self.run_path(*run))
        return [run for run in runs if not run_folder.is_finished(self.run_path(*run))]

    def write_tables(self) -> list[tables.Row]:
        rows, size, split = [], self.settings["size"], self.settings["split"]
        for data, model in self.cells:
            paths = (self.run_path(data, model, seed) for seed in self.seeds)
            if runs := [run_folder.read_metrics(path) for path in paths if run_folder.is_finished(path)]:
                peak = self.peak(data, model)
                assert peak is not None
                rows.append(tables.comparison_row(data.name, model, size, split, runs, peak))
        folders.write_whole(self.folder / "table.csv", tables.as_csv(rows).encode())
        folders.write_whole(self.folder / "table.md", tables.as_markdown(rows, self.caption).encode())
        folders.write_whole(self.folder / "score-time.png", plots.score_against_time(rows))
        return rows
