"""The layer from volumes to quaternion images."""

import pytest
import torch
from torch.testing import assert_close

from qkernels import QConverter


def projections(layer, x):
    formulas = ("cd,ndhw->nchw", "ch,ndhw->ncdw", "cw,ndhw->ncdh")
    parts = [
        torch.einsum(formula, weight, x[:, 0]) + bias[:, None, None]
        for formula, weight, bias in zip(formulas, layer.weight, layer.bias, strict=True)
    ]
    return torch.cat([torch.zeros_like(parts[0]), *parts], 1)


@pytest.mark.parametrize("batch", [0, 1, 3])
@pytest.mark.parametrize("size", [1, 5, 16])
def test_each_axis_gives_one_imaginary_part(size, batch):
    layer = QConverter(size, dtype=torch.float64)
    x = torch.randn(batch, 1, size, size, size, dtype=torch.float64).transpose(2, 4).requires_grad_()
    y, expected = layer(x), projections(layer, x)
    assert y.is_contiguous()
    assert_close(y, expected)
    assert not y[:, :size].any()
    leaves, dy = [x, *layer.parameters()], torch.randn_like(y)
    assert_close(torch.autograd.grad(y, leaves, dy), torch.autograd.grad(expected, leaves, dy))


def test_output_can_be_changed_in_place():
    layer, x = QConverter(3), torch.randn(2, 1, 3, 3, 3)
    ours = torch.autograd.grad(layer(x).relu_().sum(), layer.weight)
    assert_close(ours, torch.autograd.grad(projections(layer, x).relu().sum(), layer.weight))


def test_autocast():
    layer, x = QConverter(8), torch.randn(2, 1, 8, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert (y - layer(x)).norm() < 8e-3 * y.norm()


def test_bad_volumes():
    with pytest.raises(ValueError, match=r"\(2, 1, 8, 8, 9\).*\(N, 1, 8, 8, 8\)"):
        QConverter(8)(torch.zeros(2, 1, 8, 8, 9))
    with pytest.raises(TypeError, match=r"uint8.*\.float\(\)"):
        QConverter(8)(torch.zeros(2, 1, 8, 8, 8, dtype=torch.uint8))
