from itertools import product

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from qkernels.pipelines.classifier import batches as batching
from qkernels.pipelines.classifier.batches import Batches, moved
from qkernels.pipelines.inference import Probabilities
from qkernels.pipelines.storage.data import Split


def batches_of(volumes):
    return Batches(
        Split(np.asarray(volumes, np.uint8), np.zeros(len(volumes), np.int64)), torch.device("cpu")
    )


def test_foreground_is_z_scored_and_background_stays_zero():
    volumes = np.random.default_rng(0).integers(1, 256, (3, 5, 5, 5))
    volumes[:, :2] = 0
    batches = batches_of(volumes)
    inputs = batches.inputs(torch.tensor([2, 0]))
    assert batches.store.volumes.dtype == np.uint8
    assert inputs.shape == (2, 1, 5, 5, 5)
    assert not inputs[:, :, :2].any()
    foreground = volumes[2, 2:]
    np.testing.assert_allclose(
        inputs[0, 0, 2:], (foreground - foreground.mean()) / foreground.std(), atol=1e-5
    )


def test_masks_become_ones_and_empty_volumes_zeros():
    mask = np.random.default_rng(0).random((4, 4, 4)) < 0.3
    inputs = batches_of([mask * 255, mask * 7, mask * 0]).inputs(torch.arange(3))
    np.testing.assert_allclose(inputs[:, 0], [mask, mask, mask * 0], atol=1e-6)


def test_mirroring_flips_each_axis_of_each_volume_on_its_own():
    torch.manual_seed(0)
    batches = batches_of(np.random.default_rng(0).integers(0, 256, (2, 4, 4, 4)))
    plain = batches.inputs(torch.tensor([1]))[0].clone()
    flips = [plain.flip([axis for axis in axes if axis]) for axes in product((0, 1), (0, 2), (0, 3))]
    mirrored = batches.inputs(torch.ones(100, dtype=torch.int64), mirror=True)
    assert {[torch.equal(volume, flip) for flip in flips].index(True) for volume in mirrored} == set(range(8))


def test_shifting_moves_by_at_most_the_limit_and_never_mirrors():
    torch.manual_seed(0)
    volume = np.zeros((1, 9, 9, 9))
    volume[0, 2, 3, 6] = 255
    moved = batches_of(volume).inputs(torch.zeros(400, dtype=torch.int64), shift=1)
    places = moved[:, 0].nonzero()
    assert places[:, 0].tolist() == list(range(400))
    assert {tuple(place) for place in places[:, 1:].tolist()} == set(product((1, 2, 3), (2, 3, 4), (5, 6, 7)))


@pytest.mark.parametrize("mirror", [False, True])
def test_a_moved_volume_is_a_window_of_the_original_with_its_border_repeated(mirror):
    torch.manual_seed(0)
    volumes = np.random.default_rng(0).random((6, 3, 4, 5)).astype(np.float16)
    flips = list(product(*[(1, -1) if mirror else (1,)] * 3))
    for volume, result in zip(volumes, moved(torch.tensor(volumes), mirror, 2).numpy(), strict=True):
        windows = sliding_window_view(np.pad(volume, 2, "edge"), volume.shape)
        assert any((windows == result[::d, ::h, ::w]).all((3, 4, 5)).any() for d, h, w in flips)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float16, np.float32])
def test_training_sees_what_prediction_sees(dtype, monkeypatch):
    monkeypatch.setattr(batching, "_CACHED_VOXELS", 128)  # two volumes at a time
    volumes = np.random.default_rng(0).integers(-9, 9, (5, 4, 4, 4)).astype(dtype)
    batches, seen = Batches(Split(volumes, np.zeros(5, np.int64)), torch.device("cpu")), []
    Probabilities(lambda inputs: seen.append(inputs) or inputs.flatten(1))(torch.tensor(volumes[:, None]))
    for indices in ([3], [4, 0, 2, 1, 3], [1, 0]):
        torch.testing.assert_close(batches.inputs(torch.tensor(indices)), seen[0][indices])
