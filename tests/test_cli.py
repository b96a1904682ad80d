import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from qkernels import backends
from qkernels.cli import main
from qkernels.cli.parser import MODEL_NAMES
from qkernels.models import MODELS

from .pipelines.files import needs_extra, snapshot, write_set

EXTRA = ("matplotlib", "medmnist", "rich", "safetensors", "scipy", "sklearn")


def without(modules, *arguments, setup=""):
    """Runs `python -m qkernels` as if some packages were not installed."""
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules!r})); {setup}\n"
        "runpy.run_module('qkernels', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])


@pytest.mark.parametrize("command", [[], ["demo"], ["train"], ["predict"], ["compare"], ["cae", "train"]])
def test_help_needs_neither_torch_nor_numpy(command):
    result = without(("torch", "numpy", *EXTRA), *command, "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("usage: qkernels")


def test_the_options_name_every_model():
    assert tuple(MODELS) == MODEL_NAMES


def test_a_missing_extra_says_how_to_install_it(tmp_path):
    result = without(EXTRA, "train", "vesselmnist3d", "--root", tmp_path, "--out", tmp_path / "run")
    assert result.returncode == 1
    assert re.fullmatch(r"qkernels train: error: .*pip install '\.\[medical\]'.*\n", result.stderr)
    assert not list(tmp_path.iterdir())


def test_the_demo_checks_times_and_learns_with_no_extra():
    briefly = "from qkernels.pipelines import demo; demo._BATCH = 1"
    result = without(EXTRA, "demo", "--device", "cpu", setup=briefly)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Right: .*\nSpeed-up: \d+\.\d×", result.stdout)
    assert int(re.search(r"names (\d+)%", result.stdout)[1]) >= 70


def test_info_gives_the_reason_for_an_unusable_back_end(capsys, monkeypatch):
    monkeypatch.setattr(backends, "availability", lambda: {"cpu": None, "triton": "there is no GPU"})
    assert main(["info"]) == 0
    assert re.search(r"cpu +usable\n +triton +not usable: there is no GPU", capsys.readouterr().out)


@pytest.mark.parametrize(
    "options", [["--epochs", "0"], ["--seed", "-1"], ["--seed", "1" * 30], ["--model", "x"], ["--size", "a"]]
)
def test_a_bad_option_is_named(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "vesselmnist3d", *options])
    assert re.search(f"argument {options[0]}: .*{options[1]}", capsys.readouterr().err)


def test_train_prints_csv_and_keeps_an_earlier_run(tmp_path, capsys, monkeypatch):
    needs_extra()
    monkeypatch.setitem(sys.modules, "medmnist", None)
    write_set(tmp_path, "organmnist3d")
    out = tmp_path / "run"
    command = [
        "train",
        "OrganMNIST3D",
        "--size",
        "6",
        "--epochs",
        "1",
        "--root",
        str(tmp_path),
        "--out",
        str(out),
    ]

    assert main(command) == 0
    printed = capsys.readouterr()
    rows = list(csv.DictReader(printed.out.splitlines()))
    scores = json.loads((out / "metrics.json").read_text())
    assert {row["split"]: float(row["auc"]) for row in rows} == {
        s: round(scores[s]["auc"], 4) for s in ("val", "test")
    }
    assert "epoch 1/1" in printed.err
    assert json.loads((out / "run.json").read_text())["recipe"]["mirror"] is False

    before = snapshot(out)
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert snapshot(out) == before

    assert main([*command, "--overwrite", "--no-test", "--mirror", "--model", "cnn25d"]) == 0
    description = json.loads((out / "run.json").read_text())
    assert (description["model"]["name"], description["recipe"]["mirror"]) == ("cnn25d", True)
    assert "test" not in json.loads((out / "metrics.json").read_text())


def test_compare_defaults_to_the_papers_sets_size_and_recipe(tmp_path, capsys):
    needs_extra()
    names = ["organmnist3d", "nodulemnist3d", "synapsemnist3d"]
    for name, count in zip(names, (11, 2, 2), strict=True):
        write_set(tmp_path, name, 64, (count,) * 3)
    out = tmp_path / "out"
    options = ["--models", "qcnn", "--runs", "1", "--epochs", "1", "--device", "cpu"]
    assert main(["compare", "--root", str(tmp_path), "--out", str(out), *options]) == 0
    printed = capsys.readouterr().out
    assert printed == (out / "table.csv").read_text()
    rows = list(csv.DictReader(printed.splitlines()))
    assert [row["dataset"] for row in rows] == names
    assert (rows[0]["size"], rows[0]["parameters"], rows[0]["paper_accuracy"]) == ("64", "309680", "0.7214")
    assert "Recipe: paper" in (out / "table.md").read_text()


def test_train_never_replaces_its_own_sheet(tmp_path, capsys):
    needs_extra()
    (tmp_path / "split.csv").write_text("path,label\n")
    assert main(["train", str(tmp_path / "split.csv"), "--out", str(tmp_path), "--overwrite"]) == 1
    assert "would overwrite its input" in capsys.readouterr().err


def test_a_closed_pipe_ends_a_command_quietly():
    setup = (
        "import os; from qkernels.cli import commands\n"
        "def info(options): print('row')\n"
        "commands.info = info; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)"
    )
    result = without(("torch",), "info", setup=setup)
    assert (result.returncode, result.stderr) == (141, "")
