import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from qkernels.pipelines.storage import store

from .files import cuda

CPU = torch.device("cpu")


def mapped(path, volumes, mode="r"):
    np.save(path, volumes)
    return np.load(path, mmap_mode=mode)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float16, np.float32])
def test_a_batch_is_a_copy_in_the_stored_type(tmp_path, dtype, device):
    volumes = np.arange(5 * 24).reshape(5, 2, 3, 4).astype(dtype)
    kept = store.Store(mapped(tmp_path / "v.npy", volumes)[1:], torch.device(device))
    indices = torch.tensor([3, 0, 3], device=device)
    kept[indices].zero_()
    np.testing.assert_array_equal(kept[indices].cpu().numpy(), volumes[[4, 1, 4]], strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_mapped_file_does_not_stay_in_memory(tmp_path):
    def resident_kib():
        own = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "v.npy"))[2]
        return int(re.search(r"Rss: +(\d+)", own)[1])

    volumes = mapped(tmp_path / "v.npy", np.ones((40, 64, 64, 64), np.uint8))[2:]
    assert volumes.min() == 1 and resident_kib() > 9000
    store.digest(volumes)
    assert resident_kib() == 0
    store.Store(volumes, CPU)[torch.arange(38)]
    assert resident_kib() == 0


def test_changes_to_a_private_mapping_survive(tmp_path):
    volumes = mapped(tmp_path / "v.npy", np.zeros((2, 4, 4, 4), np.uint8), "c")
    volumes[1] = 7
    store.digest(np.asarray(volumes)[1:])
    assert (volumes[1] == 7).all()


def test_the_digest_follows_content_shape_and_type_but_not_layout():
    volumes = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    assert store.digest(np.asfortranarray(volumes)) == store.digest(volumes)
    others = (volumes, volumes[::-1], volumes.reshape(2, 4, 3), volumes.view(np.int8))
    assert len(set(map(store.digest, others))) == 4
