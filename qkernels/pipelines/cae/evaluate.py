"""The paper's Table I and figures, for finished runs beside the baselines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import progress
from ..datasets import splits
from ..errors import PipelineError
from ..reading import preparation
from ..reports import tables
from ..storage import folders, sheets, store
from ..storage.sheets import Row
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
    overwrite: bool = False,
) -> list[tables.Row]:
    """Scores runs that share their training scans, writes `FILES` in `out`, and returns the table.

    The scans are those that the first run was given, or those of `sheet`, as `sides_in_run` sorts them.
    """
    folder, coders = Path(out), [trained.load(run, device) for run in runs]
    _check_alike(runs, coders)
    _check_folder(folder, Path(sheet or Path(runs[0]) / cohort.SPLIT_SHEET), overwrite)
    first, known = coders[0], scans_of(Path(runs[0]))
    rows = known if sheet is None else sheets.read(sheet)
    if not test:
        rows = [row for row in rows if _called(row) != "test"]
    if sheet is None and (lost := [row for row in rows if not row.path.exists()]):
        raise PipelineError(
            f"{len(lost)} of the run's scans are no longer where they were, such as {lost[0].path}: "
            "name a CSV that lists them after the run"
        )
    volumes = checked_volumes(rows, first)
    sides = sides_in_run(rows, volumes, known)
    scored = [number for number, side in enumerate(sides) if side in (SIDES if test else SIDES[:2])]
    if not scored:
        raise PipelineError(f"{sheet} has no scan to score: list other subjects, or leave out --no-test")

    methods = [_method(run, coder) for run, coder in zip(runs, coders, strict=True)]
    methods += _baselines(first, known, volumes, np.flatnonzero(sides == "train"), pca)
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


def _check_folder(folder: Path, sheet: Path, overwrite: bool) -> None:
    taken = [folder / name for name in folders.contents(folder) if name in FILES]
    if sheet.exists() and any(map(sheet.samefile, taken)):
        raise PipelineError(f"the evaluation would overwrite its input, {sheet}: choose another --out")
    if taken and not overwrite:
        raise PipelineError(f"{taken[0]} already exists: choose another --out, or pass --overwrite")


def scans_of(run: Path) -> list[Row]:
    """The scans that a run was given."""
    if not (run / cohort.SPLIT_SHEET).is_file():
        raise PipelineError(
            f"{run} has no {cohort.SPLIT_SHEET} to say which scans it learnt from: give the --out folder of "
            "`qkernels cae train`"
        )
    return sheets.read(run / cohort.SPLIT_SHEET)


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
    """Each scan's split in the run, known by its voxels or else by its path.

    A new scan is a test scan. One of a subject that an earlier split has is in none, which is "".
    """
    sides = {
        key: row.columns["split"]
        for row in reversed(known)
        for key in (row.columns["digest"], row.path.resolve())
    }
    digests = map(cohort.digest, cohort.each_volume(volumes))
    found = [sides.get(d) or sides.get(row.path.resolve()) for row, d in zip(rows, digests, strict=True)]
    # It may be a training scan that was prepared or saved again, which would flatter the test score.
    strangers = [row for row, side in zip(rows, found, strict=True) if not side and _called(row) in SIDES[:2]]
    if strangers:
        raise PipelineError(
            f"the sheet has {len(strangers)} training or validation scans that the run does not know, such "
            f"as {strangers[0].typed} ({strangers[0].place}): list the files that it was given, or, if it "
            "has never seen these, call them test or delete the split column"
        )
    result = np.array([side or "test" for side in found], str)
    subjects = np.array([row.subject.casefold() for row in rows], str)
    for place, side in enumerate(SIDES[:2]):
        seen = {row.subject.casefold() for row in known if row.columns["split"] == side}
        seen = (seen | set(subjects[result == side])) - {""}
        result[np.isin(result, SIDES[place + 1 :]) & np.isin(subjects, list(seen))] = ""
    if left := np.count_nonzero(result == ""):
        progress.say(f"Leaving out {left} of the scans, since the run has seen others of the same subjects")
    return result


def _called(row: Row) -> str | None:
    return splits.SPELLINGS.get(row.columns.get("split", "").lower())


def _method(run: str | Path, coder: Autoencoder) -> Method:
    return Method(coder.description["recipe"]["name"], str(run), getattr(coder.model, "depth", None), coder)


def _baselines(
    coder: Autoencoder, known: Sequence[Row], volumes: np.ndarray, training: np.ndarray, pca: bool
) -> list[Method]:
    """Fitted to the run's training scans: those at `training`, or if these are not all, the run's files."""
    wanted = [row for row in known if row.columns["split"] == "train"]
    if len(training) != len(wanted):
        if not all(row.path.exists() for row in wanted):
            progress.say("The run's training scans have moved: list them all in the CSV to get baselines.")
            return []
        volumes, training = checked_volumes(wanted, coder), np.arange(len(wanted))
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
