"""Progress, on standard error. Under torchrun, only the first process speaks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

_quiet = os.environ.get("RANK", "0") != "0"
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=_quiet)


def say(text: str) -> None:
    _console.print(text)


@contextmanager
def bar(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. Only a terminal gets the bar; a log gets what is said."""
    hidden = not _console.is_terminal
    with Progress(console=_console, transient=True, refresh_per_second=2, disable=hidden) as progress:
        yield partial(progress.advance, progress.add_task(escape(label), total=total))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
