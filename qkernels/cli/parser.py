"""The commands' options."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path

from ..pipelines import catalogue, paper
from ..pipelines.recipes import RECIPES
from . import commands

MODEL_NAMES = ("qcnn", "cnn25d", "cnn3d", "acscnn")  # the keys of `models.MODELS`, which would load PyTorch


def _whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) < 2**32):
            raise ArgumentTypeError(f"{text!r} must be a whole number from {least} to {2**32 - 1}")
        return int(text)

    return parse


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def _add_training(parser: ArgumentParser, epochs: int | None = None, seed: str = "the random seed") -> None:
    add, shown = parser.add_argument, epochs or "the recipe's"
    add("--epochs", type=_whole_number(1), default=epochs, help=f"passes over the data (default: {shown})")
    add("--seed", type=_whole_number(0), default=0, help=f"{seed} (default: 0)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def _add_experiment(parser: ArgumentParser, recipe: str, out: str) -> None:
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--size", type=_whole_number(4), default=paper.SIZE, help=f"the volumes' edge, 28 or 64 {default}")
    add("--root", type=_folder, default=catalogue.DEFAULT_ROOT, help=f"the folder of .npz files {default}")
    add("--out", type=_folder, default=out, help=f"the folder to write {default}")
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

    _add_training(command(commands.demo), epochs=8)
    command(commands.info)

    train = command(commands.train)
    train.add_argument("name", type=str.lower, metavar="NAME", help=f"one of {sets}")
    train.add_argument("--model", choices=MODEL_NAMES, default="qcnn", help="the network (default: qcnn)")
    _add_experiment(train, recipe="default", out="run")
    _add_training(train)
    train.add_argument("--overwrite", action="store_true", help="replace the run in --out once this one ends")

    compare = command(commands.compare)
    add = compare.add_argument
    add(
        "names", nargs="*", type=str.lower, metavar="NAME", help=f"any of {sets} (default: the paper's three)"
    )
    add("--models", nargs="+", choices=MODEL_NAMES, default=MODEL_NAMES, help="the networks (default: all)")
    add("--runs", type=_whole_number(1), default=paper.RUNS, help="seeds for each row (default: %(default)s)")
    _add_experiment(compare, recipe="paper", out="comparison")
    _add_training(compare, seed="the first run's seed")
    return parser
