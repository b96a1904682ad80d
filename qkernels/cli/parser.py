"""The commands' options."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable

from ..pipelines.published import catalogue, paper
from ..pipelines.recipes import RECIPES
from . import cae, commands, predict
from .options import add_rerunning, add_training, path, whole_number

MODEL_NAMES = ("qcnn", "cnn25d", "cnn3d", "acscnn")  # the keys of `models.MODELS`, which would load PyTorch


def _add_experiment(parser: ArgumentParser, recipe: str, out: str) -> None:
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--root", type=path, default=catalogue.DEFAULT_ROOT, help=f"the folder of MedMNIST's files {default}")
    add("--out", type=path, default=out, help=f"the folder to write {default}")
    add("--recipe", choices=RECIPES, default=recipe, help=f"the schedule and augmentation {default}")
    add("--mirror", action=BooleanOptionalAction, help="flip volumes at random, whatever the recipe says")
    add("--no-test", dest="test", action="store_false", help="leave the test split unread; use this to tune")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="qkernels", description="Fused quaternion convolutions for PyTorch.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    sets = ", ".join(catalogue.SETS)

    def command(run: Callable[..., None]) -> ArgumentParser:
        subparser = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser

    add_training(command(commands.demo), epochs=8)
    command(commands.info)

    train = command(commands.train)
    add = train.add_argument
    add("source", metavar="DATA", help=f"a CSV of scans, a folder of classes, an .npz, or one of {sets}")
    add("--label", metavar="COLUMN", help="the CSV's column of classes (default: label)")
    add("--model", choices=MODEL_NAMES, default="qcnn", help="the network (default: qcnn)")
    add("--size", type=whole_number(4), help=f"the volumes' edge (default: {paper.SIZE}, or that of an .npz)")
    _add_experiment(train, recipe="default", out="run")
    add_training(train)
    add_rerunning(train)

    predict.add_commands(command)

    compare = command(commands.compare)
    add = compare.add_argument
    add(
        "names", nargs="*", type=str.lower, metavar="NAME", help=f"any of {sets} (default: the paper's three)"
    )
    add("--models", nargs="+", choices=MODEL_NAMES, default=MODEL_NAMES, help="the networks (default: all)")
    add("--runs", type=whole_number(1), default=paper.RUNS, help="seeds for each row (default: %(default)s)")
    add("--size", type=whole_number(4), default=paper.SIZE, help="28 or 64 voxels (default: %(default)s)")
    _add_experiment(compare, recipe="paper", out="comparison")
    add_training(compare, seed="the first run's seed")
    cae.add_to(subparsers)
    return parser
