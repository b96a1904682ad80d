import numpy as np
import pytest

from .files import needs_extra

needs_extra()
from sklearn.metrics import log_loss  # noqa: E402

from qkernels.pipelines.reports import metrics  # noqa: E402


def predictions(count, classes):
    """Right more often than chance, with many ties."""
    generator = np.random.default_rng(0)
    labels = np.arange(count) % classes
    weights = generator.integers(1, 5, (count, classes)) + np.eye(classes)[labels]
    return labels, weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(("name", "classes"), [("vesselmnist3d", 2), ("organmnist3d", 11)])
def test_scores_agree_with_medmnists_evaluator(tmp_path, name, classes):
    medmnist = pytest.importorskip("medmnist")
    labels, probabilities = predictions(110, classes)
    np.savez(tmp_path / f"{name}.npz", test_labels=labels[:, None])
    expected = medmnist.Evaluator(name, "test", root=str(tmp_path)).evaluate(probabilities)
    report = metrics.report(labels, probabilities, labels)
    assert (report["auc"], report["accuracy"]) == pytest.approx(tuple(expected))
    assert metrics.loss(labels, probabilities) == pytest.approx(log_loss(labels, probabilities))


def test_a_worked_example():
    labels, second = np.array([0, 0, 0, 1]), np.array([0.1, 0.2, 0.9, 0.8])
    report = metrics.report(labels, np.stack([1 - second, second], 1), train_labels=np.array([1, 1, 0]))
    assert report["auc"] == pytest.approx(2 / 3)
    assert report["balanced_accuracy"] == pytest.approx(5 / 6)
    assert (report["accuracy"], report["majority_accuracy"]) == (0.75, 0.25)
    assert report["confusion"] == [[2, 1], [0, 1]]


def test_the_interval_has_the_width_that_theory_gives_for_noise():
    labels, second = np.arange(400) % 4 // 3, np.random.default_rng(0).random(400)
    probabilities = np.stack([1 - second, second], 1)
    low, high = metrics.auc_interval(labels, probabilities)
    assert low < metrics.auc(labels, probabilities) < high
    assert high - low == pytest.approx(2 * 1.96 * (401 / (12 * 100 * 300)) ** 0.5, rel=0.15)
