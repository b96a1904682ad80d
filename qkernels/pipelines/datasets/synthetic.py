"""Generated volumes, for trying the pipeline with no data."""

import numpy as np

from ..storage.data import Dataset, Split

# Half-lengths of an ellipsoid's three axes, as shares of the volume's edge.
_SHAPES = {"ball": (0.22, 0.22, 0.22), "rod": (0.42, 0.14, 0.14), "disc": (0.32, 0.32, 0.1)}


def shapes(size: int, counts: tuple[int, int], seed: int) -> Dataset:
    """Noisy balls, rods and discs of random pose and scale; `counts` are for training and validation."""
    generator = np.random.default_rng(seed)
    voxels = (np.indices((size,) * 3).reshape(3, -1).T + 0.5) / size - 0.5  # (size³, 3)
    half_lengths = np.array(list(_SHAPES.values()))

    def volume(label: int) -> np.ndarray:
        rotation = np.linalg.qr(generator.normal(size=(3, 3)))[0]
        centre, scale = generator.uniform(-0.08, 0.08, 3), generator.uniform(0.8, 1.2)
        inside = np.square((voxels - centre) @ rotation / (scale * half_lengths[label])).sum(1) < 1
        values = generator.normal(60 + 120 * inside, 20)
        return values.clip(1, 255).astype(np.uint8).reshape(size, size, size)

    def split(count: int) -> Split:
        labels = np.arange(count, dtype=np.int64) % len(_SHAPES)
        return Split(np.stack([volume(label) for label in labels.tolist()]), labels)

    return Dataset("shapes", tuple(_SHAPES), True, split(counts[0]), split(counts[1]))
