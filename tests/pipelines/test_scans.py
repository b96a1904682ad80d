"""The scan reader."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.reading import scan_formats, scans
from qkernels.pipelines.reading.scans import Scan

from .scan_files import AFFINE, as_itk, head, itk, nibabel, reordered, sample, save, save_dicom

FILES = ["a.nii", "a.nii.gz", "a.hdr", "a.img.gz", "a.mgz", "a.nrrd", "a.nhdr", "a.mha", "a.mhd"]
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, -0.2, 0.1)) @ AFFINE


def refused(path, cause):
    with pytest.raises(PipelineError, match=f"^{re.escape(str(path))}: .*{cause}"):
        scans.read(path)


@pytest.mark.parametrize("name", [*FILES, "series", "A.NII.GZ"])
def test_every_format_gives_the_same_scan(tmp_path, name):
    path = save(tmp_path / "é, b" / name, head() - 100, OBLIQUE)
    voxels, affine = scans.read(path)
    assert voxels.dtype == np.float32
    np.testing.assert_array_equal(voxels, head() - 100)
    np.testing.assert_allclose(affine, OBLIQUE, atol=1e-4)
    assert scans.grid(path)[0] == voxels.shape


@pytest.mark.parametrize("name", [*FILES, "series"])
def test_a_result_goes_back_on_the_inputs_own_grid(tmp_path, name):
    path = save(tmp_path / name, *reordered(head(), OBLIQUE))
    scan = scans.read(path)
    common = scans.resample(scan, head().shape, OBLIQUE)
    np.testing.assert_array_equal(common.voxels, head())
    out = tmp_path / "out" / scans.output_name(path)
    out.parent.mkdir()
    scans.write(scans.resample(common, scan.voxels.shape, scan.affine), out)
    assert out.name == ("series.nii.gz" if name == "series" else name)
    assert set(out.parent.iterdir()) == set(scan_formats.files(out))
    np.testing.assert_array_equal(scans.read(out).voxels, scan.voxels)
    np.testing.assert_allclose(scans.read(out).affine, scan.affine, atol=1e-4)


def test_resampling_follows_the_header_and_does_not_alias():
    places = np.indices((20, 20, 20), np.float32)
    ramp = Scan(places[0] + 2 * places[1] - places[2], AFFINE)
    steps = nibabel.affines.from_matvec(0.7 * nibabel.eulerangles.euler2mat(0.4), [8, 6, 7])
    expected = nibabel.affines.apply_affine(steps, np.moveaxis(np.indices((5, 5, 5)), 0, -1)) @ [1, 2, -1]
    np.testing.assert_allclose(scans.resample(ramp, (5, 5, 5), AFFINE @ steps).voxels, expected, atol=1e-4)

    stripes = Scan(places[0] % 2, np.eye(4))
    assert scans.resample(stripes, (5, 5, 5), np.diag([4, 4, 4, 1])).voxels[1:] == pytest.approx(
        0.5, abs=0.01
    )
    far = nibabel.affines.from_matvec(np.eye(3), [50, 0, 0])
    assert (scans.resample(stripes, (2, 2, 2), far, background=-7).voxels == -7).all()


@pytest.mark.parametrize("seed", range(12))
def test_parallel_grids_give_what_a_barely_turned_one_gives(seed):
    generator = np.random.default_rng(seed)
    steps = np.diag(generator.uniform(0.4, 3.5, 3) * generator.choice([-1, 1], 3))[generator.permutation(3)]
    shape, background = generator.integers(2, 12, 3), [0.0, -50.0, None][seed % 3]
    grid = AFFINE @ nibabel.affines.from_matvec(steps, 5 - steps @ shape / 2)
    turned = grid @ nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(5e-6, 5e-6))
    scan = Scan(np.asarray(head(seed) + 9, order="CF"[seed % 2]), AFFINE)
    quick, general = (scans.resample(scan, shape, affine, background).voxels for affine in (grid, turned))
    np.testing.assert_allclose(quick, general, atol=0.05)


def test_units_shear_and_gantry_tilt_are_kept(tmp_path):
    sheared = AFFINE.copy()
    sheared[1, 2] = 0.8
    image = nibabel.Nifti2Image(head(), np.diag([1e-3, 1e-3, 1e-3, 1]) @ sheared)
    image.header.set_xyzt_units("meter", "sec")
    nibabel.save(image, tmp_path / "a.nii")
    for path in (tmp_path / "a.nii", save_dicom(tmp_path / "tilted", head(), sheared)):
        np.testing.assert_allclose(scans.read(path).affine, sheared, atol=1e-4)


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd"])
def test_nan_is_background(tmp_path, name):
    path = save(tmp_path / name, np.where(head() == 0, np.float32("nan"), head()))
    np.testing.assert_array_equal(scans.read(path).voxels, head())


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.img", "a.mgz", "a.nrrd", "a.mha", "series"])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_truncated_file_is_refused(tmp_path, name, share):
    path = save(tmp_path / name)
    cut = path / "IM01" if path.is_dir() else path  # the last slice, whose loss leaves no gap
    cut.write_bytes(cut.read_bytes()[: int(cut.stat().st_size * share)])
    refused(path, "truncated")


def test_damaged_nrrd_files_can_be_read_from_several_threads(tmp_path):
    path = save(tmp_path / "a.nrrd")
    path.write_bytes(path.read_bytes().replace(b"float", b"flot"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(refused, [path] * 1000, ["damaged"] * 1000))


@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr"])
def test_a_compressed_pair_is_known_by_both_files(tmp_path, name):
    itk.WriteImage(as_itk(head(), AFFINE), str(tmp_path / name), useCompression=True)
    assert set(scan_formats.files(tmp_path / name)) == set(tmp_path.iterdir())


def test_a_percent_sign_crashes_nothing(tmp_path):
    folder = save(tmp_path / "plain" / "a.mhd").parent.rename(tmp_path / "50%s")
    scan = scans.read(folder / "a.mhd")
    for path in (folder / "b.mhd", tmp_path / "b%d.nhdr", tmp_path / "a:b.nhdr"):
        with pytest.raises(OSError, match="no % in a path"):
            scans.write(scan, path)
    for name in ("b.nhdr", "b%s.mha", "b%d.nrrd"):
        scans.write(scan, folder / name)
        np.testing.assert_array_equal(scans.read(folder / name).voxels, head())


def test_the_sform_comes_first_unless_the_qform_is_its_mirror_image(tmp_path):
    image = nibabel.Nifti1Image(head(), AFFINE)
    image.header.set_qform(OBLIQUE, "scanner")
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(scans.read(tmp_path / "a.nii").affine, AFFINE)
    image.header.set_qform(np.diag([-1, 1, 1, 1]) @ AFFINE, "scanner")
    image.to_filename(tmp_path / "a.nii")
    refused(tmp_path / "a.nii", "left and right are unknown")


def test_a_wrong_checksum_is_refused(tmp_path):
    path = save(tmp_path / "a.nii.gz", head(shape=(40, 40, 40)))
    content = bytearray(path.read_bytes())
    content[-8] ^= 1
    path.write_bytes(content)
    refused(path, "damaged")


@pytest.mark.parametrize(
    ("voxels", "cause"),
    [
        (np.stack([head(), head(1)], -1), "4D series"),
        (head()[:, :, 4], "not a 3D volume"),
        (head()[:, :, 4:5], "not a 3D volume"),
        (np.full((4, 4, 4), -3, np.float32), "constant .every voxel is -3"),
        (np.full((4, 4, 4), np.nan, np.float32), "no finite value"),
        (head().astype(np.complex64), "one real number"),
    ],
)
def test_what_is_not_one_image_is_refused(tmp_path, voxels, cause):
    refused(save(tmp_path / "a.nii", voxels), cause)


def test_other_refusals(tmp_path):
    refused(tmp_path / "gone.nii", "does not exist")
    refused(tmp_path, "no DICOM series")
    if sys.platform == "linux":  # others allow no such name
        refused(save(tmp_path / "b.mha").rename(tmp_path / "\udce9.mha"), "not valid UTF-8")
    refused(save(tmp_path / "c.nii").rename(tmp_path / "c.Nii"), "mixed case")
    (tmp_path / "notes.txt").write_text("text")
    refused(tmp_path / "notes.txt", "not a scan in a known format")
    save(tmp_path / "half.hdr").with_suffix(".img").unlink()
    refused(tmp_path / "half.hdr", "cannot be opened.*half.img")
    itk.WriteImage(itk.GetImageFromArray(np.ones((3, 4, 5, 6)), isVector=False), str(tmp_path / "a.nrrd"))
    refused(tmp_path / "a.nrrd", "4D series")


def test_a_dicom_folder_must_be_one_whole_volume(tmp_path):
    two = save_dicom(save(tmp_path / "two"), head(1), series=2, prefix="OTHER")
    refused(two, "2 DICOM series")
    refused(two / "IM03", "folder of a DICOM series")
    refused(save_dicom(save(tmp_path / "timed"), head(1), prefix="LATER"), "4D series")
    (save(tmp_path / "gap") / "IM04").unlink()
    refused(tmp_path / "gap", "missing or unevenly spaced")
    (save(tmp_path / "tidy") / "README.txt").write_text("no image")
    np.testing.assert_array_equal(scans.read(tmp_path / "tidy").voxels, head())


def test_the_size_limit_needs_only_the_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((1025, 1024, 1024))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    text = "NDims = 3\nDimSize = 30000 30000 30000\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
    (tmp_path / "a.mha").write_text(text)
    for name in ("a.nii", "a.mha"):
        refused(tmp_path / name, "the limit is 1,073,741,824")


@pytest.mark.parametrize(
    ("name", "shape", "order"),
    [
        ("itk/KmeansTest_T1UCharRaw.nii.gz", (128, 128, 62), "LSA"),
        ("nibabel/anatomical.nii", (33, 41, 25), "LAS"),
        ("nibabel/someones_epi.nii.gz", (53, 61, 33), "RAS"),
        ("nifti-reader-js/air2.hdr.gz", (79, 67, 64), "AIR"),
        ("nifti-reader-js/little.nii.gz", (64, 64, 21), "LAS"),
        ("niftispace/LPS.nii.gz", (64, 79, 67), "LPS"),
        ("oro.nifti/avg152T1.img.gz", (91, 109, 91), "LAS"),
        ("torchio_dicom", (88, 128, 17), "RAS"),
    ],
)
def test_other_projects_files(name, shape, order):
    scan = scans.read(sample(name))
    assert (scan.voxels.shape, "".join(nibabel.aff2axcodes(scan.affine))) == (shape, order)


@pytest.mark.parametrize("name", ["nibabel/functional.nii", "nibabel/example_nifti2.nii.gz"])
def test_other_projects_series(name):
    refused(sample(name), "4D series")
