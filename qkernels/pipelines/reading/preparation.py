"""Works through many scans in parallel, with flat memory, and reports every bad one together."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TypeVar

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike

from .. import progress
from ..errors import PipelineError
from ..storage import folders
from . import scan_formats

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 8  # each holds a few copies of a whole scan
_STORED = "prepared-"


def each(items: Iterable[Item], function: Callable[[Item], Result]) -> Iterator[Result | PipelineError]:
    """Each item's result, or its `PipelineError`, in order. Only a few wait in memory.

    Threads suffice: unzipping, reading and resampling all release the interpreter's lock.
    """

    def attempt(item: Item) -> Result | PipelineError:
        try:
            return function(item)
        except PipelineError as error:
            return PipelineError(str(error))  # its traceback would keep the voxels alive

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MOST_THREADS)
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Result | PipelineError]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(attempt, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def faults(
    paths: Sequence[Path],
    function: Callable[[Path], Result],
    places: Sequence[str] | None = None,
    keep: Callable[[Result], object] | None = None,
    label: str = "Checking scans",
) -> list[str]:
    """The errors of `function`, each after its place, such as "row 7". `keep` gets the results in order."""
    found = []
    with progress.bar(label, len(paths)) as advance:
        for n, result in enumerate(each(paths, function)):
            if isinstance(result, PipelineError):
                found.append(f"{places[n]}: {result}" if places else str(result))
            elif keep:
                keep(result)
            advance()
    return found


def refusal(found: Sequence[str]) -> PipelineError:
    count = f"{len(found)} fault{'s' * (len(found) > 1)}"
    return PipelineError("\n  ".join([f"the data has {count}, to be mended first:", *found]))


def prepare(
    paths: Sequence[Path],
    function: Callable[[Path], np.ndarray],
    shape: Sequence[int],
    dtype: DTypeLike,
    places: Sequence[str] | None = None,
    folder: Path | None = None,
    settings: object = None,
) -> np.memmap:
    """`function` of each path, as one read-only `(len(paths), *shape)` array on disk.

    In a `folder`, the array stays until `discard`, and serves every process that asks with unchanged files
    and the same `settings`, whose repr must say all that `function` depends on. Otherwise it is temporary.
    """
    whole = (len(paths), *shape)

    def fill(file: IO[bytes]) -> None:
        def keep(volume: np.ndarray) -> None:
            # Pages written through a mapping would count as this process's memory.
            file.write(np.ascontiguousarray(volume, dtype).reshape(shape).data)

        progress.say(f"Preparing {len(paths)} scans")
        if found := faults(paths, function, places, keep, "Preparing scans"):
            raise refusal(found)
        file.flush()

    if folder is None:
        with TemporaryFile() as temporary:
            fill(temporary)
            return np.memmap(temporary, dtype, "r", shape=whole)

    request = repr((settings, whole, np.dtype(dtype), stamps(paths)))
    stored = folders.scratch_path(folder, _STORED + hashlib.sha256(request.encode()).hexdigest()[:32])
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folders.scratch_path(folder, "preparing")):
        if not stored.exists():
            discard(folder)
            with folders.whole_file(stored) as file:
                fill(file)
        return np.memmap(stored, dtype, "r", shape=whole)


def discard(folder: Path) -> None:
    """Deletes what `prepare` stored, or began to. Arrays that are open stay usable."""
    for path in folder.glob(f"*{folders.OWN_PREFIX}{_STORED}*"):
        path.unlink(missing_ok=True)


def stamps(paths: Iterable[Path]) -> list[list[tuple[str, int, int]]]:
    """Changes when a scan's files do. None is opened."""
    scans = (sorted(path.glob("*")) if os.path.isdir(path) else scan_formats.files(path) for path in paths)
    return [
        [(str(file), (s := file.stat()).st_size, s.st_mtime_ns) for file in files if os.path.exists(file)]
        for files in scans
    ]
