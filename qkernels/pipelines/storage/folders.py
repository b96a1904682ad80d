"""Output folders: one writer at a time, whole files only, and a version on what they hold."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from filelock import FileLock, Timeout

from ..errors import PipelineError

OWN_PREFIX = ".qkernels-"  # the lock, and files that are still being written


def scratch_path(folder: Path, name: str) -> Path:
    return folder / f"{OWN_PREFIX}{name}"


def contents(folder: Path) -> list[str]:
    """The names in a folder, apart from the lock and unfinished writes."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise PipelineError(f"{folder} is a file, but the output is a folder: choose another --out")
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith(OWN_PREFIX))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other writers out. The system frees the lock of a killed process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(scratch_path(folder, "lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise PipelineError(f"another command is writing {folder}: wait, or choose another --out") from None
    try:
        yield
    finally:
        lock.release()


def check_unlocked(folder: Path) -> None:
    if scratch_path(folder, "lock").exists():
        with locked(folder):
            pass


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """A file to write. Whatever goes wrong, `path` has either its old content or the new."""
    partial = scratch_path(path.parent, path.name)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write names no file
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with whole_file(path) as file:
        file.write(content)


def as_json(value: Any) -> bytes:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    return text.encode(errors="backslashreplace")  # a file name that is not UTF-8 gets JSON's own escapes


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise PipelineError(
            f"{path} is not valid JSON ({error}): restore it, or use another folder"
        ) from error


class Format(NamedTuple):
    """A kind of JSON file that says what it is."""

    name: str
    version: int

    def encode(self, fields: dict[str, Any]) -> bytes:
        return as_json({"format": self.name, "format_version": self.version, **fields})

    def read(self, path: Path) -> dict[str, Any]:
        """The fields, without the two that name the format."""
        return self.fields(read_json(path), path)

    def fields(self, fields: Any, path: Path) -> dict[str, Any]:
        """The same, of JSON that was found in `path`."""
        named = isinstance(fields, dict) and fields.pop("format", None) == self.name
        if not named or not isinstance(version := fields.pop("format_version", None), int):
            raise PipelineError(f"{path} is not a {self.name} file: use another folder")
        if version > self.version:
            raise PipelineError(
                f"{path} has {self.name} format {version}, but this release reads up to format "
                f"{self.version}: upgrade qkernels"
            )
        return fields
