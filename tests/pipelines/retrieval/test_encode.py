import shutil

import numpy as np
import pytest

from qkernels.pipelines.cae.encode import encode, reconstruct
from qkernels.pipelines.cae.trained import Autoencoder
from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.reading import scans

from ..files import snapshot
from .phantoms import AFFINE, cae, phantom, write

# From the indices of a file stored with its axes as z, reversed x, y, to the phantom's.
REORDERED = np.array([[0.0, -1, 0, 15], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


def reordered(voxels):
    return voxels[::-1].transpose(2, 0, 1)


def test_bad_scans_lose_no_rows(run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    voxels = phantom(40)[0]
    write(tmp_path / "=good.nii", voxels)
    write(tmp_path / "moved.nii", np.roll(voxels, 5, 0))
    write(tmp_path / "other.mha", reordered(voxels), AFFINE @ REORDERED)
    status, rows, err = cae(capsys, "encode", run, "moved.nii", "=good.nii", "~$absent.nii", "other.mha")
    assert [row.pop("path") for row in rows] == ["'=good.nii", "other.mha"]
    assert rows[0] == rows[1]
    assert np.array_equal(np.array(list(rows[0].values()), np.float32), encode(run, "=good.nii")[0].code)
    assert status == 1 and "no code for 2 of 4" in err
    assert "moved.nii: is not stripped" in err and "absent.nii: does not exist" in err


def test_a_damaged_guard_is_named(run, tmp_path):
    description = shutil.copytree(run, tmp_path / "run") / "run.json"
    description.write_text(description.read_text().replace('"mean": "eN', '"mean": "AA'))
    with pytest.raises(PipelineError, match="is damaged"):
        Autoencoder(tmp_path / "run")


def test_left_and_right_are_as_the_header_states(run, tmp_path):
    voxels, swap = phantom(40)[0], np.diag([-1.0, 1, 1, 1])
    voxels[:6] *= 0.8
    swap[0, 3] = len(voxels) - 1
    files = {"clean": (voxels,), "stated": (voxels[::-1], AFFINE @ swap), "unstated": (voxels[::-1],)}
    clean, stated, unstated = encode(run, [write(tmp_path / f"{n}.nii", *scan) for n, scan in files.items()])
    assert np.array_equal(clean.code, stated.code) and np.linalg.norm(clean.code - unstated.code) > 1


def test_both_files_of_a_pair_are_one_scan(run, tmp_path):
    write(tmp_path / "raw/x.hdr", phantom(40)[0])
    first, second = reconstruct(run, sorted(tmp_path.glob("raw/*")), tmp_path / "out")
    assert first == second == (tmp_path / "out/x.hdr", None)


def test_a_reconstruction_has_its_scan_s_name_grid_and_units(run, tmp_path, capsys):
    voxels = phantom(40)[0]
    plain = write(tmp_path / "plain.nii.gz", voxels)
    other = write(tmp_path / "other.nrrd", reordered(voxels), AFFINE @ REORDERED)
    assert cae(capsys, "reconstruct", run, plain, other, plain, "--out", tmp_path / "out")[0] == 0
    first, second = (scans.read(tmp_path / "out" / path.name) for path in (plain, other))
    assert np.array_equal(first.voxels, Autoencoder(run).decode(encode(run, plain)[0].code[None])[0])
    assert np.sqrt(np.mean((first.voxels - voxels) ** 2)) < 0.1 * voxels.max()
    assert np.array_equal(second.voxels, reordered(first.voxels))
    assert np.allclose(second.affine, AFFINE @ REORDERED)


@pytest.mark.parametrize(
    ("names", "out", "message"),
    [
        (["a/x.nii"], "a", "is an input"),
        (["a/x.nii"], "link", "is an input"),
        (["a/x.nii", "b/x.nii"], "out", "would both be written"),
        (["a/x.nii", "b/X.nii"], "out", "would both be written"),
        (["a/x.hdr", "b/x.img"], "out", "would both be written"),
        (["a/x.mhd", "b/x.nhdr"], "out", "would both be written"),
        (["a/x.nii"], "a/x.nii", "is a file"),
    ],
)
def test_clashes_are_refused_before_any_writing(run, tmp_path, names, out, message):
    paths = [write(tmp_path / name, phantom(number)[0]) for number, name in enumerate(names)]
    (tmp_path / "link").symlink_to("a")
    before = snapshot(tmp_path)
    with pytest.raises(PipelineError, match=message):
        reconstruct(run, paths, tmp_path / out, overwrite=True)
    assert snapshot(tmp_path) == before


def test_an_earlier_output_is_replaced_only_on_request(run, tmp_path):
    first, second, third = (write(tmp_path / n, phantom(len(n))[0]) for n in ("a/x.nii", "bb/x.nii", "y.nii"))
    (earlier,) = reconstruct(run, first, tmp_path / "out")
    content = earlier.path.read_bytes()
    refused, written = reconstruct(run, [second, third], tmp_path / "out")
    assert "already exists" in refused.error and earlier.path.read_bytes() == content
    assert written.path.is_file()
    assert reconstruct(run, second, tmp_path / "out", overwrite=True) == [earlier]
    assert earlier.path.read_bytes() != content
