"""Small scans in every format, written by their own libraries and not by the package."""

import locale

import numpy as np
import pytest

from .files import needs_extra, real_root

needs_extra()
nibabel = pytest.importorskip("nibabel", reason="needs the medical extra")
itk = pytest.importorskip("SimpleITK", reason="needs the medical extra")

AFFINE = np.array([[2, 0, 0, -11], [0, 1.5, 0, 7], [0, 0, 3, -20], [0, 0, 0, 1]])


def sample(name):
    return real_root().parent / "formats" / name


def head(seed=0, shape=(12, 14, 10)):
    """Whole numbers up to 255 on a zero background, with no symmetry."""
    voxels = np.zeros(shape, np.float32)
    inside = voxels[2:-1, 1:-3, 2:-2]
    inside[:] = np.random.default_rng(seed).integers(20, 120, inside.shape)
    inside[:3, :4] += 130
    return voxels


def as_itk(voxels, affine):
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image = itk.GetImageFromArray(voxels.T)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    return image


def save(path, voxels=None, affine=AFFINE):
    voxels = head() if voxels is None else voxels
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".nrrd", ".nhdr", ".mha", ".mhd"):
        itk.WriteImage(as_itk(voxels, affine), str(path))
    elif path.suffix:
        nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    else:
        save_dicom(path, voxels, affine)
    return path


def save_dicom(folder, voxels, affine=AFFINE, series=1, prefix="IM"):
    """Files without a suffix, whose names run against their positions."""
    folder.mkdir(exist_ok=True)
    image, writer = as_itk(voxels.astype(np.int16), affine), itk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    depth = voxels.shape[2]
    usual_locale = locale.setlocale(locale.LC_ALL)  # GDCM's writer leaves the process in the "C" locale
    for k in range(depth):
        piece = itk.GetImageFromArray(voxels[:, :, k].T.astype(np.int16))
        piece.SetSpacing(image.GetSpacing()[:2])
        tags = {
            "0008|0060": "CT",
            "0020|000d": "1.2.826.0.1.3680043.2.1125.9",
            "0020|000e": f"1.2.826.0.1.3680043.2.1125.9.{series}",
            "0020|0032": "\\".join(f"{x:.6f}" for x in image.TransformIndexToPhysicalPoint((0, 0, k))),
            "0020|0037": "\\".join(f"{x:.8f}" for x in np.reshape(image.GetDirection(), (3, 3)).T[:2].flat),
        }
        for tag, value in tags.items():
            piece.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{prefix}{depth - k:02}"))
        writer.Execute(piece)
    locale.setlocale(locale.LC_ALL, usual_locale)
    return folder


def reordered(voxels, affine, order=((2, -1), (0, 1), (1, -1))):
    """The same image in another voxel order."""
    image = nibabel.Nifti1Image(voxels, affine).as_reoriented(np.array(order))
    return np.ascontiguousarray(image.dataobj), image.affine


def study(folder, count=14):
    """A sheet with no splits, of scans in two classes."""
    lines = ["path,sex"]
    for n in range(count):
        save(folder / "scans" / f"{n}.nii.gz", head(n))
        lines.append(f"scans/{n}.nii.gz,{'FM'[n % 2]}")
    (folder / "scans.csv").write_text("\n".join(lines) + "\n")
    return folder / "scans.csv"
