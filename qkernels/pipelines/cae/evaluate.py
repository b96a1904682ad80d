"""The paper's Table I and figures, for finished runs beside the baselines."""

from collections.abc import Sequence
from os.path import expanduser
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import progress
from ..errors import PipelineError
from ..reports import tables
from ..run_folder import SPLIT_SHEET
from ..storage import folders, sheets, store
from ..storage.sheets import Row
from . import baselines, figures, measures, seen
from .seen import SIDES
from .trained import Autoencoder

FILES = TABLE, ERRORS, SLICES, PROFILES = "table.csv", "errors.csv", "slices.png", "profiles.png"
_MEASURES = ("rmse", "snr")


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

    The scans are those that the first run was given, or those of `sheet`, as `seen.sides_in_run` sorts them.
    """
    folder, coders = Path(expanduser(out)), [Autoencoder(run, device) for run in runs]
    _check_alike(coders)
    first, known = coders[0], seen.scans_of(coders[0].folder)
    _check_folder(folder, Path(expanduser(sheet or first.folder / SPLIT_SHEET)), overwrite)
    rows = [row for row in (sheets.read(sheet) if sheet else known) if test or seen.called(row) != "test"]
    if sheet is None and (lost := [row for row in rows if not row.path.exists()]):
        raise PipelineError(
            f"{len(lost)} of the run's scans are no longer where they were, such as {lost[0].path}: "
            "name a CSV that lists them after the run"
        )
    with folders.locked(folder):  # first, so that a folder that cannot be written wastes no work
        volumes = seen.checked_volumes(rows, first, known)
        sides = seen.sides_in_run(rows, volumes, known)
        present = [side for side in SIDES if side in sides and (test or side != "test")]
        if not present:
            raise PipelineError(f"{sheet} has no scan to score: list other subjects, or leave out --no-test")
        scored = np.flatnonzero(np.isin(sides, present)).tolist()
        methods = [*map(_method, coders), *_baselines(first, known, volumes, sides == "train", pca)]
        errors = _errors(methods, volumes, scored, first.scale)

        table = [_row(method, own, sides, present) for method, own in zip(methods, errors, strict=True)]
        by_scan = [
            {"path": rows[n].typed, "split": str(sides[n]), "method": method.name, "run": method.run}
            | dict(zip(_MEASURES, own[n].tolist(), strict=True))
            for n in scored
            for method, own in zip(methods, errors, strict=True)
        ]
        ranked = sorted(np.flatnonzero(sides == present[-1]).tolist(), key=lambda n: errors[0, n, 0])
        cases = {
            f"{rows[n].path.name}: the {rank} {sides[n]} scan": _versions(methods, volumes[n], first.scale)
            for rank, n in {"median": ranked[len(ranked) // 2], "worst": ranked[-1]}.items()
        }
        files = {
            TABLE: tables.as_csv(table).encode(errors="surrogateescape"),
            ERRORS: tables.as_csv(by_scan).encode(errors="surrogateescape"),
            SLICES: figures.slices(cases, first.affine),
            PROFILES: figures.profiles(cases, first.affine),
        }
        for name, content in files.items():
            folders.write_whole(folder / name, content)
    return table


def _check_alike(coders: Sequence[Autoencoder]) -> None:
    def data(coder: Autoencoder) -> tuple[Any, ...]:
        return coder.description["preprocessing"], coder.description["data"] | {"name": ""}

    for coder in coders:
        if data(coder) != data(coders[0]):
            raise PipelineError(
                f"{coder.folder} and {coders[0].folder} had different training or validation scans, so one "
                "table would mislead: evaluate them one at a time"
            )


def _check_folder(folder: Path, sheet: Path, overwrite: bool) -> None:
    taken = [folder / name for name in folders.contents(folder) if name in FILES]
    if sheet.exists() and any(map(sheet.samefile, taken)):
        raise PipelineError(f"the evaluation would overwrite its input, {sheet}: choose another --out")
    if taken and not overwrite:
        raise PipelineError(f"{taken[0]} already exists: choose another --out, or pass --overwrite")


def _method(coder: Autoencoder) -> Method:
    depth = getattr(coder.model, "depth", None)
    return Method(coder.description["recipe"]["name"], str(coder.folder), depth, coder)


def _baselines(
    coder: Autoencoder, known: Sequence[Row], volumes: np.ndarray, is_training: np.ndarray, pca: bool
) -> list[Method]:
    """Fitted to the run's training scans: those among `volumes`, or if these are not all, the run's files."""
    wanted = list({row.columns["digest"]: row for row in known if row.columns["split"] == "train"}.values())
    training = np.flatnonzero(is_training)
    if len(training) != len(wanted):
        if not all(row.path.exists() for row in wanted):
            progress.say("The run's training scans have moved: list them all in the CSV to get baselines.")
            return []
        volumes, training = seen.checked_volumes(wanted, coder, known), np.arange(len(wanted))
    methods = [Method("mean", "", None, baselines.fit_mean(volumes, training))]
    if pca:
        methods.append(Method("PCA", "", None, baselines.fit_pca(volumes, chosen=training)))
    return methods


def _errors(methods: Sequence[Method], volumes: np.ndarray, scored: list[int], scale: float) -> np.ndarray:
    """`(methods, volumes, _MEASURES)`, with NaN for a volume that is not scored."""
    errors = np.full((len(methods), len(volumes), len(_MEASURES)), np.nan)
    progress.say(f"Scoring {len(scored)} scans")
    with progress.bar("Scoring", len(scored)) as advance:
        for number in scored:
            volume = np.array(volumes[number])
            store.release(volumes)
            for method, own in zip(methods, errors, strict=True):
                pair = (torch.from_numpy(v)[None] / scale for v in (volume, method.reconstruct(volume)))
                own[number] = measures.errors(*pair)[0]
            advance()
    return errors


def _versions(methods: Sequence[Method], volume: np.ndarray, scale: float) -> dict[str, np.ndarray]:
    return {"input": volume / scale} | {m.title: m.reconstruct(volume) / scale for m in methods}


def _row(method: Method, errors: np.ndarray, sides: np.ndarray, present: Sequence[str]) -> tables.Row:
    row: tables.Row = {"method": method.name, "run": method.run, "depth": method.depth}
    row["dimensions"] = method.coder.code_size
    for column, measure in enumerate(_MEASURES):
        row |= {f"{side}_{measure}": float(errors[sides == side, column].mean()) for side in present}
    return row
