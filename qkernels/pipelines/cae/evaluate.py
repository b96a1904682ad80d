"""The paper's Table I and figures, for finished runs beside the baselines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import folders, preparation, progress, sheets, splits, store, tables
from ..errors import PipelineError
from ..sheets import Row
from . import baselines, cohort, figures, guard, measures, trained
from .train import CODE_SIZE
from .trained import Autoencoder

FILES = TABLE, ERRORS, SLICES, PROFILES = "table.csv", "errors.csv", "slices.png", "profiles.png"
SIDES = ("train", "val", "test")


class Method(NamedTuple):
    name: str
    run: str
    depth: int | None
    coder: Autoencoder | baselines.Linear

    @property
    def title(self) -> str:
        return f"{self.run or self.name} ({self.coder.code_size:,})"

    def reconstruct(self, volume: np.ndarray) -> np.ndarray:
        return self.coder.decode(self.coder.encode(volume[None]))[0]


def evaluate(
    runs: Sequence[str | Path],
    out: str | Path,
    sheet: str | Path | None = None,
    test: bool = True,
    pca: bool = True,
    device: str | None = None,
) -> list[tables.Row]:
    """Scores runs that share their training scans, writes `FILES` in `out`, and returns the table.

    The scans are those that the first run was given, or those of `sheet`. Any scan that the runs neither
    trained nor validated on counts as a test scan, whatever the sheet calls it.
    """
    folder, own_sheet = Path(out), Path(runs[0]) / cohort.SPLIT_SHEET
    coders = [trained.load(run, device) for run in runs]
    _check_alike(runs, coders)
    _check_folder(folder, Path(sheet or own_sheet))
    first, known = coders[0], sheets.read(own_sheet)
    rows = known if sheet is None else sheets.read(sheet)
    if not test:
        rows = [row for row in rows if splits.SPELLINGS.get(row.columns.get("split", "").lower()) != "test"]
    if sheet is None and (lost := [row for row in rows if not row.path.exists()]):
        raise PipelineError(
            f"{len(lost)} of the run's scans are no longer where they were, such as {lost[0].path}: "
            "name a CSV that lists them after the run"
        )
    volumes = checked_volumes(rows, first)
    sides = sides_in_run(rows, volumes, known)
    scored = [number for number, side in enumerate(sides) if test or side != "test"]
    if not scored:
        raise PipelineError(f"{sheet} lists only test scans: leave out --no-test")

    methods = [_method(run, coder) for run, coder in zip(runs, coders, strict=True)]
    methods += _baselines(volumes, np.flatnonzero(sides == "train"), pca)
    errors = np.full((len(methods), len(rows), 2), np.nan)
    progress.say(f"Scoring {len(scored)} scans")
    with progress.bar("Scoring", len(scored)) as advance:
        for number in scored:
            volume = np.array(volumes[number])
            store.release(volumes)
            for method, own in zip(methods, errors, strict=True):
                pair = (torch.from_numpy(v)[None] / first.scale for v in (volume, method.reconstruct(volume)))
                own[number] = measures.errors(*pair)[0]
            advance()

    present = [side for side in SIDES if side in sides[scored]]
    table = [_row(method, own, sides, present) for method, own in zip(methods, errors, strict=True)]
    by_scan = [
        {"path": rows[n].typed, "split": str(sides[n]), "method": method.name, "run": method.run}
        | dict(zip(("rmse", "snr"), own[n].tolist(), strict=True))
        for n in scored
        for method, own in zip(methods, errors, strict=True)
    ]
    ranked = sorted(np.flatnonzero(sides == present[-1]).tolist(), key=lambda number: errors[0, number, 0])
    cases = {}
    for rank, number in {"median": ranked[len(ranked) // 2], "worst": ranked[-1]}.items():
        versions = {"input": volumes[number]} | {m.title: m.reconstruct(volumes[number]) for m in methods}
        title = f"{rows[number].path.name}: the {rank} {present[-1]} scan"
        cases[title] = {name: version / first.scale for name, version in versions.items()}
    files = {
        TABLE: tables.as_csv(table).encode(errors="surrogateescape"),
        ERRORS: tables.as_csv(by_scan).encode(errors="surrogateescape"),
        SLICES: figures.slices(cases, first.affine),
        PROFILES: figures.profiles(cases, first.affine),
    }
    with folders.locked(folder):
        for name, content in files.items():
            folders.write_whole(folder / name, content)
    return table


def _check_alike(runs: Sequence[str | Path], coders: Sequence[Autoencoder]) -> None:
    def data(coder: Autoencoder) -> tuple[Any, ...]:
        return coder.description["preprocessing"], coder.description["data"] | {"name": ""}

    for run, coder in zip(runs, coders, strict=True):
        if data(coder) != data(coders[0]):
            raise PipelineError(
                f"{run} and {runs[0]} had different training or validation scans, so one table would "
                "mislead: evaluate them one at a time"
            )


def _check_folder(folder: Path, sheet: Path) -> None:
    """An earlier evaluation may be replaced, and nothing else."""
    names = folders.contents(folder)
    if any(sheet.exists() and sheet.samefile(folder / name) for name in set(names) & set(FILES)):
        raise PipelineError(f"the evaluation would overwrite its input, {sheet}: choose another --out")
    if (taken := sorted(set(names) & set(FILES))) and len(taken) < len(FILES):
        raise PipelineError(f"{folder} holds {taken[0]}, and no earlier evaluation: choose another --out")


def checked_volumes(rows: Sequence[Row], coder: Autoencoder) -> np.ndarray:
    """The rows' scans on the run's grid, in a temporary file. One error lists those that are refused."""
    if faults := [f"{row.place}: {row.fault}" for row in rows if row.fault]:
        raise preparation.refusal(faults)
    if not rows:
        return np.empty((0, *coder.shape), np.float32)
    paths, places = [row.path for row in rows], [row.place for row in rows]
    volumes = preparation.prepare(paths, coder.read, coder.shape, np.float32, places)
    names = (f"{row.place}: {row.typed}" for row in rows)
    guard.check_all(coder.description["guard"], cohort.each_volume(volumes), names)
    return volumes


def sides_in_run(rows: Sequence[Row], volumes: np.ndarray, known: Sequence[Row]) -> np.ndarray:
    """Each scan's split in the run, known by its voxels or else by its path."""
    sides = {
        key: row.columns["split"]
        for row in reversed(known)
        for key in (row.columns["digest"], row.path.resolve())
    }
    digests = map(cohort.digest, cohort.each_volume(volumes))
    found = [
        sides.get(d) or sides.get(row.path.resolve(), "test") for row, d in zip(rows, digests, strict=True)
    ]
    return np.array(found, str)


def _method(run: str | Path, coder: Autoencoder) -> Method:
    return Method(coder.description["recipe"]["name"], str(run), getattr(coder.model, "depth", None), coder)


def _baselines(volumes: np.ndarray, training: np.ndarray, pca: bool) -> list[Method]:
    if not len(training):
        progress.say("The sheet has none of the training scans, so there are no baselines.")
        return []
    progress.say(f"The baselines learn from the {len(training)} training scans in the sheet")
    methods = [Method("mean", "", None, baselines.fit_mean(volumes, training))]
    if pca:
        methods.append(Method("PCA", "", None, baselines.fit_pca(volumes, CODE_SIZE, training)))
    return methods


def _row(method: Method, errors: np.ndarray, sides: np.ndarray, present: Sequence[str]) -> tables.Row:
    row: tables.Row = {"method": method.name, "run": method.run, "depth": method.depth}
    row["dimensions"] = method.coder.code_size
    for column, measure in enumerate(("rmse", "snr")):
        row |= {f"{side}_{measure}": float(errors[sides == side, column].mean()) for side in present}
    return row
