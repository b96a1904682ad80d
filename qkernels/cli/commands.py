"""One function for each command. Each imports its own pipeline, and its docstring is its help."""

import platform
import sys
from argparse import Namespace
from dataclasses import replace

from ..pipelines.published import catalogue, paper
from ..pipelines.recipes import RECIPES, Recipe
from .options import path


def _recipe(options: Namespace) -> Recipe:
    given = {name: value for name in ("epochs", "mirror") if (value := getattr(options, name)) is not None}
    return replace(RECIPES[options.recipe], **given)


def demo(options: Namespace) -> None:
    """Check the kernel, time it, and train a Q-CNN on generated volumes."""
    from ..pipelines.demo import demo

    demo(options.epochs, options.seed, options.device)


def info(options: Namespace) -> None:
    """Say which back ends are usable here, and why the others are not."""
    import torch

    from .. import backends
    from ..backends import cpu
    from ..pipelines.training import devices, versions

    print(", ".join(f"{name} {version or '(not installed)'}" for name, version in versions.current().items()))
    print(f"System: {platform.platform()}")
    print(f"Training device: {devices.describe(devices.prepare())}")
    print(f"Vector instructions in PyTorch: {torch.backends.cpu.get_cpu_capability()}")
    availability = backends.availability()
    if availability["cpu"] is None:
        print(f"Vector instructions in qkernels: {cpu.instruction_set()}")
    print("Back ends:")
    for name, reason in availability.items():
        print(f"  {name:7} {'usable' if reason is None else f'not usable: {reason}'}")
    if forced := backends.forced_backend():
        unknown = "" if forced in availability else f", which is none of {', '.join(availability)}"
        print(f"QKERNELS_BACKEND forces {forced!r}{unknown}.")


def train(options: Namespace) -> None:
    """Train a classifier on your own scans or a MedMNIST3D set, and print its scores as CSV."""
    from ..pipelines import progress
    from ..pipelines.datasets import sources
    from ..pipelines.reports import tables
    from ..pipelines.train import train
    from ..pipelines.training import devices, team
    from ..pipelines.training.attempt import attempt

    out, recipe, seed = options.out, _recipe(options), options.seed
    rerun = {"overwrite": options.overwrite, "resume": options.resume}
    data = options.source, options.label, options.size, options.root, seed, options.test
    devices.prepare(options.device)  # to refuse a wrong one at once
    run = attempt(
        path(options.source),
        out,
        (data, options.model, recipe),
        lambda: sources.listed(options.source, options.label),
        lambda rows: sources.load(*data, out, rows),
        lambda loaded: loaded.train.volumes,
        lambda loaded: train(loaded, out, options.model, recipe, seed, options.device, **rerun),
        **rerun,
    )
    progress.say(f"Kept epoch {run.metrics['best_epoch']}, chosen on validation, in {out}")
    if team.leads():
        sys.stdout.write(tables.as_csv(tables.run_rows(run.metrics)))


def compare(options: Namespace) -> None:
    """Train models on data sets over several seeds, and print the table as CSV. Repeat it to resume."""
    from ..pipelines import medmnist_files, progress
    from ..pipelines.compare import compare
    from ..pipelines.reports import tables

    names, models = list(dict.fromkeys(options.names or paper.TABLE_2)), list(dict.fromkeys(options.models))
    for name in names:
        catalogue.look_up(name)  # a typo in the last name must not wait for the first one's download
    datasets = [medmnist_files.load(name, options.size, options.root, options.test) for name in names]
    seeds = range(options.seed, options.seed + options.runs)
    rows = compare(datasets, options.out, models, seeds, _recipe(options), options.device)
    progress.say(f"The tables, the plot and the runs are in {options.out}")
    sys.stdout.write(tables.as_csv(rows))
