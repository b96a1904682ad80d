"""Derivatives of every order and mode, and the operators that carry them through compilers."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close

import qkernels
from qkernels import ops, reference

from . import accuracy
from .shapes import Case

CASES = [
    Case("separable", 2, 4, 8, (3, 4)),
    Case("hamilton-groups", 2, 8, 8, (3, 3), groups=2, product="hamilton"),
    Case("uneven", 2, 4, 4, (5,), kernel=2, padding="same", dilation=3),
    Case("upsampling", 2, 8, 4, (2, 2), stride=2, transposed=True, output_padding=1),
    Case("hamilton-volume", 1, 4, 4, (2, 2, 2), 2, padding=0, product="hamilton", transposed=True),
    Case("linear", 3, 8, 4, (), product="hamilton"),
]
EACH_CASE = pytest.mark.parametrize("case", CASES, ids=str)


def check_derivatives(function, leaves):
    assert gradcheck(function, leaves, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, leaves, fast_mode=True, check_batched_grad=True)


@EACH_CASE
def test_gradcheck_and_gradgradcheck(case):
    check_derivatives(case.function(), case.tensors(torch.float64)[:3])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (qkernels.QConverter(3), (2, 1, 3, 3, 3)),
        (qkernels.QBatchNorm2d(8, mode="variance"), (2, 8, 3, 3)),
        (qkernels.QBatchNorm2d(8, mode="whiten"), (2, 8, 3, 3)),
        (qkernels.QBatchNorm1d(4, mode="whiten"), (2, 4, 256)),
        (qkernels.QMaxPool2d(2), (2, 8, 4, 4)),
    ],
    ids=["converter", "variance", "whiten", "whiten-long", "pooling"],
)
def test_derivatives_of_the_other_layers(layer, shape):
    torch.manual_seed(0)
    parameters = dict(layer.double().named_parameters())

    def call(x, *values):
        return functional_call(layer, dict(zip(parameters, values, strict=True)), x)

    check_derivatives(call, [torch.randn(shape).double().requires_grad_(), *parameters.values()])


def test_derivatives_of_magnitude():
    check_derivatives(qkernels.magnitude, [torch.randn(2, 8, 3).double().requires_grad_()])


@pytest.mark.parametrize("stage", ["forward", "input_grad", "weight_grad"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("case", [CASES[0], CASES[1], CASES[3]], ids=str)
def test_opcheck(case, channels_last, stage):
    x, weight, bias, dy = (t.detach() for t in case.tensors(channels_last=channels_last))
    if case.transposed:
        x, dy = dy, x
    operands = {
        "forward": (x, weight, None if case.transposed else bias),
        "input_grad": (dy, weight, bias if case.transposed else None),
        "weight_grad": (x, dy, None),
    }
    geometry = ops.Geometry.of(case.problem(channels_last=channels_last))
    outcomes = torch.library.opcheck(getattr(torch.ops.qkernels, stage), (*operands[stage], *geometry))
    assert set(outcomes.values()) == {"SUCCESS"}


@EACH_CASE
def test_backward_twice_changes_nothing(case):
    *leaves, dy = tensors = case.tensors()
    before = [t.detach().clone() for t in tensors]
    y = case.function()(*leaves)
    first = torch.autograd.grad(y, leaves, dy, retain_graph=True)
    assert_close(torch.autograd.grad(y, leaves, dy), first, rtol=0, atol=0)
    assert_close(list(tensors), before, rtol=0, atol=0)


@EACH_CASE
def test_saves_only_input_and_weight(case):
    (x, weight, bias, _), saved = case.tensors(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda _: None):
        case.function()(x, weight, bias)
    assert saved == [x.data_ptr(), weight.data_ptr()]


@EACH_CASE
def test_output_can_be_changed_in_place(case):
    def activated(module):
        return lambda *leaves: case.function(module)(*leaves).relu_()

    tensors = case.tensors(torch.float64)
    assert_close(*(accuracy.results(activated(m), *tensors) for m in (qkernels.functional, reference)))


@pytest.mark.parametrize("alone", range(3), ids=["input", "weight", "bias"])
@EACH_CASE
def test_each_gradient_on_its_own(case, alone):
    *leaves, dy = case.tensors(torch.float64)
    y = case.function()(*(t if n == alone else t.detach() for n, t in enumerate(leaves)))
    assert_close(
        torch.autograd.grad(y, leaves[alone], dy)[0], accuracy.expected(case, *leaves, dy)[1 + alone]
    )


@EACH_CASE
def test_bias_gradient_of_a_sum_counts_every_part(case):
    x, weight, bias, dy = case.tensors()
    case.function()(x, weight, bias).sum().backward()
    assert bias.grad.tolist() == [dy[:, 0].numel()] * case.outputs


@pytest.mark.parametrize("mapped", [(0, None, None), (None, 0, None), (None, None, 0), (2, 1, 1)], ids=str)
@EACH_CASE
def test_vmap_of_value_and_gradients_over_any_operand(case, mapped):
    draws = [case.tensors(torch.float64, seed=seed) for seed in range(3)]
    operands = [
        draws[0][n] if axis is None else torch.stack([draw[n] for draw in draws], axis)
        for n, axis in enumerate(mapped)
    ]

    def batched(function):
        gradients = torch.func.grad_and_value(lambda *leaves: function(*leaves).sin().sum(), (0, 1, 2))
        return torch.vmap(gradients, mapped)(*operands)

    assert_close(batched(case.function()), batched(case.function(reference)))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_jacobians_and_hessians(transform):
    case = CASES[0]
    x, weight, bias, _ = case.tensors(torch.float64)

    def derivative(function):
        return transform(lambda w: function(x, w, bias).sin().sum((1, 2, 3)))(weight)

    assert_close(derivative(case.function()), derivative(case.function(reference)))


@pytest.mark.parametrize("product", ["separable", "hamilton"])
@pytest.mark.parametrize("change", ["load", "step", "data", "data-in-place"])
def test_no_stale_weight(change, product):
    layer, x = qkernels.QConv2d(8, 8, 3, product=product).eval(), torch.randn(2, 8, 6, 6)
    layer(x).sum().backward()
    with torch.no_grad():
        before = layer(x)
    if change == "load":
        layer.load_state_dict(qkernels.QConv2d(8, 8, 3).state_dict())
    elif change == "step":
        torch.optim.SGD(layer.parameters(), 0.01).step()
    elif change == "data":
        layer.weight.data = -layer.weight.data
    else:
        layer.weight.data.neg_()
    with torch.no_grad():
        assert not torch.equal(layer(x), before)
        assert_close(layer(x), reference.qconv2d(x, layer.weight, layer.bias, product=product))


def test_a_call_first_seen_in_inference_mode_can_train():
    case = Case("first-in-inference", 3, 12, 4, (9,), stride=4, product="hamilton")
    tensors = case.tensors()
    with torch.inference_mode():
        case.function()(*tensors[:3])
    accuracy.assert_close(accuracy.results(case.function(), *tensors), accuracy.expected(case, *tensors))


def test_lazily_negated_operands_and_gradients():
    case = CASES[0]
    x, weight, bias, dy = case.tensors()
    negated = [torch.complex(t, -t).detach().conj().imag for t in (x, dy)]
    assert all(t.is_neg() for t in negated)
    exact = accuracy.expected(case, x, weight, bias, dy)
    for operands in ((negated[0].requires_grad_(), weight, bias, dy), (x, weight, bias, negated[1])):
        accuracy.assert_close(accuracy.results(case.function(), *operands), exact)


def test_a_zero_gradient_without_memory():
    x, weight, bias, _ = CASES[0].tensors()
    CASES[0].function()(x, weight, bias).sgn().sum().backward()
    assert not any(t.grad.any() for t in (x, weight, bias))


def test_a_forced_back_end_refuses_forward_mode():
    x, weight, bias, _ = CASES[0].tensors()
    with qkernels.use_backend("cpu"), pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: CASES[0].function()(x, weight, bias), (x,), (x,))
