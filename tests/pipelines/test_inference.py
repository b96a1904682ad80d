import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from qkernels.models import QCNN
from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.inference import Probabilities, centre_and_spread, normalise_, seen_as

from .files import needs_extra


def normalised(volume):
    volume = torch.tensor(volume, dtype=torch.float32)
    return normalise_(volume, *centre_and_spread(volume)).numpy()


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-1000, 400), (3000, 20), (0, 1e30), (0, 1e-30)])
def test_the_foreground_is_z_scored_at_any_magnitude(offset, scale):
    generator = np.random.default_rng(0)
    inside = generator.random((20, 30, 40)) < 0.4
    volume = inside * generator.normal(offset, scale, inside.shape)
    expected = inside * (volume - volume[inside].mean()) / volume[inside].std()
    np.testing.assert_allclose(normalised(volume), expected, atol=1e-4)
    assert not normalised(volume)[~inside].any()


@pytest.mark.parametrize("value", [255, 0.1, -7, 0])
def test_a_mask_becomes_exactly_one(value):
    mask = np.random.default_rng(0).random((20, 30, 40)) < 0.4
    np.testing.assert_array_equal(normalised(mask * value), mask * bool(value))


def test_a_view_names_the_axes_in_their_new_order():
    volume = torch.rand(1, 1, 2, 3, 4)
    assert torch.equal(seen_as(volume, (3, -1, 2)), volume.flip(2).permute(0, 1, 4, 2, 3))


@torch.no_grad()
def test_probabilities_are_the_mean_over_the_views_and_leave_the_input_alone():
    torch.manual_seed(0)
    model, volumes = QCNN(3, 4), torch.rand(2, 1, 4, 4, 4)
    views, before = list(product((1, -1), (2, -2), (3, -3))), volumes.clone()
    each = torch.stack([Probabilities(model)(seen_as(volumes, view)) for view in views])
    assert each.std(0).min() > 1e-5
    torch.testing.assert_close(Probabilities(model, views)(volumes), each.mean(0), atol=1e-6, rtol=0)
    assert torch.equal(volumes, before)


def test_an_unknown_normalisation_is_refused():
    with pytest.raises(PipelineError, match=r"'window'.*upgrade"):
        Probabilities.of_run({"preprocessing": {"normalisation": "window"}}, QCNN(2, 4))


def test_opening_a_run_imports_nothing_slow():
    needs_extra()
    script = """
import sys
from qkernels.pipelines import inference, run_folder
run_folder.build_model("qcnn", {"num_classes": 2})
print({"matplotlib", "scipy", "sklearn", "torch._dynamo"} & set(sys.modules))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "set()\n"
