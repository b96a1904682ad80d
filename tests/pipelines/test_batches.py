from itertools import product

import numpy as np
import torch

from qkernels.pipelines.batches import Batches
from qkernels.pipelines.data import Split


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
    plain = batches.inputs(torch.tensor([1]))[0]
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
