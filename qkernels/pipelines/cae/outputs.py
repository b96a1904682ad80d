"""Files made from scans. None may replace an input, or another output unless that is asked for."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import progress
from ..errors import PipelineError
from ..reading import scan_formats, scans
from ..storage import folders

Paths = str | Path | Iterable[str | Path]


class Written(NamedTuple):
    """One scan's output, or why there is none."""

    path: Path | None
    error: str | None = None


def listed(paths: Paths) -> list[Path]:
    return [Path(os.path.expanduser(path)) for path in ([paths] if isinstance(paths, str | Path) else paths)]


def _identity(path: Path) -> tuple[int, int] | None:
    """Equal for two names of one file, through links and on file systems that ignore case."""
    return ((status := path.stat()).st_dev, status.st_ino) if os.path.exists(path) else None


def _stem(name: str) -> str:
    return name[: len(name) - len(scan_formats.suffix(Path(name)))]


def _check_absent(files: Iterable[Path], prefix: str = "") -> None:
    for file in files:
        if os.path.lexists(file):
            raise PipelineError(f"{prefix}{file} already exists: write elsewhere, or pass --overwrite")


def _check_clashes(planned: dict[Path, list[Path]]) -> None:
    inputs = {_identity(file) for source in planned for file in scan_formats.files(source)} - {None}
    makers: dict[str, Path] = {}
    for source, files in planned.items():
        for file in files:
            if _identity(file) in inputs:
                raise PipelineError(f"{file} is an input, and would be overwritten: choose another --out")
            if (other := makers.setdefault(file.name.casefold(), source)) != source:
                raise PipelineError(
                    f"{other} and {source} would both be written to {file}: "
                    "rename one, or give each its own command and --out"
                )


def write_each(
    paths: Paths,
    out: str | Path,
    write: Callable[..., None],
    label: str,
    overwrite: bool,
    beside: Sequence[str] = (),
) -> list[Written]:
    """Calls `write(source, target, *others)`, where `others` are named as the target but end as `beside` do.

    Names that clash are refused before anything is written.
    """
    sources, out = listed(paths), Path(os.path.expanduser(out))
    firsts: dict[str, Path] = {}
    # A scan may be named twice, as `raw/*` names both files of a pair.
    sources = [firsts.setdefault(os.path.abspath(scan_formats.files(s)[0]), s) for s in sources]
    targets = {source: out / scans.output_name(source) for source in sources}
    others = {s: [out / (_stem(target.name) + ending) for ending in beside] for s, target in targets.items()}
    planned = {source: [*scan_formats.files(target), *others[source]] for source, target in targets.items()}
    folders.contents(out)  # refuses a file
    _check_clashes(planned)

    results: dict[Path, Written] = {}
    with folders.locked(out), progress.bar(label, len(targets)) as advance:
        for source, target in targets.items():
            try:
                _check_absent([] if overwrite else planned[source], f"{source}: ")
                write(source, target, *others[source])
                results[source] = Written(target)
            except PipelineError as error:
                results[source] = Written(None, str(error))
            advance()
    return [results[source] for source in sources]


def picture_writer(picture: str | Path, overwrite: bool) -> Callable[[bytes], None]:
    """Checks the name before any work. No scan or index has one that passes, so no input is replaced."""
    path = Path(os.path.expanduser(picture))
    if path.suffix.lower() != ".png" or path.is_dir():
        raise PipelineError(f"the picture {path} must be a file whose name ends in .png")
    if os.path.isfile(path.parent):
        raise PipelineError(f"the picture's folder {path.parent} is a file: write elsewhere")
    _check_absent([] if overwrite else [path])

    def write(content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        folders.write_whole(path, content)

    return write
