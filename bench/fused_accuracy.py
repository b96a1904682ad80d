"""`python -m bench.fused_accuracy NAME`: the Q-CNN's validation AUC with fused blocks, and without."""

import argparse
from dataclasses import replace

import torch

from qkernels.pipelines import medmnist_files, recipes
from qkernels.pipelines.classifier.classification import Classification
from qkernels.pipelines.published import catalogue
from qkernels.pipelines.training.trainer import Trainer

from .table import markdown


class Separate(Classification):
    def build(self):
        model = super().build()
        for module in model.modules():
            module.register_forward_hook(lambda *_: None)  # a module with a hook is never fused
        return model


def validation_auc(task, seed):
    trainer = Trainer(task, seed)
    for epoch in range(task.recipe.epochs):
        trainer.train_epoch(epoch)
    return task.scores(trainer.validate())["val_auc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=catalogue.SETS)
    parser.add_argument("--root", default=catalogue.DEFAULT_ROOT)
    for option, default in (("--size", 28), ("--epochs", 15), ("--seeds", 3)):
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()
    data = medmnist_files.load(options.name, options.size, options.root, test=False)
    recipe, rows = replace(recipes.DEFAULT, epochs=options.epochs), []
    for title, kind in (("Fused", Classification), ("Separate", Separate)):
        task = kind("qcnn", data, recipe, torch.device("cpu"))
        rows.append(
            {"Modules": title} | {f"Seed {n}": f"{validation_auc(task, n):.3f}" for n in range(options.seeds)}
        )
    print(markdown(rows))


if __name__ == "__main__":
    main()
