"""What each process of `test_team.py` runs. It notes what it saw in `ROOT/RANK.json`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from qkernels.cli import main
from qkernels.pipelines.classifier.classification import Classification
from qkernels.pipelines.datasets import sources
from qkernels.pipelines.recipes import Optimisation
from qkernels.pipelines.reports import plots
from qkernels.pipelines.storage import folders, store
from qkernels.pipelines.training import team
from qkernels.pipelines.training.task import Task
from qkernels.pipelines.training.trainer import Trainer

LARGE = np.arange(5 * 2**19, dtype=np.float32).reshape(5, -1)


class Line(Task):
    """A regression with no randomness in its steps. Its last batch, and its validation split, are one row."""

    recipe = Optimisation("line", 3, 3, 0.1, 0.0, 0.0, "cosine", None)
    device, train_count, val_count = torch.device("cpu"), 7, 1
    points = torch.arange(21.0).view(7, 3).sin()
    describe = scores = conclude = None

    def build(self):
        return nn.Linear(2, 1)

    def initialise(self, model):
        nn.init.constant_(model.bias, 2)

    def loss(self, model, indices):
        return self.evaluate(model, indices).mean()

    def evaluate(self, model, indices):
        return (model(self.points[indices, :2]) - self.points[indices, 2:]).square()


def fitted_line():
    trainer = Trainer(Line(), 0)
    losses = [trainer.train_epoch(epoch) for epoch in range(3)]
    return [*losses, *trainer.model.weight[0].tolist(), *trainer.validate()[:, 0].tolist()]


def watch(owner, name, note):
    real = getattr(owner, name)

    def watched(*arguments):
        note(*arguments)
        return real(*arguments)

    setattr(owner, name, watched)


def run(root):
    seen = {"writes": [], "loads": [], "validated": [], "statuses": []}
    watch(folders, "write_whole", lambda path, _: seen["writes"].append(path.name))
    watch(sources, "load", lambda source, *_: seen["loads"].append(source))
    watch(Classification, "evaluate", lambda _, model, indices: seen["validated"].extend(indices.tolist()))
    stops = []

    def stop_once(_, epoch, after_step):
        if stops and epoch == stops[0]:
            stops.clear()
            raise KeyboardInterrupt

    for name in ("curves", "roc", "confusion"):
        setattr(plots, name, lambda *arguments: b"")

    def train(out, *options):
        command = ["train", "vesselmnist3d", "--size", "6", "--epochs", "2", "--device", "cpu"]
        seen["statuses"].append(main([*command, "--root", str(root), "--out", str(root / out), *options]))

    train("whole")
    first = json.loads(json.dumps(seen))
    seen["line"] = fitted_line()
    seen["large"] = store.digest(team.share(lambda: {"in": LARGE[::-1]})["in"])
    watch(Trainer, "train_epoch", stop_once)
    stops.append(1)
    train("run")
    train("run")
    train("run", "--resume")
    (root / f"{os.environ['RANK']}.json").write_text(json.dumps(seen | {"first": first}))


if __name__ == "__main__":
    run(Path(sys.argv[1]))
