"""Folders that release 0.1.0 wrote, in format 1.

The archive has that release's `compare vesselmnist3d --size 6 --models qcnn --runs 1 --epochs 20` with each
recipe, its data, and its probabilities for the test split. To keep the archive small, the weights were
rounded to two values after each epoch and the pictures left empty.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from .files import needs_extra, snapshot

needs_extra()
from qkernels.pipelines import compare as pipeline  # noqa: E402
from qkernels.pipelines import medmnist_files, recipes, run_folder  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402
from qkernels.pipelines.inference import Probabilities  # noqa: E402
from qkernels.pipelines.train import train  # noqa: E402
from qkernels.pipelines.training import devices  # noqa: E402

RUN = "vesselmnist3d/qcnn/seed-0"


@pytest.fixture
def data(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return medmnist_files.load("vesselmnist3d", 6, tmp_path)


def test_a_run_gives_the_same_probabilities(tmp_path, data):
    before = snapshot(tmp_path)
    run = run_folder.load(tmp_path / "default" / RUN, "classification")
    with torch.no_grad():
        found = Probabilities.of_run(run.description, run.model)(torch.tensor(data.test.volumes[:, None]))
    np.testing.assert_allclose(found, np.load(tmp_path / "test-probabilities.npy"), atol=1e-5)
    assert snapshot(tmp_path) == before


def test_a_run_is_not_taken_for_one_to_resume(tmp_path, data):
    before = snapshot(tmp_path)
    with pytest.raises(PipelineError, match="Only the same data and options"):
        train(data, tmp_path / "default" / RUN, device="cpu", resume=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("recipe", [recipes.DEFAULT, replace(recipes.PAPER, epochs=20)], ids=lambda r: r.name)
def test_a_comparison_goes_on_with_its_own_recipe(tmp_path, data, recipe, monkeypatch):
    monkeypatch.setattr(devices, "describe", lambda device: "x86_64 CPU, 1 thread, float32")
    out = tmp_path / recipe.name
    table, first = (out / "table.csv").read_text(), snapshot(out / RUN)
    pipeline.compare([data], out, ["qcnn"], [0], recipe, "cpu")
    assert (out / "table.csv").read_text() == table

    pipeline.compare([data], out, ["cnn25d"], [0], recipe, "cpu")
    assert len(pipeline.compare([data], out, ["qcnn", "cnn25d"], [0], recipe, "cpu")) == 2
    assert snapshot(out / RUN) == first
    old, new = (run_folder.read_description(out / RUN.replace("qcnn", m)) for m in ("qcnn", "cnn25d"))
    assert old["recipe"].items() <= new["recipe"].items()
    assert (new["recipe"]["averaging"], new["views"]) == (0, [[1, 2, 3]])
