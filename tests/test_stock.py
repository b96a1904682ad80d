"""The plain-PyTorch back end, and the rivals that benchmarks time."""

import pytest
import torch

from qkernels.backends import stock
from qkernels.dispatch import QuaternionConvolution

from .accuracy import assert_close, check, expected, results
from .shapes import AWKWARD


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_back_end(case, channels_last):
    check(case, "torch", case.tensors(channels_last=channels_last))


@pytest.mark.parametrize("form", [stock.DensePlan, stock.GroupedPlan])
@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_each_form(case, form):
    plan, tensors = form(case.problem(torch.float64)), case.tensors(torch.float64)
    actual = results(
        lambda *operands: QuaternionConvolution.apply(*operands, plan, case.transposed), *tensors
    )
    assert_close(actual, expected(case, *tensors))


@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_rivals_compute_the_same_layer(case):
    tensors = case.tensors(torch.float64)
    for form in case.stock_forms(tensors[0]).values():
        assert_close(results(form, *tensors), expected(case, *tensors))
