"""Cross-validates a recipe on a MedMNIST3D set's training and validation volumes. The test split is unread.

python -m bench.cross_validate adrenalmnist3d --folds 0 --set epochs=30 muon=0
"""

import json
import sys
from argparse import ArgumentParser
from dataclasses import replace

import numpy as np

from qkernels.pipelines import medmnist_files, recipes
from qkernels.pipelines.classifier.classification import Classification, probabilities
from qkernels.pipelines.inference import Probabilities
from qkernels.pipelines.published import catalogue
from qkernels.pipelines.reports import metrics
from qkernels.pipelines.storage import sheets
from qkernels.pipelines.storage.data import Dataset, Split
from qkernels.pipelines.training import devices
from qkernels.pipelines.training.trainer import Trainer

FOLDS = 3
SCORES = ("auc", "accuracy", "balanced_accuracy", "majority_accuracy")


def held_out(data: Dataset, fold: int) -> Dataset:
    """Both splits pooled, with a third of each class for validation."""
    volumes = np.concatenate([data.train.volumes, data.val.volumes])
    labels = np.concatenate([data.train.labels, data.val.labels])
    generator, folds = np.random.default_rng(0), np.empty_like(labels)
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        folds[members] = np.arange(len(members)) % FOLDS
    train, val = (Split(volumes[side], labels[side]) for side in (folds != fold, folds == fold))
    return replace(data, train=train, val=val)


def scores(data: Dataset, recipe: recipes.Recipe, seed: int) -> list[float]:
    """Of the last epoch, since choosing one on the held-out volumes would flatter."""
    task = Classification("qcnn", data, recipe, devices.prepare())
    trainer = Trainer(task, seed)
    for epoch in range(recipe.epochs):
        trainer.train_epoch(epoch)
    predictor = Probabilities(trainer.result, task.recipe.views())
    predicted = probabilities(predictor, data.val, recipe.batch_size, task.device)
    report = metrics.report(data.val.labels, predicted, data.train.labels)
    return [*(report[key] for key in SCORES), metrics.auc(data.val.labels, trainer.validate())]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=catalogue.SETS)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--root", default=catalogue.DEFAULT_ROOT)
    parser.add_argument("--recipe", choices=recipes.RECIPES, default="default")
    parser.add_argument("--folds", type=int, nargs="+", choices=range(FOLDS), default=range(FOLDS))
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=JSON", help="changes to the recipe")
    options = parser.parse_args()
    changes = {field: json.loads(value) for field, value in (text.split("=") for text in options.set)}
    recipe = replace(recipes.RECIPES[options.recipe], **changes)
    data = medmnist_files.load(options.name, options.size, options.root, test=False)
    sys.stdout.write(sheets.csv_line(["fold", *SCORES, "auc_of_one_view"]))
    for fold in options.folds:
        row = [round(score, 4) for score in scores(held_out(data, fold), recipe, fold)]
        print(sheets.csv_line([fold, *row]), end="", flush=True)


if __name__ == "__main__":
    main()
