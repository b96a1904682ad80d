"""The pictures of a run and of a comparison, as PNG bytes. No window opens, and pyplot is left alone."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from .lettering import families, legible, literal_text
from .metrics import scored_classes


def png(figure: Figure) -> bytes:
    """Ticks are labelled anew in drawing, so users' text on them must be `legible` already."""
    for text in figure.findobj(Text):
        text.set_text(legible(text.get_text()))
        text.set_fontfamily(families(text.get_text()))
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def curves(
    history: Sequence[dict[str, float]],
    best_epoch: int,
    loss: str = "Cross-entropy",
    score: tuple[str, str] = ("val_auc", "AUC"),
) -> bytes:
    """`score` is a key of the history and its axis's label."""
    figure = Figure((9, 3.6), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    epochs = [entry["epoch"] for entry in history]
    for axes, key, label, colour in (
        (losses, "train_loss", "training", "C0"),
        (losses, "val_loss", "validation", "C1"),
        (scores, score[0], "validation", "C1"),
    ):
        axes.plot(epochs, [entry[key] for entry in history], ".-", label=label, color=colour)
    for axes, label in ((losses, loss), (scores, score[1])):
        axes.axvline(best_epoch, color="grey", linestyle=":", label="chosen epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="Epoch", ylabel=label)
        axes.legend()
    return png(figure)


@literal_text
def roc(labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[str], title: str) -> bytes:
    figure = Figure((5, 5), layout="constrained")
    axes = figure.subplots()
    for label in scored_classes(len(classes)):
        false_rates, true_rates, _ = roc_curve(labels == label, probabilities[:, label])
        axes.plot(false_rates, true_rates, "-" if label < 10 else "--")  # ten colours
    # Given by name, since a legend leaves out labels that start with an underscore.
    names = [classes[label] for label in scored_classes(len(classes))]
    axes.legend(axes.get_lines(), names, loc="lower right", fontsize="small")
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title=title, aspect="equal")
    return png(figure)


@literal_text
def confusion(counts: Sequence[Sequence[int]], classes: Sequence[str], title: str) -> bytes:
    edge = 3.6 + 0.35 * len(classes)
    figure = Figure((edge, edge), layout="constrained")
    axes = figure.subplots()
    # Shaded by row, or a rare class would be invisible.
    shares = np.array(counts) / np.sum(counts, axis=1, keepdims=True)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares):
        colour = "white" if share > 0.5 else "black"
        axes.text(column, row, str(counts[row][column]), ha="center", va="center", color=colour)
    names = list(map(legible, classes))
    axes.set_xticks(range(len(classes)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(classes)), names)
    axes.set(xlabel="Predicted", ylabel="True", title=title)
    return png(figure)


def score_against_time(rows: Sequence[dict[str, Any]]) -> bytes:
    """A column of panels for each data set, from the rows of a comparison's table."""
    datasets, models = (list(dict.fromkeys(row[key] for row in rows)) for key in ("dataset", "model"))
    figure = Figure((4.2 * len(datasets), 6.4), layout="constrained")
    panels = figure.subplots(2, len(datasets), squeeze=False, sharex="col")
    for row in rows:
        column, number = panels[:, datasets.index(row["dataset"])], models.index(row["model"])
        for axes, score, label in zip(column, ("accuracy", "auc"), ("Accuracy", "AUC"), strict=True):
            errors = {"xerr": row["seconds_sd"], "yerr": row[f"{score}_sd"]}
            style = {"marker": "osD^"[number % 4], "color": f"C{number}", "linestyle": "", "capsize": 3}
            axes.errorbar(row["seconds"], row[score], label=row["model"], **errors, **style)
            axes.set(xscale="log", ylabel=label)
        column[0].set_title(row["dataset"])
        column[0].legend()
        column[1].set_xlabel("Training time (s)")
    return png(figure)
