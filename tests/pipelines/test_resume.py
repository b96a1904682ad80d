import json
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import pytest

from .files import needs_extra, snapshot, write_set

needs_extra()
from qkernels.cli import main  # noqa: E402
from qkernels.pipelines import medmnist_files, run_folder  # noqa: E402
from qkernels.pipelines.datasets import sources  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402
from qkernels.pipelines.recipes import DEFAULT, PAPER  # noqa: E402
from qkernels.pipelines.reports import plots  # noqa: E402
from qkernels.pipelines.storage.data import Split  # noqa: E402
from qkernels.pipelines.train import train  # noqa: E402
from qkernels.pipelines.training.trainer import Step  # noqa: E402

SHORT = replace(DEFAULT, epochs=3, batch_size=16, shift=0.2, shift_from=0)  # three steps an epoch


@pytest.fixture
def data(tmp_path, monkeypatch):
    for name in ("curves", "roc", "confusion"):  # most of a tiny run's time, and tested with `train`
        monkeypatch.setattr(plots, name, lambda *arguments: b"")
    write_set(tmp_path)
    return medmnist_files.load("vesselmnist3d", 6, tmp_path, test=False)


def outcome(folder):
    metrics = json.loads((folder / "metrics.json").read_text())
    del metrics["train_seconds"]
    names = sorted(path.name for path in folder.iterdir() if path.name != ".qkernels-lock")
    return names, metrics, (folder / "run.json").read_text(), (folder / "weights.safetensors").read_bytes()


def interrupted(step, *arguments, **options):
    """Trains until Ctrl-C comes in this step."""
    real, calls = Step.__call__, []

    def failing(*values):
        calls.append(None)
        if len(calls) == step:
            raise KeyboardInterrupt
        return real(*values)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Step, "__call__", failing)
        train(*arguments, device="cpu", **options)


@pytest.mark.parametrize(
    ("model", "recipe"),
    [("qcnn", SHORT), ("cnn25d", replace(PAPER, epochs=3, batch_size=16))],  # the second is channels-last
)
def test_ctrl_c_in_every_epoch_changes_nothing(tmp_path, data, model, recipe, capsys):
    train(data, tmp_path / "whole", model, recipe, device="cpu")
    for step in (2, 5, 5):
        interrupted(step, data, tmp_path / "run", model, recipe, resume=True)
    assert "with --resume" in capsys.readouterr().err
    train(data, tmp_path / "run", model, recipe, device="cpu", resume=True)
    assert "after epoch 2" in capsys.readouterr().err
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_finished_run_is_not_prepared_again_while_nothing_changes(tmp_path, data, capsys):
    scan_files = import_module(".scan_files", __package__)
    command = ["train", str(scan_files.study(tmp_path)), "--label", "sex", "--size", "4", "--epochs", "1"]
    command += ["--device", "cpu", "--out", str(tmp_path / "run"), "--resume"]
    assert main(command) == 0
    first = capsys.readouterr()
    assert main(command) == 0
    again = capsys.readouterr()
    assert again.out == first.out and "Preparing" in first.err and "Preparing" not in again.err

    assert main([*command, "--seed", "1"]) == 1
    assert "seed 0, not 1" in capsys.readouterr().err
    for n in range(14):
        scan_files.save(tmp_path / "scans" / f"{n}.nii.gz", scan_files.head(20 + n))
    assert main(command) == 1
    assert "data.train_volumes changed" in capsys.readouterr().err


@pytest.mark.parametrize("partly_named", [False, True])
def test_a_run_of_release_0_2_keeps_its_split_and_classes(tmp_path, data, capsys, partly_named):
    scan_files = import_module(".scan_files", __package__)
    sheet, out, lines = tmp_path / "scans.csv", tmp_path / "run", ["path,label,subject"]
    labels = ["A\N{COMBINING DIAERESIS}", "B"] * 8  # composed, the first would sort last
    for n, label in enumerate(labels):
        path = scan_files.save(tmp_path / f"sub-{n % 8}_ses-{n // 8}.nii", scan_files.head(n))
        lines.append(f"{path.name},{label},{'p' * (partly_named and not n)}")
    sheet.write_text("\n".join(lines), encoding="utf-8")
    rows = [row._replace(label=x, lone=True) for row, x in zip(sources.listed(sheet), labels, strict=True)]
    begun = sources.load(sheet, size=4, rows=rows)
    interrupted(2, begun, out, "cnn25d", replace(DEFAULT, epochs=2))

    command = ["train", str(sheet), "--size", "4", "--model", "cnn25d", "--device", "cpu", "--out", str(out)]
    with patch.object(Step, "__call__", side_effect=KeyboardInterrupt):
        assert main([*command, "--epochs", "2", "--resume"]) == 130
    assert main([*command, "--epochs", "2", "--resume"]) == 0
    assert capsys.readouterr().err.count("keeps the split that it began with") == 2
    assert (out / "split.csv").read_text(encoding="utf-8") == begun.split_sheet

    # A new run never inherits it.
    assert main([*command, "--epochs", "1", "--resume", "--overwrite"]) == partly_named
    assert partly_named or (out / "split.csv").read_text(encoding="utf-8") != begun.split_sheet


def test_other_data_or_options_are_refused_by_name(tmp_path, data):
    out = tmp_path / "run"
    interrupted(4, data, out, "cnn25d", SHORT)
    before, volumes = snapshot(out), data.train.volumes.copy()
    volumes[-1, -1, -1, -1] += 1
    for changed, message in [
        ({"seed": 1}, "seed 0, not 1"),
        ({"model": "qcnn"}, "model.name 'cnn25d', not 'qcnn'"),
        ({"recipe": replace(SHORT, epochs=4)}, "recipe.epochs 3, not 4"),
        ({"data": replace(data, train=Split(volumes, data.train.labels))}, "data.train_volumes"),
        ({"data": replace(data, val=Split(data.val.volumes, 1 - data.val.labels))}, "data.val_labels"),
        ({"seed": 1, "overwrite": True}, "seed 0, not 1"),
        ({"resume": False}, "unfinished run: pass --resume"),
    ]:
        with pytest.raises(PipelineError, match=message):
            train(**{"data": data, "out": out, "model": "cnn25d", "recipe": SHORT, "resume": True} | changed)
    with pytest.raises(PipelineError, match=r"unfinished.*--resume"):
        run_folder.load(out)
    assert snapshot(out) == before

    (out / run_folder.CHECKPOINT).write_bytes(before[out / run_folder.CHECKPOINT][:-9])
    with pytest.raises(PipelineError, match="damaged"):
        train(data, out, "cnn25d", SHORT, resume=True)


def test_a_finished_run_stays_until_its_resumed_replacement_ends(tmp_path, data):
    out = tmp_path / "run"
    train(replace(data, split_sheet="path\n"), out, "cnn25d", SHORT, device="cpu")
    before = snapshot(out)
    assert before[out / "split.csv"] == b"path\n"
    assert train(data, out, "cnn25d", SHORT, device="cpu", resume=True).description["seed"] == 0
    assert snapshot(out) == before

    interrupted(4, data, out, "cnn25d", SHORT, seed=1, overwrite=True)
    assert run_folder.load(out).description["seed"] == 0
    train(data, out, "cnn25d", SHORT, seed=1, device="cpu", resume=True)
    assert run_folder.load(out).description["seed"] == 1
    assert not (out / "split.csv").exists()
