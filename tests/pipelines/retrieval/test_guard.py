import json

import numpy as np
import pytest
from scipy import ndimage

from qkernels.pipelines.cae import guard
from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.reading import scans
from qkernels.pipelines.storage import sheets

from ..files import real_root
from .phantoms import ellipsoid, phantom


@pytest.fixture(scope="module")
def ixi():
    """A guard that knows 12 scans, and 12 others."""
    volumes = [scans.read(row.path).voxels for row in sheets.read(real_root().parent / "ixi/scans.csv")[:24]]
    return guard.Guard(json.loads(json.dumps(guard.learn(volumes[:12])))), volumes[12:]


def lesion(centre, radii, value):
    return lambda x: np.where(ellipsoid(x.shape, centre, radii) & (x > 0), value, x)


def shrunk(x):
    return ndimage.affine_transform(x, [1.15] * 3, -0.15 * np.array(x.shape) / 2, order=1)


def midline_shift(x):
    """A mass pushes the deep tissue 12 mm to the right, and the skull holds the outline."""
    places = np.indices(x.shape, np.float32)
    nearness = np.exp(-sum((i - c) ** 2 for i, c in zip(places, (36, 48, 42), strict=True)) / 400)
    places[0] -= 6 * nearness * ndimage.binary_erosion(ndimage.binary_fill_holes(x > 0), iterations=3)
    return lesion((22, 50, 45), (12, 16, 14), 60)(ndimage.map_coordinates(x, places, order=1))


def contrast(fluid, grey, white):
    return lambda x: (x > 0) * np.interp(x / np.percentile(x[x > 0], 85), (0.3, 0.7, 1), (fluid, grey, white))


UNUSUAL = {
    "midline shift": midline_shift,
    "hydrocephalus": lesion((40, 46, 46), (22, 32, 17), 25),
    "stroke": lesion((12, 50, 45), (25, 30, 25), 30),
    "tumour": lesion((25, 60, 50), (14, 14, 14), 255),
    "no frontal lobes": lesion((40, 90, 45), (50, 30, 50), 0),
    "one hemisphere": lambda x: x * (np.arange(80) < 40)[:, None, None],
    "atrophy": lambda x: x * ndimage.binary_erosion(x > 0, iterations=3),
    "mirrored": lambda x: x[::-1],
    "noisy": lambda x: np.abs(x + np.random.default_rng(0).normal(0, 25, x.shape)),
    "4 mm off": lambda x: np.roll(x, 2, 1),
}
UNPREPARED = {
    "12 mm off": (lambda x: ndimage.shift(x, (0, 6, 0), order=0), "outside"),
    "6 mm up": (lambda x: np.roll(x, 3, 2), "shifted"),
    "6 mm forward": (lambda x: np.roll(x, 3, 1), "shifted"),
    "mask": (lambda x: 255 * (x > 0), "is a mask"),
    "mask of ones, with ventricles": (lambda x: x > 100, "is a mask"),
    "noise in a mask": (lambda x: (x > 0) * np.random.default_rng(0).uniform(50, 255, x.shape), "contrast"),
    "T2": (contrast(255, 130, 90), "contrast"),
    "FLAIR": (contrast(40, 255, 190), "contrast"),
    "nodding": (lambda x: ndimage.rotate(x, 15, (1, 2), reshape=False, order=1), "outside|turned"),
    "turned": (lambda x: ndimage.rotate(x, 15, (0, 1), reshape=False, order=1), "outside|turned"),
    "back to front": (lambda x: x[:, ::-1], "outside"),
    "native size": (shrunk, "reaches"),
    "0 to 1": (lambda x: x / 255, "peak at"),
    "12 bits": (lambda x: x * 16, "peak at"),
    "out of view": (np.zeros_like, "reaches 0%"),
}


def test_unseen_scans_pass_by_a_wide_margin(ixi):
    check, volumes = ixi
    for volume in volumes:
        outside, rim, flat, gain, likeness, brightness = check.measures(volume)
        assert outside < 0.005 and rim > 0.6 and gain < 0 and 0.9 < brightness < 1.1
        assert flat < 0.05 and likeness > 0.5


@pytest.mark.parametrize("change", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_anatomy_passes(ixi, change):
    assert ixi[0].fault(change(ixi[1][0])) == ""


@pytest.mark.parametrize(("change", "cause"), UNPREPARED.values(), ids=UNPREPARED)
def test_unprepared_scans_are_refused(ixi, change, cause):
    with pytest.raises(PipelineError, match=f"x.nii: .*({cause}).*qkernels cae prepare"):
        ixi[0].check(change(ixi[1][0]), "x.nii")


def test_an_aligned_head_with_its_skull_is_refused(ixi):
    head = scans.read(real_root().parent / "formats/oro.nifti/avg152T1.hdr.gz")
    voxels = scans.resample(
        head, *scans.grid(sheets.read(real_root().parent / "ixi/scans.csv")[0].path)
    ).voxels
    assert "outside" in ixi[0].fault(255 * voxels / voxels.max())


def test_a_mask_is_refused_unless_the_training_scans_are_as_plain():
    volumes = [phantom(number)[0] for number in range(8)]
    assert "a mask" in guard.Guard(guard.learn(volumes)).fault(820 * (volumes[0] > 0))
    for noise in (0, 0.2):
        plain = (volumes[0] > 0) * np.random.default_rng(0).normal(1, noise, (4, *volumes[0].shape))
        assert guard.Guard(guard.learn(plain[:3])).fault(plain[3]) == ""


def test_the_way_out_leads_to_the_training_scans_units():
    volume = phantom(0)[0] / 820
    check = guard.Guard(guard.learn([volume]))
    with pytest.raises(PipelineError, match=r"cae prepare` first, and multiply that by 0\.0039"):
        check.check(255 * volume, "x")
    with pytest.raises(PipelineError, match=r"cae prepare` first$"):
        guard.Guard(guard.learn([255 * volume])).check(volume, "x")
