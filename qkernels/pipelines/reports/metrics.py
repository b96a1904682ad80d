"""Scores of probabilities `(N, classes)` against labels `(N,)`. AUC and accuracy are MedMNIST's."""

from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu
from sklearn.metrics import accuracy_score, balanced_accuracy_score, confusion_matrix

_RESAMPLES, _BLOCKS = 2000, 20


def scored_classes(classes: int) -> range:
    """The classes whose one-against-rest curves make up the AUC."""
    return range(1, 2) if classes == 2 else range(classes)


def _aucs(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The AUC of `(..., N, classes)`, from the rank statistic, which takes all resamples at once."""
    areas = []
    for label in scored_classes(probabilities.shape[-1]):
        inside, outside = (
            probabilities[..., labels == label, label],
            probabilities[..., labels != label, label],
        )
        wins = mannwhitneyu(inside, outside, axis=-1, method="asymptotic").statistic
        areas.append(wins / (inside.shape[-1] * outside.shape[-1]))
    return np.mean(areas, axis=0)


def auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    return float(_aucs(labels, probabilities))


def loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    return float(-np.log(probabilities[np.arange(len(labels)), labels].clip(1e-300)).mean())


def auc_interval(labels: np.ndarray, probabilities: np.ndarray) -> list[float]:
    """A 95% percentile bootstrap. Each class is resampled on its own, so that none goes missing."""
    generator = np.random.default_rng(0)
    picks = np.empty((_RESAMPLES, len(labels)), np.int64)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        picks[:, members] = generator.choice(members, (_RESAMPLES, len(members)))
    # In blocks: ranking all the resamples of a large split at once takes gigabytes.
    areas = [_aucs(labels, probabilities[block]) for block in np.split(picks, _BLOCKS)]
    return np.quantile(areas, [0.025, 0.975]).tolist()


def report(labels: np.ndarray, probabilities: np.ndarray, train_labels: np.ndarray) -> dict[str, Any]:
    predicted = probabilities.argmax(1)
    return {
        "auc": auc(labels, probabilities),
        "auc_interval": auc_interval(labels, probabilities),
        "accuracy": float(accuracy_score(labels, predicted)),
        "balanced_accuracy": float(balanced_accuracy_score(labels, predicted)),
        "majority_accuracy": float(np.mean(labels == np.bincount(train_labels).argmax())),
        "count": len(labels),
        "confusion": confusion_matrix(labels, predicted, labels=range(probabilities.shape[1])).tolist(),
    }
