import numpy as np
import pytest

from qkernels.pipelines.cae.nearest import Nearest


@pytest.mark.parametrize("offset", [0, 1000], ids=["centred", "where float32 products cancel"])
@pytest.mark.parametrize("count", [1, 7, 5000])
def test_equals_brute_force_in_float64(offset, count):
    generator = np.random.default_rng(0)
    codes = (generator.normal(size=(3000, 150)) + offset).astype(np.float32)
    codes[100:120] = codes[7] + 1e-3 * generator.normal(size=(20, 150))
    codes[[50, 2000]] = codes[7]
    distances = np.linalg.norm(codes.astype(float) - codes[7], axis=1)
    expected = np.argsort(distances, kind="stable")[:count]
    rows, found = Nearest(codes).find(codes[7], count)
    assert rows.tolist() == expected.tolist()
    assert found.tolist() == distances[expected].tolist()
