"""Hands each format to the library that reads it rightly: nibabel or SimpleITK.

SimpleITK also opens NIfTI and Analyze, and TorchIO asks it first. But it fills a truncated NIfTI file with
zeros, refuses a sheared one, and swaps front and back in Analyze. Each library loads on first use.
"""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

_NIBABEL = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz", ".mgz", ".mgh")
_ITK = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
SUFFIXES = (*_NIBABEL, *_ITK)
_VOXEL_FILES = {".hdr": ".img", ".hdr.gz": ".img.gz", ".nhdr": ".raw", ".mhd": ".raw"}
_COMPRESSED_FILES = {".nhdr": ".raw.gz", ".mhd": ".zraw"}
_HEADER_FILES = {".img": ".hdr", ".img.gz": ".hdr.gz"}
_MILLIMETRES = {1: 1e3, 3: 1e-3}  # in NIfTI's metre and micron, by their codes
_FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])  # between ITK's LPS and RAS
_NRRD_LOCK = Lock()


class Unusable(Exception):
    """A scan's fault, worded to follow its name."""


class Header(NamedTuple):
    shape: tuple[int, ...]  # the three axes in space, then any others
    affine: np.ndarray
    voxels: Callable[[], np.ndarray]


def suffix(path: Path) -> str:
    """The one of `SUFFIXES` that the name ends in, or "". DICOM files are named anyhow."""
    return next((ending for ending in SUFFIXES if path.name.lower().endswith(ending)), "")


def files(path: Path) -> list[Path]:
    """The header's file and then the voxels', or the one file that holds both."""
    ending = suffix(path)

    def renamed(other: str) -> Path:
        shouted = path.suffix.isupper() and ending in _NIBABEL
        return path.with_name(path.name[: -len(ending)] + (other.upper() if shouted else other))

    if ending in _HEADER_FILES:
        return [renamed(_HEADER_FILES[ending]), path]
    if ending in _COMPRESSED_FILES and os.path.exists(compressed := renamed(_COMPRESSED_FILES[ending])):
        return [path, compressed]
    return [path, renamed(_VOXEL_FILES[ending])] if ending in _VOXEL_FILES else [path]


def is_dicom(path: Path) -> bool:
    """Whether a file claims to be a DICOM image. Its reader passes over damaged ones in silence."""
    if not path.is_file() or path.name.startswith(".") or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in (".dcm", ".ima") or file.read(132)[128:] == b"DICM"


def header(path: Path) -> Header:
    if path.is_dir():
        return _series(path)
    if suffix(path) in _NIBABEL:
        return _by_nibabel(path)
    if suffix(path) or is_dicom(path):
        return _by_itk(path, _ITK.get(suffix(path), "GDCMImageIO"))
    raise Unusable("is not a scan in a known format: use NIfTI, Analyze, NRRD, MHA, MGZ or a DICOM folder")


def save(voxels: np.ndarray, affine: np.ndarray, path: Path) -> None:
    if suffix(path) in _NIBABEL:
        import nibabel

        nifti = nibabel.Nifti1Image(voxels, affine)
        nifti.header.set_xyzt_units("mm")
        nibabel.save(nifti, path)
        return
    # The header names its voxels' file, where ITK reads % or LIST as a list of files and `a:` as a drive.
    # MetaImage's writer crashes at a % even in a folder's name.
    misread = len(files(path)) > 1 and re.search(r"%|^(LIST|\s|.:)", path.name)
    if misread or (suffix(path) == ".mhd" and "%" in str(path)):
        raise OSError(
            f"{path.name} cannot be written: that format allows no % in a path, and no name that starts "
            "with LIST, a space or a drive: rename it"
        )
    itk, lps = _itk(), _FLIP @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image = itk.GetImageFromArray(voxels.T)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    written = path.with_suffix(suffix(path))  # ITK knows its suffixes only in lower case
    try:
        with _turn(kind := _ITK[suffix(path)]):
            itk.WriteImage(image, _itk_name(written), imageIO=kind)
    except (RuntimeError, Unusable) as error:
        raise OSError(f"{path.name} could not be written: {gist(error)}") from error
    written.replace(path)


def gist(error: Exception) -> str:
    """A library's message on one line, without ITK's source files and addresses."""
    text = str(error).strip() or type(error).__name__
    lines = re.split(r"ITK ERROR: \S+ |sitk::ERROR: ", text)[-1].splitlines()
    return lines[-1] if lines[-1].startswith("[nrrd]") else lines[0]


def _by_nibabel(path: Path) -> Header:
    import nibabel

    ending = path.name[-len(suffix(path)) :].split(".")[1]
    if not (ending.islower() or ending.isupper()):  # nibabel would look for another file
        raise Unusable(f"has a suffix in mixed case: rename it to end in {suffix(path)}")
    image: Any = nibabel.load(path.absolute(), mmap=False)  # or it takes ~x.nii for a user's home
    affine = np.array(image.affine, float)
    if isinstance(image.header, nibabel.Nifti1Header):
        affine[:3] *= _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1)
        # With a sform, nibabel ignores the qform, whose handedness is the sign of pixdim[0].
        both = image.header["sform_code"] and image.header["qform_code"]
        if both and image.header["pixdim"][0] * np.linalg.det(affine) < 0:
            raise Unusable(
                "has a qform and a sform that mirror each other, so left and right are unknown: "
                "copy the correct one over the other"
            )

    def voxels() -> np.ndarray:
        with nibabel.openers.ImageOpener(image.file_map["image"].filename) as file:
            image.dataobj.file_like = file
            real = image.get_data_dtype().kind in "uif"
            stored = np.asarray(image.dataobj, np.float32 if real else None)
            file.read(2**20)  # gzip checks its sum only on reaching the end
        return stored

    return Header(tuple(map(int, image.shape)), affine, voxels)


def _itk() -> Any:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)  # those that matter are errors here
    return SimpleITK


def _itk_name(path: Path) -> str:
    """SimpleITK aborts the process when given a name that is not valid text."""
    if str(path).encode(errors="replace").decode() != str(path):
        raise Unusable("has a path that is not valid UTF-8: rename it")
    return str(path)


def _turn(kind: str) -> AbstractContextManager:
    """ITK's NRRD library keeps its errors in one global list, and crashes if two threads reach it."""
    return _NRRD_LOCK if kind == "NrrdImageIO" else nullcontext()


def _by_itk(path: Path, kind: str) -> Header:
    itk = _itk()
    reader = itk.ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(_itk_name(path))
    with _turn(kind):
        reader.ReadImageInformation()
    axes, channels, lps = reader.GetDimension(), reader.GetNumberOfComponents(), np.eye(4)
    if axes >= 3:
        lps[:3, :3] = (np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing())[:3, :3]
        lps[:3, 3] = reader.GetOrigin()[:3]
    shape = (*reader.GetSize(), *[1] * (3 - axes), *[channels] * (channels > 1))

    def voxels() -> np.ndarray:
        with _turn(kind):
            return itk.GetArrayFromImage(reader.Execute()).T

    return Header(shape, _FLIP @ lps, voxels)


def _numberless(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _series(folder: Path) -> Header:
    reader = _itk().ImageSeriesReader
    if (count := len(reader.GetGDCMSeriesIDs(_itk_name(folder)))) > 1:
        raise Unusable(f"holds {count} DICOM series, but a scan is one: put each series in its own folder")
    names = [Path(name).name for name in reader.GetGDCMSeriesFileNames(str(folder))]  # in order of position
    patterns = set(map(_numberless, names))
    for file in sorted(set(folder.iterdir()) - {folder / name for name in names}):
        # A file cut off before its marker is known only by a name like the slices'.
        if is_dicom(file) or (file.is_file() and _numberless(file.name) in patterns):
            raise Unusable(f"its file {file.name} is truncated, damaged or no image: replace or remove it")
    if not names:
        raise Unusable("is a folder with no DICOM series directly in it: give a scan's file or series folder")
    slices = [_by_itk(folder / name, "GDCMImageIO") for name in names]
    first = slices[0]
    if len(slices) == 1:  # one file can hold every frame
        return first
    if any(
        s.shape != first.shape or not np.allclose(s.affine[:3, :2], first.affine[:3, :2], atol=1e-3)
        for s in slices
    ):
        raise Unusable("has slices of several sizes or orientations: remove localisers from the series")
    places = np.array([s.affine[:3, 3] for s in slices])
    if first.shape[2] > 1 or len(np.unique(places.round(3), axis=0)) < len(places):
        raise Unusable("is a 4D series, with several slices at one place: keep the one volume that you want")
    # ITK's own series reader would drop a gantry's tilt, and stretch the slices over a gap.
    affine = first.affine.copy()
    affine[:3, 2] = step = (places[-1] - places[0]) / (len(places) - 1)
    if np.linalg.norm(np.diff(places, axis=0) - step, axis=1).max() > 0.15 * np.linalg.norm(step):
        raise Unusable("has missing or unevenly spaced slices: export the whole series again")
    shape = (*first.shape[:2], len(slices), *first.shape[3:])
    return Header(shape, affine, lambda: np.concatenate([s.voxels().T for s in slices], dtype=np.float32).T)
