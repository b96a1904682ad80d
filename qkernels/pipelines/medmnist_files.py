"""Reads MedMNIST's `.npz` files, and downloads those that are missing."""

import sys
import zlib
from contextlib import redirect_stdout
from os.path import expanduser
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

import numpy as np

from .errors import INSTALL_EXTRA, PipelineError
from .published import catalogue
from .storage.data import Dataset, Split


def load(name: str, size: int, root: str | Path = catalogue.DEFAULT_ROOT, test: bool = True) -> Dataset:
    """A set from `root`. Unless `test`, its test split is not even read."""
    entry = catalogue.look_up(name)
    path = Path(expanduser(root)) / (f"{name}.npz" if size == 28 else f"{name}_{size}.npz")
    if not path.exists():
        _download(name, size, path)
    names = ("train", "val", "test") if test else ("train", "val")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            splits = [_split(arrays, split, size, len(entry.classes)) for split in names]
    except (BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
        raise PipelineError(
            f"{path} is not a usable MedMNIST file: {error}. Replace it, or delete it to download it again"
        ) from error
    return Dataset(name, entry.classes, entry.mirror_safe, splits[0], splits[1], splits[2] if test else None)


def _split(arrays: np.lib.npyio.NpzFile, name: str, size: int, classes: int) -> Split:
    volumes, labels = arrays[f"{name}_images"], arrays[f"{name}_labels"].reshape(-1)
    shape = (len(labels), size, size, size)
    if volumes.shape != shape or volumes.dtype != np.uint8:
        raise ValueError(f"{name}_images is {volumes.dtype} {volumes.shape}, but must be uint8 {shape}")
    # AUC is undefined for a class with no volume.
    if (found := np.unique(labels).tolist()) != list(range(classes)):
        raise ValueError(
            f"{name}_labels holds {found}, but must hold each of 0 to {classes - 1} and no other"
        )
    return Split(np.ascontiguousarray(volumes), labels.astype(np.int64))


def _download(name: str, size: int, path: Path) -> None:
    if size not in catalogue.PUBLISHED_SIZES:
        sizes = " or ".join(map(str, catalogue.PUBLISHED_SIZES))
        raise PipelineError(f"{path} does not exist, and MedMNIST has no size {size}: use --size {sizes}")
    try:
        # medmnist prints its import faults, and goes on without its classes.
        with redirect_stdout(sys.stderr):
            import medmnist
        source = getattr(medmnist, medmnist.INFO[name]["python_class"])
    except (ImportError, AttributeError) as error:
        raise PipelineError(
            f"{path} does not exist, and downloading it needs medmnist and torchvision: {INSTALL_EXTRA}, "
            "or give --root the folder that holds the file"
        ) from error
    path.parent.mkdir(parents=True, exist_ok=True)
    # medmnist writes in place, so a broken download would pass for the file next time.
    with TemporaryDirectory(prefix=".download-", dir=path.parent) as scratch:
        try:
            source("val", download=True, root=scratch, size=size)
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # medmnist catches everything
                raise KeyboardInterrupt from None
            url = medmnist.INFO[name]["url" if size == 28 else f"url_{size}"]
            raise PipelineError(
                f"downloading {path.name} failed ({error.__context__ or error}): "
                f"check the network, or save {url} as {path}"
            ) from error
        (Path(scratch) / path.name).replace(path)
