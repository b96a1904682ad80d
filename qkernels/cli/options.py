"""Option types and options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from os.path import expanduser
from pathlib import Path


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) < 2**32):
            raise ArgumentTypeError(f"{text!r} must be a whole number from {least} to {2**32 - 1}")
        return int(text)

    return parse


def path(text: str) -> Path:
    return Path(expanduser(text))  # Path's own raises at a name such as ~$scans.csv


def add_training(parser: ArgumentParser, epochs: int | None = None, seed: str = "the random seed") -> None:
    add, shown = parser.add_argument, epochs or "the recipe's"
    add("--epochs", type=whole_number(1), default=epochs, help=f"passes over the data (default: {shown})")
    add("--seed", type=whole_number(0), default=0, help=f"{seed} (default: 0)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_rerunning(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--resume", action="store_true", help="go on from the last whole epoch of the run in --out")
    add("--overwrite", action="store_true", help="replace the run in --out once this one ends")
