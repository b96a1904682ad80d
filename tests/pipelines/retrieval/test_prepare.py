import numpy as np
import pytest
from scipy.spatial.transform import Rotation

for module in ("deepbet", "nilearn", "SimpleITK"):
    pytest.importorskip(module, reason="needs the medical extra")

from qkernels.pipelines.cae import alignment  # noqa: E402
from qkernels.pipelines.cae.prepare import prepare  # noqa: E402
from qkernels.pipelines.reading import scans  # noqa: E402
from qkernels.pipelines.reading.scan_formats import Unusable  # noqa: E402
from qkernels.pipelines.storage import sheets  # noqa: E402

from ..files import real_root  # noqa: E402
from .phantoms import AFFINE, cae, ellipsoid, write  # noqa: E402


@pytest.fixture(scope="module")
def ixi():
    return [row.path for row in sheets.read(real_root().parent / "ixi/scans.csv")]


def centres(voxels, affine):
    """Of the bright tissue in each octant, in mm: eight landmarks that blurring does not move."""
    places = np.argwhere(voxels > 100) @ affine[:3, :3].T + affine[:3, 3]
    octants = (places > (0, -18, 10)) @ (1, 2, 4)
    return np.array([places[octants == n].mean(0) for n in range(8)])


def test_a_stripped_scan_comes_back_from_a_known_move(ixi, tmp_path):
    original, move = scans.read(ixi[0]), np.eye(4)
    move[:3, :3], move[:3, 3] = Rotation.from_rotvec([12, -6, 7], degrees=True).as_matrix(), (8, -16, 9)
    wider = original.affine.copy()
    wider[:3, 3] -= 32
    moved = scans.resample(original._replace(affine=move @ original.affine), (112, 128, 112), wider)
    (result,) = prepare(write(tmp_path / "moved.nii", 7 * moved.voxels, wider), tmp_path / "out", 1, n4=False)

    back = scans.read(result.path)
    assert back.voxels.shape == (160, 192, 160)
    assert back.affine[:3].tolist() == [[1, 0, 0, -79.5], [0, 1, 0, -112.5], [0, 0, 1, -73.5]]
    coarse = scans.resample(back, original.voxels.shape, original.affine)
    assert np.corrcoef(coarse.voxels.ravel(), original.voxels.ravel())[0, 1] > 0.98
    assert np.linalg.norm(centres(*coarse) - centres(*original), axis=1).max() < 1.5


def test_a_whole_head_goes_through_prepare_and_encode(ixi, tmp_path, capsys):
    head = real_root().parent / "formats/itk/KmeansTest_T1UCharRaw.nii.gz"
    status, _, err = cae(capsys, "prepare", tmp_path / "absent.nii", head, "--out", tmp_path / "out")
    assert status == 1 and "absent.nii: does not exist" in err and "no output for 1 of 2" in err
    voxels, affine = scans.read(tmp_path / "out" / head.name)
    assert voxels.shape == scans.grid(ixi[0])[0] and np.array_equal(affine, scans.grid(ixi[0])[1])
    assert 250 <= np.percentile(voxels[voxels > 0], 99.9) <= voxels.max() == 255
    assert (tmp_path / "out/KmeansTest_T1UCharRaw.png").read_bytes().startswith(b"\x89PNG")

    # Real scans on a grid of 8 mm, which trains at once.
    coarse = np.diag([4.0, 4, 4, 1]) + np.pad(np.full((3, 1), 1.5), ((0, 1), (3, 0)))
    for number, path in enumerate(ixi[:6]):
        write(tmp_path / f"{number}.nii", *scans.resample(scans.read(path), (20, 24, 20), affine @ coarse))
    (tmp_path / "scans.csv").write_text("path\n" + "".join(f"{number}.nii\n" for number in range(6)))
    assert cae(capsys, "train", tmp_path / "scans.csv", "--out", tmp_path / "run", "--epochs", 1)[0] == 0
    status, rows, err = cae(capsys, "encode", tmp_path / "run", head, tmp_path / "out" / head.name)
    assert [row["path"] for row in rows] == [str(tmp_path / "out" / head.name)]
    assert status == 1 and f"{head}: is not stripped" in err and "qkernels cae prepare" in err


def test_n4_removes_a_known_field():
    brain = ellipsoid((20, 24, 20), (9.5, 11.5, 9.5), (9, 11, 9))
    biased = (brain * np.linspace(0.8, 1.2, 24)[:, None]).astype(np.float32)
    corrected = alignment._without_bias(biased, AFFINE)[brain]
    assert corrected.std() / corrected.mean() < 0.2 * biased[brain].std()


def test_an_offset_in_the_intensities_changes_nothing(ixi, monkeypatch):
    monkeypatch.setattr(alignment, "_brain_mask", lambda volume, affine: volume != 0)
    monkeypatch.setattr(alignment, "_aligned", scans.Scan)
    scan = scans.read(ixi[0])
    plain, raised = (alignment.prepared(scan._replace(voxels=scan.voxels + n), n4=False) for n in (0, 1000))
    assert np.array_equal(plain.voxels, raised.voxels)


def test_a_swap_that_the_header_states_changes_nothing(ixi, monkeypatch):
    monkeypatch.setattr(alignment, "_brain_mask", lambda volume, affine: volume != 0)
    monkeypatch.setattr(alignment, "_aligned", scans.Scan)
    scan, swap = scans.read(ixi[0]), np.diag([-1.0, 1, 1, 1])
    swap[0, 3] = len(scan.voxels) - 1
    monkeypatch.setattr(
        alignment, "_without_bias", lambda brain, affine: brain * np.arange(1, 81)[:, None, None]
    )
    swapped = scans.Scan(scan.voxels[::-1], scan.affine @ swap)
    assert np.array_equal(alignment.prepared(scan).voxels, alignment.prepared(swapped).voxels)


@pytest.mark.parametrize(("shape", "voxel"), [((40, 40, 2), 40), ((40, 40, 40), 0.001)])
def test_too_small_a_view_is_refused(tmp_path, shape, voxel):
    path = write(tmp_path / "x.nii", np.random.default_rng(0).random(shape), np.diag([voxel] * 3 + [1.0]))
    assert "each axis needs 50 mm and 12 voxels" in prepare(path, tmp_path / "out")[0].error


def test_a_scan_with_inverted_contrast_is_refused(ixi, monkeypatch):
    voxels, affine = scans.read(ixi[0])
    monkeypatch.setattr(alignment, "_to_template", lambda brain, affine, masked: affine)
    assert np.array_equal(alignment._aligned(voxels / 150, affine).affine, affine)
    with pytest.raises(Unusable, match=r"could not be aligned.*T1"):
        alignment._aligned((voxels > 0) * (300 - voxels) / 150, affine)
