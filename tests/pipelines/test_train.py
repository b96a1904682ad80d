import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from .files import needs_extra, snapshot, write_set

needs_extra()
from qkernels.pipelines import medmnist_files, run_folder  # noqa: E402
from qkernels.pipelines.classifier.classification import probabilities  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402
from qkernels.pipelines.inference import Probabilities  # noqa: E402
from qkernels.pipelines.recipes import DEFAULT  # noqa: E402
from qkernels.pipelines.reports import lettering, metrics, plots  # noqa: E402
from qkernels.pipelines.train import train  # noqa: E402
from qkernels.pipelines.training.trainer import Trainer  # noqa: E402

SHORT = replace(DEFAULT, epochs=4, batch_size=8)


@pytest.fixture
def data(tmp_path):
    write_set(tmp_path)
    return medmnist_files.load("vesselmnist3d", 6, tmp_path)


def stored_probabilities(folder, split):
    run = run_folder.load(folder)
    return probabilities(Probabilities.of_run(run.description, run.model), split, 8, torch.device("cpu"))


def test_a_run_learns_and_its_folder_gives_its_scores_again(tmp_path, data):
    out = tmp_path / "run"
    train(data, out, recipe=SHORT, seed=3, device="cpu")
    pictures = {"curves.png", "roc.png", "confusion.png"}
    assert {path.name for path in snapshot(out)} == {
        "run.json",
        "metrics.json",
        "weights.safetensors",
    } | pictures
    assert all((out / name).read_bytes().startswith(b"\x89PNG") for name in pictures)

    scores, description = (json.loads((out / name).read_text()) for name in ("metrics.json", "run.json"))
    assert scores["test"]["auc"] > 0.9
    again = metrics.report(data.test.labels, stored_probabilities(out, data.test), data.train.labels)
    assert again == scores["test"]
    assert scores["kernels"]
    assert (description["format_version"], description["seed"]) == (2, 3)
    assert (description["classes"], description["recipe"]["mirror"]) == (["vessel", "aneurysm"], True)
    assert description["preprocessing"] == {
        "input": "array",
        "shape": [6, 6, 6],
        "normalisation": "nonzero-zscore",
    }
    assert description["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize(("settling", "kept"), [(0, 1), (0.7, 3)])
def test_the_best_validation_epoch_after_settling_is_stored(tmp_path, data, monkeypatch, settling, kept):
    seen = []

    def ever_worse(trainer):
        seen.append(deepcopy(trainer.result.state_dict()))
        return np.eye(2)[data.val.labels] * (0.8 / len(seen)) + 0.1

    monkeypatch.setattr(Trainer, "validate", ever_worse)
    run = train(
        replace(data, test=None), tmp_path, "cnn25d", replace(SHORT, settling=settling), overwrite=True
    )
    assert run.metrics["best_epoch"] == kept
    assert "test" not in run.metrics
    stored = run_folder.load(tmp_path).model.state_dict()
    torch.testing.assert_close(stored, seen[kept - 1], rtol=0, atol=0, check_device=False)


def test_divergence_is_reported_and_keeps_the_earlier_run(tmp_path, data):
    out = tmp_path / "run"
    train(data, out, "cnn25d", replace(SHORT, epochs=1), device="cpu")
    before = snapshot(out)
    with pytest.raises(PipelineError, match="diverged in epoch 1"):
        train(data, out, "cnn25d", replace(SHORT, learning_rate=1e30), device="cpu", overwrite=True)
    assert snapshot(out) == before


@pytest.mark.filterwarnings("error:Glyph")
def test_class_names_are_drawn_as_text():
    # Of Matplotlib's own fonts, only a second one has the third name's letter, and none has the others'.
    classes = (r"$\not_maths$", "女", "の", "\U0010fffd\udce9")
    assert plots.confusion(np.eye(4, dtype=int), classes, "男").startswith(b"\x89PNG")
    assert plots.roc(np.arange(4), np.eye(4), classes, "t").startswith(b"\x89PNG")
    assert [lettering.legible(name) for name in classes[2:]] == ["の", r"\U0010fffd\udce9"]
