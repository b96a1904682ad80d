"""The steps of "Adding a product" in docs/kernels.md are all that a new product needs."""

import pytest
import torch

from qkernels import arguments, reference
from qkernels.products import PRODUCTS, SEPARABLE, Product

from .accuracy import check
from .shapes import Case

SIGNS = ((1, 1, 1, 1), (1, 1, -1, -1), (1, -1, 1, -1), (1, -1, -1, 1))


def formula(conv, x, w):
    r, i, j, k = map(conv, x, w)
    return [r + i + j + k, r + i - j - k, r - i + j - k, r - i - j + k]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("channels", [4, 96])
def test_a_new_product_runs(monkeypatch, backend, transposed, channels):
    product = Product("hadamard", SEPARABLE.input_mix, SEPARABLE.weight_mix, SIGNS)
    for each in (product, product.adjoint):
        monkeypatch.setitem(PRODUCTS, each.name, each)
    monkeypatch.setattr(arguments, "QUATERNION_PRODUCTS", (product.name,))
    monkeypatch.setitem(reference._PRODUCTS, product.name, formula)
    case = Case("new", 2, channels, channels, (9, 20), product=product.name, transposed=transposed)
    check(case, backend, case.tensors(torch.float32))
