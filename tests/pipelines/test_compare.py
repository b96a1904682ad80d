import csv
import json
import statistics
from dataclasses import replace

import pytest

from .files import cuda, needs_extra, snapshot, write_set

needs_extra()
from qkernels.models import MODELS  # noqa: E402
from qkernels.pipelines import compare as pipeline  # noqa: E402
from qkernels.pipelines import medmnist_files  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402
from qkernels.pipelines.recipes import PAPER  # noqa: E402
from qkernels.pipelines.reports import plots, tables  # noqa: E402

SHORT = replace(PAPER, epochs=1)


@pytest.fixture
def data(tmp_path, monkeypatch):
    for name in ("curves", "roc", "confusion"):  # most of a tiny run's time, and tested with `train`
        monkeypatch.setattr(plots, name, lambda *arguments: b"")
    write_set(tmp_path)
    return medmnist_files.load("vesselmnist3d", 6, tmp_path)


def table(out):
    return list(csv.DictReader((out / "table.csv").read_text().splitlines()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_every_model_gets_a_row(tmp_path, data, device, capsys):
    out = tmp_path / "out"
    pipeline.compare(
        [data], out, list(MODELS), [0], replace(PAPER, epochs=5 if device == "cuda" else 1), device
    )
    assert [row["model"] for row in table(out)] == list(MODELS)
    for row in table(out):
        assert min(float(row[key]) for key in ("seconds", "peak_mib")) > 0
        assert (row["runs"], row["auc_sd"], row["paper_accuracy"]) == ("1", "", "")
        assert f"| {row['model']} " in (out / "table.md").read_text()
    assert (out / "score-time.png").read_bytes().startswith(b"\x89PNG")
    log = capsys.readouterr().err
    assert log.index("Expect the other 4 to train for about") < log.index("run 1/4")


def test_it_goes_on_from_the_finished_runs(tmp_path, data, monkeypatch):
    out, real, seeds = tmp_path / "out", pipeline.train, []

    def interrupted_once(data, folder, model, recipe, seed, *rest, **options):
        seeds.append(seed)
        if seeds == [0, 1]:
            raise KeyboardInterrupt
        return real(data, folder, model, recipe, seed, *rest, **options)

    monkeypatch.setattr(pipeline, "train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        pipeline.compare([data], out, ["cnn25d"], range(3), SHORT, "cpu")
    assert table(out)[0]["runs"] == "1"
    (row,) = pipeline.compare([data], out, ["cnn25d"], range(3), SHORT, "cpu")
    assert pipeline.compare([data], out, ["cnn25d"], range(3), SHORT, "cpu") == [row]
    assert seeds == [0, 1, 1, 2]
    aucs = [json.loads(path.read_text())["test"]["auc"] for path in out.rglob("metrics.json")]
    assert (row["runs"], row["auc"], row["auc_sd"]) == pytest.approx(
        (3, statistics.mean(aucs), statistics.stdev(aucs))
    )

    before = snapshot(out)
    with pytest.raises(PipelineError, match="epochs 1, not 2"):
        pipeline.compare([data], out, ["cnn25d"], range(3), replace(SHORT, epochs=2), "cpu")
    with pytest.raises(PipelineError, match="split 'test', not 'val'"):
        pipeline.compare([replace(data, test=None)], out, ["cnn25d"], range(3), SHORT, "cpu")
    assert snapshot(out) == before


def test_a_folder_of_other_files_is_left_alone(tmp_path, data):
    with pytest.raises(PipelineError, match="holds other files"):
        pipeline.compare([data], tmp_path, ["qcnn"], [0], SHORT, "cpu")
    assert [path.name for path in tmp_path.iterdir()] == ["vesselmnist3d_6.npz"]


def test_the_papers_figures_stand_only_beside_its_own_experiment():
    scores = dict.fromkeys(("accuracy", "auc", "balanced_accuracy", "majority_accuracy"), 0.5)
    runs = [{"test": scores, "train_seconds": 1.0, "parameters": 1}]
    rows = [
        tables.comparison_row(name, "qcnn", size, "test", runs, 1)
        for name, size in [("organmnist3d", 64), ("organmnist3d", 28), ("vesselmnist3d", 64)]
    ]
    assert [row["paper_accuracy"] for row in rows] == [0.7214, None, None]
    assert "72.14 ± 2.38" in tables.as_markdown(rows, "")
    assert "Paper" not in tables.as_markdown(rows[1:], "")
