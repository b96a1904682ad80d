import shutil

import pytest

for module in ("matplotlib", "nibabel", "rich", "safetensors", "sklearn"):
    pytest.importorskip(module, reason="needs the medical extra")

from qkernels.cli import main  # noqa: E402

from .phantoms import write_sheet  # noqa: E402


@pytest.fixture(scope="package")
def sheet(tmp_path_factory):
    """Read-only, as `run` is."""
    path = tmp_path_factory.mktemp("phantoms") / "scans.csv"
    return write_sheet(path, range(24), lambda n: "train" if n < 16 else "val" if n < 18 else "test")


@pytest.fixture(scope="package")
def run(sheet):
    assert main(["cae", "train", str(sheet), "--out", str(sheet.parent / "run"), "--epochs", "1"]) == 0
    return sheet.parent / "run"


@pytest.fixture(scope="package")
def _indexed(run, sheet):
    assert main(["cae", "index", str(run), str(sheet), "--out", str(sheet.parent / "archive")]) == 0
    return sheet.parent / "archive"


@pytest.fixture
def archive(_indexed, tmp_path):
    return shutil.copytree(_indexed, tmp_path / "archive")
