"""The paper's preprocessing of one volume: strip the skull, correct the bias, align to MNI space, scale.

SimpleITK reads no file here, so it is given RAS coordinates as they are.
"""

import warnings
from functools import cache

import nibabel
import numpy as np
import SimpleITK as sitk
from deepbet import BrainExtraction
from nilearn.datasets import load_mni152_template
from scipy import ndimage

from ..reading import scans
from ..reading.scan_formats import Unusable
from ..reading.scans import Scan
from . import grids, guard

_STRIPPED = (0.75, 0.9)  # the brain's least share of a stripped scan's non-zero voxels, and of its intensity
_BRAIN_ML = (200, 3500)  # under a newborn's, and over an adult's in MNI space
_LEAST_VIEW, _LEAST_SLICES = 50, 12  # along each axis; the first in mm. deepbet and N4 crash on less
_MOST_STRETCH = 1.6  # of one direction over another; a slab of a brain needs more to fill the template
_GOOD_LIKENESS, _LEAST_LIKENESS = 0.45, 0.25  # healthy brains reach about 0.55


def _image(volume: np.ndarray, affine: np.ndarray) -> sitk.Image:
    image, spacing = sitk.GetImageFromArray(volume.T), nibabel.affines.voxel_sizes(affine)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


@cache
def template(voxel: int) -> np.ndarray:
    """The brain of ICBM152 2009a on the prepared grid."""
    image = load_mni152_template()
    return scans.resample(
        Scan(image.get_fdata(dtype=np.float32), image.affine), *grids.prepared(voxel)
    ).voxels


@cache
def _extractor() -> BrainExtraction:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.load")  # deepbet's to mend, not the user's
        return BrainExtraction(no_gpu=True)


def _brain_mask(volume: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """A stripped scan keeps its own mask."""
    try:
        found = np.asarray(_extractor().run(nibabel.Nifti1Image(volume, affine))[1].dataobj) > 0
    except (AssertionError, ValueError):  # how deepbet says that its mask is empty
        found = np.zeros(volume.shape, bool)
    filled = volume != 0
    shares = found[filled].mean(), np.average(found[filled], weights=np.abs(volume[filled]))
    mask = filled if np.greater_equal(shares, _STRIPPED).all() else found
    millilitres = mask.sum() * abs(np.linalg.det(affine)) / 1000
    if not _BRAIN_ML[0] <= millilitres <= _BRAIN_ML[1]:
        raise Unusable(
            f"the brain found in it has {millilitres:,.0f} ml, not {_BRAIN_ML[0]} to {_BRAIN_ML[1]:,}: "
            "give a T1 scan of a whole brain, with the right voxel size in its header"
        )
    if (volume[mask] > 0).mean() < 0.75:
        raise Unusable("much of its brain is zero or negative: give a T1 scan with its raw intensities")
    return mask & (volume > 0)


def _without_bias(brain: np.ndarray, affine: np.ndarray) -> np.ndarray:
    image = _image(brain, affine)
    small = sitk.Shrink(image, [max(1, round(4 / spacing)) for spacing in image.GetSpacing()])
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([50] * 3)
    n4.Execute(small, small > 0)
    return brain / np.exp(sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image)).T)


def _refine(
    fixed: sitk.Image, moving: sitk.Image, mask: sitk.Image | None, move: sitk.Transform, levels: list[int]
) -> None:
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsCorrelation()
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentagePerLevel([min(1, 0.05 * level**3) for level in levels], seed=1)
    if mask is not None:
        method.SetMetricMovingMask(mask)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(2, 0.01, 200, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel(levels)
    method.SetSmoothingSigmasPerLevel([level if level > 1 else 0 for level in levels])  # mm
    method.SetInitialTransform(move)
    method.Execute(fixed, moving)


def _to_template(brain: np.ndarray, affine: np.ndarray, masked: bool) -> np.ndarray:
    """The scan's affine in the template's space. If `masked`, only the surroundings of its tissue count."""
    fixed = _image(template(2), grids.prepared(2)[1])
    # The metric skips points that fall outside the scan, so a tightly cropped one gets a border.
    moving = sitk.ConstantPad(_image(brain, affine), [16] * 3, [16] * 3)
    reach = [max(1, round(4 / spacing)) for spacing in moving.GetSpacing()]
    mask = sitk.BinaryDilate(moving > 0.5, reach) if masked else None
    moments = sitk.CenteredTransformInitializerFilter.MOMENTS
    similarity = sitk.CenteredTransformInitializer(fixed, moving, sitk.Similarity3DTransform(), moments)
    _refine(fixed, moving, mask, similarity, [4, 2])
    move = sitk.AffineTransform(similarity.GetMatrix(), similarity.GetTranslation(), similarity.GetCenter())
    _refine(fixed, moving, mask, move, [4, 2, 1])
    to_scan = nibabel.affines.from_matvec(
        np.reshape(move.GetMatrix(), (3, 3)), move.TransformPoint((0, 0, 0))
    )
    return np.linalg.solve(to_scan, affine)


def _likeness(aligned: np.ndarray) -> float:
    """The correlation with the template inside the tissue, where the shared outline cannot flatter it."""
    inside = ndimage.binary_erosion(ndimage.binary_fill_holes(aligned > 0.25)) & (aligned > 0.25)
    pair = aligned[inside].clip(max=1.5), template(2)[inside]
    return float(np.corrcoef(pair)[0, 1]) if inside.any() and np.ptp(pair, axis=1).all() else 0.0


def _scaled(voxels: np.ndarray) -> np.ndarray:
    shares = np.clip(voxels / guard.peak(voxels[voxels > 0]), 0, 1)
    return np.rint(guard.PREPARED_PEAK * shares).astype(np.uint8)


@cache
def _template_guard() -> guard.Guard:
    return guard.Guard(guard.learn([_scaled(template(2))]))


def _aligned(brain: np.ndarray, affine: np.ndarray) -> Scan:
    """The same voxels, placed in the template's space."""
    best, best_likeness = None, _LEAST_LIKENESS
    # The whole outline guides best, unless much of the brain is missing: the rest is then stretched to fit.
    for masked in (False, True):
        try:
            placed = Scan(brain, _to_template(brain, affine, masked))
        except RuntimeError:  # how ITK says that the two images drifted apart
            continue
        if np.linalg.cond((placed.affine @ np.linalg.inv(affine))[:3, :3]) > _MOST_STRETCH:
            continue
        voxels = scans.resample(placed, *grids.prepared(2)).voxels
        if (likeness := _likeness(voxels)) > best_likeness and not _template_guard().fault(_scaled(voxels)):
            best, best_likeness = placed, likeness
        if best_likeness >= _GOOD_LIKENESS:
            break
    if best is None:
        raise Unusable(
            "could not be aligned to the template: give a T1 scan of a whole brain, with the right "
            "orientation in its header"
        )
    return best


def prepared(scan: Scan, voxel: int = 2, n4: bool = True) -> Scan:
    """A T1 scan, with or without its skull, as uint8 on `grids.prepared(voxel)`."""
    view = nibabel.affines.voxel_sizes(scan.affine) * scan.voxels.shape
    if min(view) < _LEAST_VIEW or min(scan.voxels.shape) < _LEAST_SLICES:
        raise Unusable(
            f"spans {' × '.join(f'{mm:.3g}' for mm in view)} mm in {' × '.join(map(str, scan.voxels.shape))} "
            f"voxels, but each axis needs {_LEAST_VIEW} mm and {_LEAST_SLICES} voxels: give a T1 scan of a "
            "whole brain, with the right voxel size in its header"
        )
    # N4 and the alignment sample voxels by their indices, so the file's order would show in the result.
    volume, affine = scans.resample(scan, *grids.in_ras_order(scan.voxels.shape, scan.affine))
    volume = volume - max(volume.min(), 0)  # air gives no signal, so a floor above zero is an offset
    mask = _brain_mask(volume, affine)
    brain = np.where(mask, volume / np.median(volume[mask]), 0).astype(np.float32)
    if n4:
        brain = _without_bias(brain, affine)
        brain /= np.median(brain[mask])  # the alignment's thresholds are shares of the median
    voxels, affine = scans.resample(_aligned(brain, affine), *grids.prepared(voxel))
    return Scan(_scaled(voxels), affine)
