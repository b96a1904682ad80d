"""Run folders and an index that release 0.2.0 wrote.

The archive has nine phantoms of 8×12×8 voxels, a run of each recipe, a default run that was interrupted
after its first epoch, an index of the first eight scans, and what that release's commands printed. To keep
it small, the pictures were left empty.
"""

import csv
import shutil
from pathlib import Path

import pytest

from ..files import snapshot
from .phantoms import cae


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("release-0.2.0.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_as_released(capsys, name, command):
    def value(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    status, rows, err = cae(capsys, *command.split())
    assert status == 0, err
    expected = csv.DictReader(Path(f"printed/{name}.csv").read_text(encoding="utf-8").splitlines())
    for row, old in zip(rows, expected, strict=True):
        assert list(row) == list(old)
        assert list(map(value, row.values())) == pytest.approx(list(map(value, old.values())), abs=2e-3)


def test_runs_and_an_index_give_what_they_gave(capsys):
    before = snapshot(".")
    assert_as_released(capsys, "encode-default", "encode default scans/8.nii")
    assert_as_released(capsys, "encode-paper", "encode paper scans/8.nii")
    assert_as_released(capsys, "search", "search archive scans/8.nii -k 8 --picture near.png")
    assert_as_released(capsys, "evaluate", "evaluate default paper scans.csv")
    assert before.items() <= snapshot(".").items()


def test_an_index_grows_without_encoding_again(capsys):
    status, _, err = cae(capsys, "index", "default", "scans.csv", "--out", "archive")
    assert status == 0 and "Encoded 1 scans and knew 8" in err
    _, rows, _ = cae(capsys, "map", "archive", "--colour", "age")
    assert {row["note"] for row in rows} == {f"Zoë, {number}" for number in range(9)}


def test_an_unfinished_run_is_resumed(capsys):
    status, _, err = cae(capsys, "train", "scans.csv", "--out", "unfinished", "--resume")
    assert status == 0 and "after epoch 1" in err
    assert_as_released(capsys, "encode-default", "encode unfinished scans/8.nii")
