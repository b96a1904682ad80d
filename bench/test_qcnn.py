"""The whole Q-CNN: a training step, inference, peak memory, where a step's time goes, and an epoch."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import perf_counter
from unittest.mock import patch

import numpy as np
import pytest
import torch

from qkernels.backends.cpu.blocks import KernelBlockPlan
from qkernels.backends.cpu.passes import KernelPlan
from qkernels.models import QCNN
from qkernels.pipelines import recipes
from qkernels.pipelines.classifier.classification import Classification
from qkernels.pipelines.classifier.costs import peak_bytes
from qkernels.pipelines.storage.data import Dataset, Split
from tests.pipelines.files import needs_extra

from .qcnn_rivals import CLASSES, inference, networks, training_step
from .timing import race

BATCHES = {28: 32, 64: 32, 128: 8}
CPU = torch.device("cpu")


def unfolded(names):
    return [name for name in names if name != "ours" and "folded" not in name]


def note_unfolded(result):
    ratio = min(result.times[name] for name in unfolded(result.times)) / result.times["ours"]
    result.notes["Against unfolded forms"] = f"{ratio:.2f}×"


def contenders(call, size, batch, dropout, compiled):
    volumes = torch.randn(batch, 1, size, size, size)
    sides = networks(size, dropout, compiled=compiled)
    return [{name: call(model, volumes) for name, model in side.items()} for side in sides]


@pytest.mark.parametrize(("size", "dropout"), [(28, 0.0), (64, 0.0), (64, 0.2), (128, 0.0)])
def test_step(compete, compiled, report, size, dropout):
    name = f"step-{size}{'-dropout' * bool(dropout)}"
    ours, stock = contenders(training_step, size, BATCHES[size], dropout, compiled)
    note_unfolded(compete("Q-CNN steps", name, 0, ours, stock))
    peaks = {name: peak_bytes(step, CPU) for name, step in (ours | stock).items()}
    leanest = min(stock, key=peaks.get)
    row = {
        "Call": name,
        "Ours, MB": f"{peaks['ours'] / 1e6:.0f}",
        "Stock, MB": f"{peaks[leanest] / 1e6:.0f}",
        "Leanest stock form": leanest,
        "Share": f"{peaks['ours'] / peaks[leanest]:.2f}",
        "Of unfolded forms": f"{peaks['ours'] / min(map(peaks.get, unfolded(stock))):.2f}",
    }
    report("peak memory of a Q-CNN step", row)


@pytest.mark.parametrize("whole_batch", [True, False], ids=["batch", "one"])
@pytest.mark.parametrize("size", BATCHES)
def test_inference(compete, compiled, size, whole_batch):
    batch = BATCHES[size] if whole_batch else 1
    sides = contenders(inference, size, batch, 0.0, compiled)
    note_unfolded(compete("Q-CNN inference", f"inference-{size}-batch-{batch}", 0, *sides))


_PASSES = {
    "Converter and first convolution": (KernelPlan, ["forward_into", "weight_grad"]),
    "Forward, with ReLU and statistics": (KernelBlockPlan, ["activate"]),
    "Norm and pooling": (KernelBlockPlan, ["finish"]),
    "Norm's gradient": (KernelBlockPlan, ["receive", "sums"]),
    "Backward": (KernelBlockPlan, ["backward"]),
}


@pytest.mark.parametrize("size", BATCHES)
def test_where_the_time_goes(benchmark, report, size):
    model, seconds = QCNN(CLASSES, size, feature_dropout=0), Counter()
    step = training_step(model, torch.randn(BATCHES[size], 1, size, size, size))

    def timed(title, function):
        def call(*arguments):
            start = perf_counter()
            result = function(*arguments)
            seconds[title] += perf_counter() - start
            return result

        return call

    step()
    with ExitStack() as patches:
        for title, (plan, methods) in _PASSES.items():
            for name in methods:
                patches.enter_context(patch.object(plan, name, timed(title, getattr(plan, name))))
        benchmark.pedantic(timed("all", step), rounds=10)
    total = seconds.pop("all")
    seconds["The rest"] = total - seconds.total()
    shares = {title: f"{seconds[title] / total:.0%}" for title in [*_PASSES, "The rest"]}
    report("where a Q-CNN step's time goes", {"Size": size, **shares})


@pytest.mark.parametrize("size", BATCHES)
def test_epoch(benchmark, report, tmp_path, size):
    """The default recipe on random uint8 volumes, through the command."""
    needs_extra()
    count, epochs, generator = 320 if size < 128 else 64, 3, np.random.default_rng(0)
    splits = {
        name: Split(generator.integers(0, 256, (n, size, size, size), np.uint8), np.arange(n) % 2)
        for name, n in (("train", count), ("val", count // 8))
    }
    arrays = {f"{name}_images": s.volumes for name, s in splits.items()}
    np.savez(tmp_path / "data.npz", **arrays, **{f"{name}_labels": s.labels for name, s in splits.items()})
    options = ["--size", str(size), "--epochs", str(epochs), "--mirror", "--no-test", "--device", "cpu"]
    command = [sys.executable, "-m", "qkernels", "train", tmp_path / "data.npz", "--out", tmp_path / "run"]
    benchmark.pedantic(partial(subprocess.run, [*command, *options], check=True))
    epoch = json.loads((tmp_path / "run/metrics.json").read_bytes())["train_seconds"] / epochs

    recipe = replace(recipes.DEFAULT, shift_from=0)  # a set of the usual size is shifted too
    task = Classification("qcnn", Dataset("random", ("a", "b"), True, *splits.values()), recipe, CPU)
    batches = torch.randperm(count).split(task.recipe.batch_size)
    loading = race({"ours": lambda: [task.inputs(indices).shape for indices in batches]}, {})["ours"]
    row = {
        "Size": size,
        "Volumes": count,
        "Epoch, s": f"{epoch:.2f}",
        "Volumes a second": f"{count / epoch:.0f}",
    }
    report("an epoch of `qkernels train`", row | {"Loading and augmenting": f"{loading / epoch:.1%}"})
