import sys
from pathlib import Path

import numpy as np
import pytest

from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.medmnist_files import load
from qkernels.pipelines.published.catalogue import PUBLISHED_SIZES, SETS

from .files import real_root, write_set


@pytest.fixture
def download_with(monkeypatch):
    """Replaces the one function through which medmnist reaches the network."""
    pytest.importorskip("medmnist")
    return lambda function: monkeypatch.setattr("torchvision.datasets.utils.download_url", function)


def test_the_catalogue_agrees_with_medmnist():
    medmnist = pytest.importorskip("medmnist")
    theirs = {name: tuple(info["label"].values()) for name, info in medmnist.INFO.items() if "3d" in name}
    assert {name: entry.classes for name, entry in SETS.items()} == theirs
    assert list(PUBLISHED_SIZES) == medmnist.VesselMNIST3D.available_sizes


def test_a_real_file_loads_as_stored():
    data = load("vesselmnist3d", 28, real_root())
    assert [len(split) for split in (data.train, data.val, data.test)] == [1335, 191, 382]
    assert (data.train.volumes.dtype, data.size) == (np.uint8, 28)


def test_without_test_that_split_is_not_read(tmp_path):
    write_set(tmp_path, test_images=None, test_labels=None)
    assert load("vesselmnist3d", 6, tmp_path, test=False).test is None


@pytest.mark.parametrize("size", PUBLISHED_SIZES)
def test_a_missing_file_is_downloaded_once(tmp_path, download_with, size):
    calls = []

    def download(url, root, filename, md5):
        calls.append(filename)
        assert write_set(root, size=size, counts=(2, 2, 2)).name == filename

    download_with(download)
    for _ in range(2):
        assert load("vesselmnist3d", size, tmp_path / "new").size == size
    assert [path.name for path in (tmp_path / "new").iterdir()] == calls


@pytest.mark.parametrize(
    ("fault", "raised", "message"),
    [
        (OSError("no route"), PipelineError, r"no route.*save https"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_broken_download_leaves_nothing(tmp_path, download_with, fault, raised, message):
    def download(url, root, filename, md5):
        Path(root, filename).write_bytes(b"PK")
        raise fault

    download_with(download)
    with pytest.raises(raised, match=message):
        load("vesselmnist3d", 28, tmp_path)
    assert not list(tmp_path.iterdir())


def test_only_a_download_needs_medmnist(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "medmnist", None)
    write_set(tmp_path)
    assert load("vesselmnist3d", 6, tmp_path).classes == ("vessel", "aneurysm")
    with pytest.raises(PipelineError, match=r"pip install '\.\[medical\]'.*--root"):
        load("vesselmnist3d", 28, tmp_path)


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"val_labels": None}, "val_labels"),
        ({"val_labels": np.zeros(12, np.uint8)}, r"val_labels holds \[0\]"),
        ({"test_labels": np.arange(14) % 3}, r"test_labels holds \[0, 1, 2\]"),
        (
            {"train_images": np.zeros((40, 6, 6), np.uint8)},
            r"\(40, 6, 6\), but must be uint8 \(40, 6, 6, 6\)",
        ),
        ({"train_images": np.zeros((40, 6, 6, 6))}, "float64"),
        ({"train_images": np.array([{}])}, "pickle"),
    ],
)
def test_a_malformed_file_is_named_with_its_fault(tmp_path, replaced, message):
    write_set(tmp_path, **replaced)
    with pytest.raises(PipelineError, match=f"vesselmnist3d_6.npz.*{message}"):
        load("vesselmnist3d", 6, tmp_path)


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_truncated_file_is_named_and_kept(tmp_path, kept):
    path = write_set(tmp_path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(PipelineError, match="delete it to download it again"):
        load("vesselmnist3d", 6, tmp_path)
    assert path.stat().st_size == kept


def test_unknown_names_and_sizes_list_the_known_ones(tmp_path):
    with pytest.raises(PipelineError, match=r"'pathmnist'.*adrenalmnist3d"):
        load("pathmnist", 28, tmp_path)
    with pytest.raises(PipelineError, match="no size 32: use --size 28 or 64"):
        load("vesselmnist3d", 32, tmp_path)
