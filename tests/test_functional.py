"""The functions' conventions, the inputs that they take, and their errors."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close as assert_equal

from qkernels import reference
from qkernels.functional import qconv1d, qconv2d, qconv_transpose2d, qlinear

from . import accuracy
from .shapes import AWKWARD, Case

PLAIN = Case("plain", 2, 8, 12, (6, 7))
KINDS = [PLAIN, PLAIN.but("transposed", transposed=True, product="hamilton"), Case("linear", 3, 8, 12, ())]


@pytest.mark.parametrize("function", [qlinear, reference.qlinear])
def test_hamilton_product_follows_the_multiplication_table(function):
    units = dict(zip("1ijk", torch.eye(4), strict=True))
    table = {"1": "1 i j k", "i": "i -1 k -j", "j": "j -k -1 i", "k": "k j -i -1"}
    for left, row in table.items():
        expected = torch.stack([-units[e[1]] if e[0] == "-" else units[e] for e in row.split()])
        assert_equal(function(torch.eye(4), units[left][:, None], product="hamilton"), expected)


@pytest.mark.parametrize("function", [qlinear, reference.qlinear])
def test_separable_mix_is_multiplication_by_one_minus_i_j_k(function):
    x, weight, mix = torch.randn(5, 4), torch.randn(4, 1), torch.tensor([[1.0], [-1], [-1], [-1]])
    assert_equal(function(x, weight), reference.qlinear(x * weight.T, mix, product="hamilton"))


@pytest.mark.parametrize("product", ["separable", "hamilton"])
@pytest.mark.parametrize("function", [qconv2d, qconv_transpose2d])
def test_groups_hold_whole_quaternions(function, product):
    x = torch.zeros(1, 4, 2, 3, 5, 5)  # (N, part, group, channel, H, W)
    x[:, 0, 1] = torch.randn(3, 5, 5)
    y = function(x.flatten(1, 3), torch.randn(24, 3, 3, 3), groups=2, product=product).unflatten(1, (4, 2, 3))
    assert not y[:, :, 0].any()
    assert y[:, :, 1].all()


@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_chosen_back_end_matches_the_reference_without_a_batch_axis(case):
    x, weight, bias, dy = case.tensors()
    tensors = x[0], weight, bias, dy[0]
    with accuracy.poisoned_buffers():
        accuracy.assert_close(accuracy.results(case.function(), *tensors), accuracy.expected(case, *tensors))


@pytest.mark.parametrize("case", KINDS, ids=str)
def test_empty_batch(case):
    x, weight, bias, dy = case.tensors()
    with accuracy.poisoned_buffers():
        y, dx, dw, db = accuracy.results(case.function(), x[:0], weight, bias, dy[:0])
    assert (y.shape, dx.shape) == (dy[:0].shape, x[:0].shape)
    assert_equal((dw, db), (torch.zeros_like(weight), torch.zeros_like(bias)))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)])
def test_linear_takes_any_leading_axes(leading):
    x, weight = torch.randn(*leading, 8), torch.randn(12, 2)
    assert_equal(qlinear(x, weight), reference.qlinear(x, weight))


LAYOUTS = {
    "channels-last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "sliced": lambda t: torch.cat([t, t], 1)[:, 1 : 1 + t.shape[1]],
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda t: t.mT.contiguous().mT,
    "expanded": lambda t: t[:1, ..., :1].expand_as(t),
}


@pytest.mark.parametrize("operand", [0, 1, 3], ids=["input", "weight", "output-gradient"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", KINDS, ids=str)
def test_any_strides(case, layout, operand):
    tensors = list(case.tensors())
    tensors[operand] = LAYOUTS[layout](tensors[operand])
    accuracy.assert_close(accuracy.results(case.function(), *tensors), accuracy.expected(case, *tensors))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("case", [*KINDS[:2], Case("volume", 2, 8, 8, (3, 4, 5))], ids=str)
def test_results_have_the_inputs_layout(case, channels_last):
    x, weight, bias, dy = case.tensors(channels_last=channels_last)
    y, dx, *_ = accuracy.results(case.function(), x, weight, bias, dy)
    assert (y.stride(), dx.stride()) == (dy.stride(), x.stride())


def test_options_may_be_lists_or_numpy_integers():
    x, weight = torch.randn(1, 8, 6, 6), torch.randn(8, 1, 3, 3)
    expected = qconv2d(x, weight, None, (2, 1), 1, 1, 2)
    assert torch.equal(qconv2d(x, weight, None, [2, 1], [1], np.int64(1), np.int64(2)), expected)


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", KINDS, ids=str)
def test_autocast(case, dtype, with_bias):
    x, weight, bias, dy = case.tensors(dtype)
    leaves = [t.detach().float().requires_grad_() for t in (x, weight, bias)[: 2 + with_bias]]
    with torch.autocast("cpu", dtype):
        y = case.function()(*leaves)
    gradients = torch.autograd.grad(y, leaves, dy)
    assert y.dtype == dtype
    assert {gradient.dtype for gradient in gradients} == {torch.float32}
    actual = [y, *(gradient.to(dtype) for gradient in gradients)]
    accuracy.assert_close(actual, accuracy.expected(case, x, weight, bias if with_bias else None, dy))


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu", torch.bfloat16):
        assert PLAIN.function()(*PLAIN.tensors(torch.float64)[:3]).dtype == torch.float64


X, W = torch.zeros(2, 8, 5, 5), torch.zeros(12, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: qconv2d(X[:, :6], W), ValueError, "channels=6 .* multiple of 4 .* use 4 or 8"),
        (lambda: qconv2d(X, W[:10]), ValueError, r"shape\[0\]=10 .* use 8 or 12"),
        (
            lambda: qconv2d(X, torch.zeros(12, 8, 3, 3)),
            ValueError,
            "8 channels.* takes 32.* counts quaternions",
        ),
        (lambda: qconv2d(X, W, torch.zeros(3)), ValueError, r"bias has shape \(3,\).*\(12,\)"),
        (lambda: qconv2d(X[0, 0], W), ValueError, r"\(5, 5\).* 4 axes"),
        (lambda: qconv1d(X[..., 0], W), ValueError, "1 kernel axes"),
        (lambda: qconv2d(X[..., :2], W), ValueError, "leaves no output: use a larger input"),
        (lambda: qconv2d(X[..., :0], W, padding=2), ValueError, "only its batch axis may be empty"),
        (lambda: qconv2d(X, W, stride=0), ValueError, "stride=0 .* at least 1"),
        (lambda: qconv2d(X, W, stride=[1.5, 1]), ValueError, r"stride=\[1.5, 1\] .* integer"),
        (lambda: qconv2d(X, W, padding=-1), ValueError, "padding=-1 .* at least 0"),
        (lambda: qconv2d(X, W, padding="full"), ValueError, "'full' .* 'same'"),
        (lambda: qconv2d(X, W, groups=[1]), ValueError, r"groups=\[1\] must be a positive integer"),
        (lambda: qconv2d(X, W, product="complex"), ValueError, "'complex' .* 'separable'"),
        (lambda: qconv_transpose2d(X, W[:8], padding="same"), ValueError, "no transposed form"),
        (lambda: qconv2d(X.double(), W), TypeError, r"float64 .* weight is torch.float32 .*\.to\(\)"),
        (lambda: qconv2d(X, W.to("meta")), TypeError, "on cpu .* on meta"),
        (lambda: qconv2d(X.byte(), W), TypeError, r"uint8.*\.float\(\)"),
        (lambda: qlinear(X[0, 0, 0, 0], W[..., 0, 0]), ValueError, "in_features"),
    ],
)
def test_errors_name_the_value_and_the_rule(call, error, message):
    qconv2d(X, W)  # a cached plan must not let a bad call through
    with pytest.raises(error, match=message):
        call()
