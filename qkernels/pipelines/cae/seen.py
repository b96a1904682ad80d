"""Which of a sheet's scans a run has learnt from, so that none of those is ever scored as unseen."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .. import progress
from ..datasets import splits
from ..errors import PipelineError
from ..reading import preparation
from ..run_folder import SPLIT_SHEET
from ..storage import sheets
from ..storage.sheets import Row
from . import cohort
from .trained import Autoencoder

SIDES = ("train", "val", "test")


def scans_of(run: Path) -> list[Row]:
    """The scans that a run was given."""
    if not (run / SPLIT_SHEET).is_file():
        raise PipelineError(
            f"{run} has no {SPLIT_SHEET} to say which scans it learnt from: give the --out folder of "
            "`qkernels cae train`"
        )
    return sheets.read(run / SPLIT_SHEET)


def called(row: Row) -> str | None:
    """The split that the sheet claims for a scan."""
    return splits.SPELLINGS.get(row.columns.get("split", "").lower())


def checked_volumes(rows: Sequence[Row], coder: Autoencoder, known: Sequence[Row]) -> np.ndarray:
    """The rows' scans on the run's grid, in a temporary file. One error lists those that are refused.

    Those that the run learnt from are never refused, though a later release's guard may be stricter.
    """
    learnt = {row.columns["digest"] for row in known if row.columns["split"] != "test"}

    def read(path: Path) -> np.ndarray:
        volume = coder.on_grid(path)
        if cohort.digest(volume) not in learnt:
            coder.guard.check(volume, path)
        return volume

    if faults := [f"{row.place}: {row.fault}" for row in rows if row.fault]:
        raise preparation.refusal(faults)
    if not rows:
        return np.empty((0, *coder.shape), np.float32)
    paths, places = [row.path for row in rows], [row.place for row in rows]
    return preparation.prepare(paths, read, coder.shape, np.float32, places)


def sides_in_run(rows: Sequence[Row], volumes: np.ndarray, known: Sequence[Row]) -> np.ndarray:
    """Each scan's split in the run, known by its voxels or else by its path. A new scan is a test scan.

    "" is for a scan that must not count: a repeat, or one of a subject that an earlier split has.
    """
    sides = {
        key: row.columns["split"]
        for row in reversed(known)
        for key in (row.columns["digest"], row.path.resolve())
    }
    digests = list(map(cohort.digest, cohort.each_volume(volumes)))
    found = [sides.get(d) or sides.get(row.path.resolve()) for row, d in zip(rows, digests, strict=True)]
    # It may be a training scan that was prepared or saved again, which would flatter the test score.
    strangers = [row for row, side in zip(rows, found, strict=True) if not side and called(row) in SIDES[:2]]
    if strangers:
        raise PipelineError(
            f"the sheet has {len(strangers)} training or validation scans that the run does not know, such "
            f"as {strangers[0].typed} ({strangers[0].place}): list the files that it was given, or, if it "
            "has never seen these, call them test or delete the split column"
        )
    result = np.array([side or "test" for side in found], str)
    subjects = np.array(list(map(_subject, rows)), str)
    for place, side in enumerate(SIDES[:2]):
        seen = {_subject(row) for row in known if row.columns["split"] == side}
        seen = (seen | set(subjects[result == side])) - {""}
        result[np.isin(result, SIDES[place + 1 :]) & np.isin(subjects, list(seen))] = ""
    if left := np.count_nonzero(result == ""):
        progress.say(f"Leaving out {left} of the scans, since the run has seen others of the same subjects")
    repeats = np.setdiff1d(np.arange(len(rows)), np.unique(digests, return_index=True)[1])
    if len(repeats):
        progress.say(f"Leaving out {len(repeats)} of the rows, since they repeat an earlier row's scan")
    result[repeats] = ""
    return result


def _subject(row: Row) -> str:
    """The run's sheet has an apostrophe before a name that a spreadsheet would take for a formula."""
    return splits.subject_of(row).removeprefix("'")
