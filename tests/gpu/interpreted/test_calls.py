"""The forced Triton back end against float64."""

import random

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import qkernels

from ...accuracy import assert_close, check, expected, results
from ...shapes import AWKWARD, Case
from ...strategies import cases, scrambled

ALIGNED = Case("aligned", 2, 12, 8, (3, 8))


@pytest.mark.parametrize(("dtype", "channels_last"), [(torch.float32, False), (torch.float16, True)], ids=str)
@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_awkward_shapes(case, dtype, channels_last):
    check(case, "triton", case.tensors(dtype, channels_last=channels_last))


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    cases(widest=5, sizes=(24, 8, 4)), st.sampled_from([False, True, "scrambled"]), st.integers(0, 1 << 30)
)
def test_random_calls(case, layout, seed):
    assume(case.groups < 5 and case.batch < 4)  # the interpreter takes a tenth of a second for each program
    tensors = case.tensors(channels_last=layout is True, seed=seed)
    if layout == "scrambled":
        tensors = [scrambled(tensor, random.Random(seed)) for tensor in tensors]
    check(case, "triton", tensors)


def _sliced(tensor):
    return torch.nn.functional.pad(tensor, (1, 2, 0, 0, 4, 0))[:, 4:, :, 1:-2]


def _misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def _channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def _expanded(tensor):
    return tensor[:1, :1, :1, :1].expand(tensor.shape)


def _swapped(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.parametrize("operand", [0, 1, 3], ids=["input", "weight", "gradient"])
@pytest.mark.parametrize("view", [_sliced, _misaligned, _channels_last, _expanded, _swapped])
def test_operands_with_any_strides(view, operand):
    tensors = list(ALIGNED.tensors())
    tensors[operand] = view(tensors[operand].detach()).requires_grad_(operand != 3)
    check(ALIGNED, "triton", tensors)


def test_a_frozen_weight_still_gives_the_other_gradients():
    x, weight, bias, dy = ALIGNED.tensors()
    with qkernels.use_backend("triton"):
        y = ALIGNED.function()(x, weight.detach(), bias)
        dx, db = torch.autograd.grad(y, (x, bias), dy)
    exact = expected(ALIGNED, x, weight, bias, dy)
    assert_close([y, dx, db], [exact[0], exact[1], exact[3]])


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_zero_background_stays_zero_and_a_nan_stays_in_its_window(channels_last):
    case = ALIGNED.but("sparse", bias=False)
    x, weight, _, dy = case.tensors(channels_last=channels_last)
    with torch.no_grad():
        x.zero_()[0, 3, 2, 7] = torch.nan
    with qkernels.use_backend("triton"):
        y = results(case.function(), x, weight, None, dy)[0]
    assert y[0, :, 1:, 6:].isnan().all()
    assert y.isnan().sum() == y[0, :, 1:, 6:].numel()
    assert not y.nan_to_num().any()


@pytest.mark.parametrize(
    ("dtype", "reason"), [(torch.float64, "not torch.float64"), (torch.bfloat16, "bfloat16")]
)
def test_what_it_cannot_serve_raises(dtype, reason):
    with pytest.raises(RuntimeError, match=reason):
        check(ALIGNED, "triton", ALIGNED.tensors(dtype))
