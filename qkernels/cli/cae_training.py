"""`qkernels cae train` and `qkernels cae evaluate`. Each function's docstring is its help."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace

from ..pipelines.cae.recipes import RECIPES
from ..pipelines.errors import PipelineError
from .options import add_rerunning, add_training, path


def train(options: Namespace) -> None:
    """Train an autoencoder on prepared scans, and print its validation scores as CSV."""
    from ..pipelines import progress
    from ..pipelines.cae.train import train
    from ..pipelines.reports import tables
    from ..pipelines.training import team

    recipe = RECIPES[options.recipe]
    recipe = replace(recipe, epochs=options.epochs or recipe.epochs)
    rerun = options.overwrite, options.resume
    run = train(options.sheet, options.out, recipe, options.depth, options.seed, options.device, *rerun)
    progress.say(f"Kept epoch {run.metrics['best_epoch']}, chosen on validation, in {options.out}")
    if team.leads():
        sys.stdout.write(tables.as_csv([{"split": "val", **run.metrics["val"]}]))


def evaluate(options: Namespace) -> None:
    """Print runs' RMSE and SNR beside the mean image and PCA, as CSV, and draw their reconstructions."""
    from ..pipelines import progress
    from ..pipelines.cae.evaluate import evaluate
    from ..pipelines.reports import tables

    runs = list(dict.fromkeys(options.runs))
    sheet = runs.pop() if runs[-1].is_file() or runs[-1].suffix.lower() == ".csv" else None
    if not runs:
        raise PipelineError(f"{sheet} is not a run: give the --out folder of `qkernels cae train` before it")
    table = evaluate(runs, options.out, sheet, options.test, options.pca, options.device, options.overwrite)
    progress.say(f"The tables and the figures are in {options.out}")
    sys.stdout.write(tables.as_csv(table))


def add_commands(command: Callable[[Callable[[Namespace], None]], ArgumentParser]) -> None:
    default = "(default: %(default)s)"

    parser = command(train)
    add = parser.add_argument
    add("sheet", type=path, metavar="CSV", help="the scans, in a `path` column; a `split` column is optional")
    add("--out", type=path, default="run", help=f"the folder to write {default}")
    add(
        "--recipe",
        choices=RECIPES,
        default="default",
        help=f"a deformed template, or the paper's CAE {default}",
    )
    add("--depth", type=int, choices=range(1, 6), help="the paper's blocks (default: all that the grid has)")
    add_training(parser)
    add_rerunning(parser)

    add = command(evaluate).add_argument
    add(
        "runs",
        nargs="+",
        type=path,
        metavar="RUN",
        help="run folders; then a CSV, for scans other than their own",
    )
    add("--out", type=path, default="evaluation", help=f"the folder to write {default}")
    add(
        "--no-test", dest="test", action="store_false", help="leave the test scans unscored; use this to tune"
    )
    add(
        "--no-pca",
        dest="pca",
        action="store_false",
        help="leave out the PCA baseline, which is most of the time",
    )
    add("--overwrite", action="store_true", help="replace an earlier evaluation in --out")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
