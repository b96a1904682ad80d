"""Polar initialisation."""

import pytest
import torch
from torch import nn

from qkernels import QConv2d, QConvTranspose2d, QLinear, polar_init_


@pytest.mark.parametrize("product", ["separable", "hamilton"])
@pytest.mark.parametrize("kind", [QConv2d, QConvTranspose2d])
@pytest.mark.parametrize(("criterion", "gain"), [("he", 2), ("glorot", 2 / 3)])
def test_variance_of_the_output(criterion, gain, kind, product):
    torch.manual_seed(0)
    layer = polar_init_(kind(128, 256, 3, groups=2, product=product), criterion)
    interior = layer(torch.randn(4, 128, 10, 10))[..., 2:-2, 2:-2]
    assert interior.var().item() == pytest.approx(gain, rel=0.05)
    assert not layer.bias.any()


def test_distribution_is_polar():
    torch.manual_seed(0)
    squares = polar_init_(QLinear(1024, 1024)).weight.view(4, -1).square() * 256 / 2
    # A uniform angle gives the real part half the energy; chi-squared of 4 degrees has variance mean² / 2.
    assert squares.mean(1).tolist() == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 6], rel=0.03)
    assert squares.sum(0).var().item() == pytest.approx(1 / 2, rel=0.05)


def test_draws_come_from_torchs_generators():
    def draw(**options):
        return polar_init_(nn.Sequential(QConv2d(8, 8, 3, dtype=torch.bfloat16)), **options)[0].weight

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw(), first)
    assert not torch.equal(first, second)
    assert torch.equal(*(draw(generator=torch.Generator().manual_seed(2)) for _ in range(2)))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"'xavier' .* 'glorot'"):
        polar_init_(QLinear(4, 4), "xavier")
    with pytest.raises(ValueError, match="Linear holds no quaternion"):
        polar_init_(nn.Linear(4, 4))
