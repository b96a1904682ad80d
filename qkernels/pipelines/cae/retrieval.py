"""`cae retrieval`: whether nearness of codes means anything, on scans that the run has not seen."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import progress
from ..errors import PipelineError
from ..storage import sheets, store
from . import baselines, columns, seen
from .nearest import Nearest
from .trained import Autoencoder

USUAL_COLUMNS = ("age", "sex")
_NOISE = 0.1  # its deviation, as a share of the run's intensity scale
_RESAMPLES = 2000
_CHANCE = "random"

Codes = dict[str, np.ndarray]  # (N, size), by method


class Score(NamedTuple):
    """A mean over the queries, with its 95% bootstrap interval."""

    measure: str
    method: str
    value: float
    low: float
    high: float
    queries: int


def _score(measure: str, method: str, each: Sequence[float]) -> Score:
    means = np.random.default_rng(0).choice(each, (_RESAMPLES, len(each))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return Score(measure, method, float(np.mean(each)), low, high, len(each))


def likeness(
    name: str, column: columns.Values, codes: Codes, gallery: np.ndarray, queries: np.ndarray, count: int
) -> Iterator[Score]:
    """The neighbours' mean absolute error in a measurement, or their agreement in a category.

    `gallery` and `queries` are places in `column` and in the codes. Scans with no value take no part.
    """
    filled, numeric, values = columns.filled(column), isinstance(column, np.ndarray), np.asarray(column)
    gallery, queries = gallery[filled[gallery]], queries[filled[queries]]
    title = f"{name} error" if numeric else f"{name} agreement"

    def compared(query: int, others: np.ndarray) -> float:
        return np.mean(np.abs(values[others] - values[query]) if numeric else values[others] == values[query])

    for method, own in codes.items():
        nearest = Nearest(own[gallery])
        yield _score(title, method, [compared(q, gallery[nearest.find(own[q], count)[0]]) for q in queries])
    yield _score(title, _CHANCE, [compared(q, gallery) for q in queries])  # the exact expectation


def _recall(title: str, codes: Codes, copies: Codes, originals: np.ndarray) -> Iterator[Score]:
    for method, own in codes.items():
        nearest = Nearest(own)
        found = [nearest.find(copy, 1)[0][0] for copy in copies[method]]
        yield _score(title, method, np.equal(found, originals).tolist())
    yield _score(title, _CHANCE, [1 / len(own)] * len(originals))


def measure(
    run: str | Path,
    sheet: str | Path,
    names: Sequence[str] | None = None,
    count: int = 5,
    split: str = "test",
    device: str = "cpu",
) -> list[Score]:
    """Searches the run's training scans with those of `split`, and compares the columns in `names`.

    `seen.sides_in_run` says which scans are which.
    """
    if split not in ("val", "test") or count < 1:
        raise PipelineError(f"split {split!r} must be val or test, and count {count} at least 1")
    rows = sheets.read(sheet)
    known = list(rows[0].columns)
    names = [columns.named(n, known) for n in names] if names else [n for n in USUAL_COLUMNS if n in known]
    model = Autoencoder(run, device)
    given = seen.scans_of(model.folder)
    volumes = seen.checked_volumes(rows, model, given)
    sides = seen.sides_in_run(rows, volumes, given)
    training = np.flatnonzero(sides == "train")
    unseen = np.flatnonzero(sides == split).tolist()
    # The training scans come first from here on, and then the queries.
    used = training.tolist() + unseen
    gallery, queries = np.split(np.arange(len(used)), [len(training)])
    values = {name: columns.values(name, [rows[n].columns[name] for n in used]) for name in names}
    having = {f" with a value of {name}": columns.filled(own) for name, own in values.items()}
    for which, filled in ({"": np.ones(len(used), bool)} | having).items():
        if filled[gallery].sum() <= count or not filled[queries].any():
            raise PipelineError(
                f"{sheet} has {filled[gallery].sum()} of the run's training scans and {filled[queries].sum()}"
                f" {split} scans{which}, but needs over {count} and at least 1: list more, or change --count "
                "or --split"
            )
    if not names:
        progress.say("The sheet has no age or sex: name its columns with --columns to compare neighbours.")

    pca = baselines.fit_pca(volumes, chosen=training)
    coders: dict[str, Autoencoder | baselines.Linear] = {"autoencoder": model, "PCA": pca}

    def encoded(label: str, numbers: Sequence[int], noise: float = 0, shift: int = 0) -> Codes:
        generator, found = np.random.default_rng(0), []
        with progress.bar(label, len(numbers)) as advance:
            for number in numbers:
                volume = np.roll(volumes[number], shift, (0, 1, 2))
                store.release(volumes)
                if noise:
                    volume = np.abs(volume + noise * generator.standard_normal(volume.shape, np.float32))
                found.append([coder.encode(volume[None])[0] for coder in coders.values()])
                advance()
        return dict(zip(coders, map(np.array, zip(*found, strict=True)), strict=True))

    progress.say(f"Searching {len(gallery)} training scans with {len(queries)} {split} scans")
    codes = encoded("Encoding", used)
    scores = [s for name in names for s in likeness(name, values[name], codes, gallery, queries, count)]
    for title, shift in (("noisy copy found", 0), ("noisy shifted copy found", 1)):
        copies = encoded("Encoding copies", unseen, _NOISE * model.scale, shift)
        scores += _recall(title, codes, copies, queries)
    return scores
