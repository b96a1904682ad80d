import errno
import json
import os
from pathlib import Path

import pytest
import torch

from .files import needs_extra, snapshot

needs_extra()
from safetensors.torch import save_file  # noqa: E402

from qkernels.models import CNN25D  # noqa: E402
from qkernels.pipelines import run_folder  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402


def save(folder, seed, overwrite=False):
    torch.manual_seed(seed)
    description = {"model": {"name": "cnn25d", "arguments": {"num_classes": 2, "size": 4}}, "seed": seed}
    with run_folder.claim(folder, overwrite):
        run_folder.save(
            folder, run_folder.Run(description, CNN25D(2, 4), {"seed": seed}), {"curves.png": bytes([seed])}
        )


def stored_seed(folder):
    """The seed of the run that the folder opens as, after checking that all its files are from that run."""
    run = run_folder.load(folder)
    torch.manual_seed(seed := run.description["seed"])
    torch.testing.assert_close(run.model.state_dict(), CNN25D(2, 4).state_dict(), rtol=0, atol=0)
    assert (run.metrics, (folder / "curves.png").read_bytes()) == ({"seed": seed}, bytes([seed]))
    return seed


def test_an_earlier_run_is_replaced_only_when_asked(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(PipelineError, match=r"an earlier run.*--overwrite"):
        save(tmp_path, 2)
    assert stored_seed(tmp_path) == 1
    save(tmp_path, 2, overwrite=True)
    assert stored_seed(tmp_path) == 2


def test_other_files_are_never_touched(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(PipelineError, match=r"other files, such as notes\.txt"):
        save(tmp_path, 1)
    assert list(tmp_path.iterdir()) == [notes]
    with pytest.raises(PipelineError, match="is a file"):
        save(notes, 1, overwrite=True)
    save(tmp_path, 1, overwrite=True)
    assert notes.read_text() == "mine"


def test_two_runs_cannot_write_one_folder(tmp_path):
    with run_folder.claim(tmp_path), pytest.raises(PipelineError, match="another command is writing"):
        save(tmp_path, 1, overwrite=True)
    save(tmp_path, 2)
    assert stored_seed(tmp_path) == 2


def test_a_run_of_another_task_is_refused_by_name(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(PipelineError, match="give a run of the task 'autoencoder'"):
        run_folder.load(tmp_path, "autoencoder")


def fail_at(monkeypatch, owner, name, call, fault):
    """Makes a function raise from its `call`-th call on."""
    real, calls = getattr(owner, name), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) >= call:
            raise fault
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("file", range(1, 5))
def test_a_full_disk_keeps_the_earlier_run(tmp_path, monkeypatch, file):
    save(tmp_path, 1)
    before = snapshot(tmp_path)
    fail_at(monkeypatch, os, "fsync", file, OSError(errno.ENOSPC, "full"))
    with pytest.raises(OSError, match="full"):
        save(tmp_path, 2, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("rename", range(1, 9))
def test_a_save_cut_off_at_any_rename_opens_as_one_whole_run(tmp_path, monkeypatch, rename):
    save(tmp_path, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, Path, "replace", rename, KeyboardInterrupt())
        save(tmp_path, 2, overwrite=True)
    assert stored_seed(tmp_path) == (1 if rename <= 4 else 2)


def test_a_newer_format_is_neither_opened_nor_replaced(tmp_path):
    (tmp_path / "run.json").write_text('{"format": "qkernels-run", "format_version": 3}')
    for attempt in (run_folder.load, lambda folder: save(folder, 1, overwrite=True)):
        with pytest.raises(PipelineError, match=r"qkernels-run format 3.*up to format 2: upgrade"):
            attempt(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", None, "has no run.json"),
        ("run.json", b"{", "not valid JSON"),
        ("run.json", b"[1]", "not a qkernels-run file"),
        ("run.json", b'{"format": "qkernels-run", "format_version": 1}', "damaged.*model"),
        ("weights.safetensors", None, "damaged"),
        ("weights.safetensors", b"\x80\x04K\x01.", "damaged"),
    ],
)
def test_damage_is_named(tmp_path, name, content, message):
    save(tmp_path, 1)
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(PipelineError, match=message):
        run_folder.load(tmp_path)


# Format 1, spelt out with no help from the package. A change that breaks this test breaks users' runs.
# For each model: the widths from the input to the logits, the filters' shape, and the parts of a channel.
FORMAT_1 = {
    "qcnn": ((16, 48, 100, 204, 408, 204, 8), (3, 3), 4),
    "cnn25d": ((4, 26, 53, 106, 212, 106, 2), (3, 3), 1),
    "cnn3d": ((1, 16, 32, 64, 128, 64, 2), (3, 3, 3), 1),
    "acscnn": ((1, 27, 54, 108, 217, 108, 2), (3, 3), 1),
}
FORMAT_1_LOGITS = {
    "qcnn": [0.14397, -0.13801],
    "cnn25d": [-0.30971, 0.22714],
    "cnn3d": [-0.49147, 0.15091],
    "acscnn": [0.24121, -0.37310],
}


def pattern(*shape, salt):
    """Values of about ±1 that depend on no random generator."""
    return ((torch.arange(torch.Size(shape).numel()) + salt) ** 2 % 1009 / 504.5 - 1).view(shape)


@pytest.mark.parametrize("model", FORMAT_1)
def test_format_1_opens_and_predicts_as_it_always_has(tmp_path, model):
    widths, taps, parts = FORMAT_1[model]
    weights = (
        {"stem.weight": pattern(3, 4, 4, salt=50), "stem.bias": pattern(3, 4, salt=70)} if parts == 4 else {}
    )
    layers = [f"features.block{n}.conv" for n in range(1, 5)] + ["head.hidden", "head.output"]
    for n, (layer, inputs, outputs) in enumerate(zip(layers, widths, widths[1:], strict=False)):
        weight = pattern(outputs, inputs // parts, *(taps if n < 4 else ()), salt=n)
        weights[f"{layer}.weight"] = weight * 2 / (parts * weight[0].numel()) ** 0.5
        weights[f"{layer}.bias"] = pattern(outputs, salt=40 + n) / 10
        if n < 4:
            norm = layer.replace("conv", "norm")
            for salt, name in enumerate(("bias", "running_mean", "weight", "running_var")):
                weights[f"{norm}.{name}"] = salt // 2 + pattern(outputs, salt=100 * salt + 30 + n) / 4
            weights[f"{norm}.num_batches_tracked"] = torch.tensor(1)
    save_file(weights, tmp_path / "weights.safetensors")
    arguments = {"num_classes": 2, "size": 4, "dropout": 0.2, "feature_dropout": 0.0}
    description = {
        "format": "qkernels-run",
        "format_version": 1,
        "model": {"name": model, "arguments": arguments},
    }
    (tmp_path / "run.json").write_text(json.dumps(description))
    (tmp_path / "metrics.json").write_text("{}")

    logits = run_folder.load(tmp_path).model(pattern(1, 1, 4, 4, 4, salt=30))[0].tolist()
    assert logits == pytest.approx(FORMAT_1_LOGITS[model], abs=1e-4)
