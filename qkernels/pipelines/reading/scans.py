"""The one scan reader: a file or a DICOM folder in, a checked volume with its place in space out."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from ..errors import PipelineError
from . import scan_formats
from .resampling import resampled
from .scan_formats import Header, Unusable

MOST_VOXELS = 1024**3


class Scan(NamedTuple):
    voxels: np.ndarray  # (X, Y, Z), float32 and finite, in the file's own order and units
    affine: np.ndarray  # (4, 4): from a voxel's indices to its centre, in RAS millimetres


def read(path: str | Path) -> Scan:
    """Voxels that are not finite become 0, the background. A `PipelineError` names the file and its fault."""
    with blamed_on(path):
        header = _checked_header(Path(path))
        return Scan(checked_voxels(header.voxels().reshape(header.shape[:3])), header.affine)


def grid(path: str | Path) -> tuple[tuple[int, ...], np.ndarray]:
    """The shape and affine that `read` would give, from the header alone."""
    with blamed_on(path):
        header = _checked_header(Path(path))
        return header.shape[:3], header.affine


def resample(scan: Scan, shape: Sequence[int], affine: np.ndarray, background: float | None = 0.0) -> Scan:
    """Trilinear, smoothed first where the new voxels are larger. A mere change of voxel order is exact.

    What lies outside the scan gets `background`, or the nearest voxel's value if that is None.
    """
    voxels = resampled(scan.voxels, np.linalg.solve(scan.affine, affine), shape, background)
    return Scan(voxels, np.asarray(affine, float))


def output_name(path: str | Path) -> str:
    """The name for a result made from `path`: its own, except that DICOM becomes NIfTI."""
    path = Path(os.path.abspath(path))
    return path.name if scan_formats.suffix(path) and not path.is_dir() else f"{path.name}.nii.gz"


def write(scan: Scan, path: str | Path) -> None:
    """Replaces `path`, whole or not at all, in the format that its name says and the voxels' own type.

    Some formats write a second file: `scan_formats.files` names both.
    """
    from ..storage import folders  # needs the medical extra, which the demo does without

    path = Path(path)
    if not scan_formats.suffix(path):
        raise PipelineError(f"{path}: the name must end in one of {', '.join(scan_formats.SUFFIXES)}")
    with TemporaryDirectory(prefix=folders.OWN_PREFIX, dir=path.parent) as scratch:
        scan_formats.save(scan.voxels, scan.affine, Path(scratch) / path.name)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.with_name(file.name))


@contextmanager
def blamed_on(source: object) -> Iterator[None]:
    """Turns whatever goes wrong in reading into an error that names `source`."""
    try:
        yield
    except Unusable as error:
        raise PipelineError(f"{source}: {error}") from None
    except ImportError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise PipelineError(f"{source}: cannot be opened ({error})") from error
    except MemoryError:
        raise PipelineError(f"{source}: does not fit in memory: crop it, or free some memory") from None
    except Exception as error:  # damaged files raise a dozen types, and those differ between versions
        detail = scan_formats.gist(error)
        raise PipelineError(
            f"{source}: is truncated or damaged: copy or export it again ({detail})"
        ) from error


def check_shape(shape: Sequence[int]) -> None:
    size = " × ".join(map(str, shape))
    if math.prod(shape[3:]) > 1:
        raise Unusable(f"is a 4D series or has several channels ({size}): save the one volume that you want")
    if len(shape) < 3 or min(shape[:3]) < 2 or min(shape) < 1:
        raise Unusable(f"is not a 3D volume ({size}): give a whole scan, or the folder of a DICOM series")
    if math.prod(shape) > MOST_VOXELS:
        raise Unusable(f"has {size} voxels, but the limit is {MOST_VOXELS:,}: crop it or downsample it")


def checked_voxels(stored: np.ndarray) -> np.ndarray:
    """As float32, with 0 for what is not finite."""
    if stored.dtype.kind not in "buif":
        raise Unusable(f"has voxels of type {stored.dtype}, but each must be one real number: convert it")
    voxels = stored.astype(np.float32, copy=False)
    finite = np.isfinite(voxels)
    if not finite.any():
        raise Unusable("has no finite value, so there is no image: export it again")
    if not finite.all():
        voxels = np.where(finite, voxels, np.float32(0))
    if (low := voxels.min()) == voxels.max():
        raise Unusable(f"is constant (every voxel is {low:g}), so there is no image: export it again")
    return voxels


def _checked_header(path: Path) -> Header:
    if not path.exists():
        raise Unusable("does not exist: check the path")
    header = scan_formats.header(path)
    check_shape(header.shape)
    if not np.isfinite(header.affine).all() or np.linalg.matrix_rank(header.affine[:3, :3]) < 3:
        raise Unusable("has no usable voxel size or orientation in its header: export it again")
    return header
