"""What a classifier sees of a scan whose field of view is not that of the training scans."""

import numpy as np
import pytest

from .files import needs_extra

needs_extra()

from qkernels.pipelines.datasets import field_of_view, preprocessing  # noqa: E402

from .scan_files import AFFINE, head, nibabel, reordered, save  # noqa: E402


def moved(affine, voxels):
    return affine @ nibabel.affines.from_matvec(np.eye(3), voxels)


def settings_of(*affines):
    boxes = [field_of_view.box(head().shape, affine) for affine in affines]
    return preprocessing.checked(preprocessing.for_scans(8, boxes))


@pytest.fixture
def prepared(tmp_path):
    return lambda settings, *scan: preprocessing.apply(settings, save(tmp_path / "a.nii", *scan)).astype(int)


@pytest.mark.parametrize("offset", [0, -1000], ids=["mri", "ct"])
def test_aligned_scans_agree_on_any_grid(prepared, offset):
    settings, wide = settings_of(AFFINE, AFFINE), np.pad(head(), 9) + offset
    expected = prepared(settings, head() + offset, AFFINE)
    for start, stop in [((0, 9, 8), (21, 30, 19)), ((9, 9, 10), (21, 23, 27)), ((10, 9, 9), (21, 21, 19))]:
        scan = wide[tuple(map(slice, start, stop))], moved(AFFINE, np.subtract(start, 9))
        for copy in (scan, reordered(*scan)):
            # Smoothing repeats a scan's edge, which is why this is not exact.
            np.testing.assert_allclose(prepared(settings, *copy), expected, atol=100)
    np.testing.assert_array_equal(prepared(settings, head() + offset, moved(AFFINE, (1, 0, 0))), expected)


@pytest.mark.parametrize("other", [AFFINE, moved(AFFINE, (5, 0, 0))], ids=["aligned", "unaligned"])
def test_content_at_one_end_of_a_long_scan_in_another_space_stays_in_view(other):
    settings, affine = settings_of(AFFINE, other), moved(AFFINE, (50, 50, 50))
    scan = field_of_view.Scan(np.pad(head(), ((0, 0), (0, 0), (40, 0))), affine)
    places = nibabel.affines.apply_affine(affine, np.argwhere(scan.voxels))
    assert (
        np.abs(places - field_of_view.centre(scan, 0, settings)) < np.divide(settings["field_mm"], 2)
    ).all()


def test_an_array_saved_with_no_origin_is_centred(prepared):
    settings, wide = settings_of(np.eye(4)), (np.pad(head(), 1), np.eye(4))
    for copy in (wide, reordered(*wide)):
        np.testing.assert_allclose(prepared(settings, *copy), prepared(settings, head(), np.eye(4)), atol=100)


def test_where_the_content_lies_still_shows(prepared):
    left, settings = np.zeros_like(head()), settings_of(AFFINE)
    left[1:3, 5:8, 4:6] = 1
    assert prepared(settings, left, AFFINE)[4:].max() == prepared(settings, left[::-1], AFFINE)[:4].max() == 1


def test_a_ct_scanners_fill_is_air(prepared):
    settings, ct = settings_of(AFFINE), np.where(head() == 0, -1024, head()).astype(np.int16)
    expected = prepared(settings, ct, AFFINE)
    for fill in (-2048, -3024, -32768):
        ct[:2, :2] = ct[-1:, -3:] = fill
        np.testing.assert_array_equal(prepared(settings, ct, AFFINE), expected)
    np.testing.assert_allclose(  # other signed images keep their lowest value
        prepared(settings, head() * 20 - 3000, AFFINE), prepared(settings, head(), AFFINE), atol=1
    )
