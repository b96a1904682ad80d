"""What surrounds a run on a user's scans. They take minutes to prepare, so every refusal comes first."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from .. import progress, run_folder
from ..errors import PipelineError
from ..reading import preparation
from ..run_folder import Run
from ..storage import folders
from ..storage.sheets import Row
from . import resumption, team

Data = TypeVar("Data")


def attempt(
    source: Path,
    folder: Path,
    options: object,
    listed: Callable[[], list[Row] | None],
    load: Callable[[list[Row] | None], Data],
    training: Callable[[Data], np.ndarray],
    train: Callable[[Data], Run],
    overwrite: bool = False,
    resume: bool = False,
) -> Run:
    """`train(load(listed()))`, unless the run to resume was finished on these very files and `options`.

    The repr of `options` must hold all else that the run depends on. `training` picks the data's training
    volumes. Under torchrun, only the leader lists and loads. Scans that `load` prepared in `folder` stay for
    as long as there is a run to resume.
    """
    receipt, request = folders.scratch_path(folder, "finished"), ""

    def signature() -> bytes:
        description = (folder / run_folder.DESCRIPTION).read_bytes()
        return hashlib.sha256(request.encode() + description).hexdigest().encode()

    def begin() -> Data | Run:
        nonlocal request
        run_folder.check_free(folder, overwrite, resume)
        if source.resolve() == (folder / run_folder.SPLIT_SHEET).resolve():
            raise PipelineError(f"the run would overwrite its input, {source}: choose another --out")
        if rows := listed():
            request = repr((options, rows, preparation.stamps(row.path for row in rows)))
        if request and resume and receipt.is_file() and not run_folder.is_unfinished(folder):
            run_folder.recover(folder)
            if run_folder.is_finished(folder) and receipt.read_bytes() == signature():
                progress.say(f"The run in {folder} is already finished.")
                return run_folder.load(folder)
        if rows and resumption.goes_on(folder, overwrite, resume):
            return resumption.as_begun(folder, rows, load, training)
        return load(rows)

    begun = team.share(begin)
    try:
        run = begun if isinstance(begun, Run) else train(begun)
    finally:
        if team.leads() and not run_folder.is_unfinished(folder):
            preparation.discard(folder)
    if request and run is not begun:
        with suppress(OSError):  # it only saves time, and the run is complete without it
            folders.write_whole(receipt, signature())
    return run
