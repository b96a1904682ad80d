"""Tells which paths lead to one image, from the files' bytes alone."""

import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

from . import scan_formats


def identities(paths: Sequence[Path]) -> list[Hashable]:
    """Equal for two paths to one image, be it through a link, a copy, or the other file of a pair."""
    contents = {path: _voxel_files(path) for path in paths}
    sizes = {files: sum(file.stat().st_size for file in files) for files in contents.values()}
    shared = Counter(sizes.values())
    keys = {files: _digests(files) if size and shared[size] > 1 else files for files, size in sizes.items()}
    return [keys[contents[path]] or Path(os.path.realpath(path)) for path in paths]


def _voxel_files(path: Path) -> tuple[Path, ...]:
    """Empty if they cannot be opened, which the reader will report."""
    try:
        if path.is_dir():
            files = sorted(filter(scan_formats.is_dicom, path.iterdir()))
        else:
            files = scan_formats.files(path)[-1:]
        files = [file.resolve(strict=True) for file in files]
    except (OSError, RuntimeError, ValueError):
        return ()
    return tuple(file for file in files if file.is_file() and os.access(file, os.R_OK))


def _digests(files: Sequence[Path]) -> frozenset[bytes]:
    digests = set()
    for file in files:
        with file.open("rb") as stream:
            digests.add(hashlib.file_digest(stream, "sha256").digest())
    return frozenset(digests)
