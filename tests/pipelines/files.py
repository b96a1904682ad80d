"""Small data in MedMNIST's layout, and the real data if it is there."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from qkernels.pipelines.published.catalogue import SETS

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def needs_extra():
    for module in ("matplotlib", "rich", "safetensors", "sklearn"):
        pytest.importorskip(module, reason="needs the medical extra")


def write_set(root, name="vesselmnist3d", size=6, counts=(40, 12, 14), **replaced):
    """Noise, with a bright slice whose place gives the class even when mirrored."""
    generator, arrays = np.random.default_rng(0), {}
    for split, count in zip(("train", "val", "test"), counts, strict=True):
        labels = np.arange(count) % len(SETS[name].classes)
        volumes = generator.integers(0, 40, (count, size, size, size), dtype=np.uint8)
        volumes[np.arange(count), labels % 2 * 2] += 200
        arrays[f"{split}_images"], arrays[f"{split}_labels"] = volumes, labels[:, None].astype(np.uint8)
    path = Path(root) / (f"{name}.npz" if size == 28 else f"{name}_{size}.npz")
    np.savez(path, **{key: value for key, value in (arrays | replaced).items() if value is not None})
    return path


def real_root():
    if "QKERNELS_TEST_DATA" not in os.environ:
        pytest.skip("QKERNELS_TEST_DATA does not name the folder of real data")
    return Path(os.environ["QKERNELS_TEST_DATA"]) / "medmnist"


def snapshot(folder):
    """Every visible file's content."""
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}
