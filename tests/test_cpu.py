"""The C++ kernels' results, for every instruction set that this processor has."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import qkernels
from qkernels.backends import cpu
from qkernels.backends.cpu.boxes import Form
from qkernels.backends.cpu.passes import KernelPlan
from qkernels.backends.cpu.tiling import Planner
from qkernels.dispatch import QuaternionConvolution
from qkernels.functional import qconv1d
from qkernels.products import PRODUCTS, QUATERNION_PRODUCTS, REAL

from .accuracy import assert_close, check, expected, poisoned_buffers, results
from .shapes import AWKWARD, AWKWARD_3X3, Case
from .strategies import cases, scrambled

# Large enough for several boxes, chunks and threads as the planner cuts them.
LARGER = [
    Case("odd-widths", 3, 100, 204, (18, 22)),
    Case("hamilton-wide", 2, 272, 136, (14, 14), product="hamilton"),
    Case("hamilton-block", 1, 36, 44, (7, 12, 18), product="hamilton"),
    Case("hamilton-shortcut", 4, 72, 136, (15, 20), 1, 2, 0, product="hamilton"),
    Case("depthwise-wide", 2, 76, 76, (12, 21), 5, 2, 2, groups=19),
    Case("long-sums", 3, 1100, 24, ()),
]


@pytest.fixture(params=["avx512", "avx2", "baseline"], scope="module", autouse=True)
def instruction_set(request):
    if request.param not in cpu.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    with cpu.use_instruction_set(request.param):
        yield request.param


def tiled(choose):
    """Has `choose` pick among the planner's tilings."""
    return mock.patch.object(Planner, "best", lambda self: choose([t for _, t in sorted(self.candidates())]))


def best(form):
    return lambda tilings: next(t for t in tilings if t.form == form)


def run_tiled(case, choose, tensors, form=""):
    """The results of a fresh plan, which leaves the plans that other tests cache alone."""
    plan = KernelPlan(case.problem(tensors[0].dtype, channels_last=not tensors[0].is_contiguous()))
    with tiled(choose), poisoned_buffers():
        found = results(lambda *t: QuaternionConvolution.apply(*t, plan, case.transposed), *tensors)
    assert all(
        plan.form(stage).startswith(f"cpu {form}") for stage in ("forward", "input_grad", "weight_grad")
    )
    return found


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("case", AWKWARD + LARGER, ids=str)
def test_named_shapes(case, channels_last):
    check(case, "cpu", case.tensors(channels_last=channels_last))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("case", [case for case in AWKWARD_3X3 if case.name != "depthwise"], ids=str)
def test_winograd_on_named_shapes(case, channels_last):
    tensors = case.tensors(channels_last=channels_last)
    assert_close(run_tiled(case, best(Form.WINOGRAD), tensors, "winograd"), expected(case, *tensors))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        Case("one-quaternion", 2, 4, 4, (9, 70)),
        Case("halving", 1, 4, 8, (7, 75), stride=2, product="hamilton"),
        Case("quartering", 2, 4, 12, (3, 8, 130), kernel=(2, 4, 5), stride=(1, 3, 4)),
        Case("small-groups", 3, 88, 44, (6, 19), dilation=2, groups=11),
        Case("depthwise", 1, 20, 20, (50,), kernel=4, stride=2, groups=5, transposed=True),
        Case("linear", 83, 8, 20, ()),
    ],
    ids=str,
)
def test_the_thin_form(case, channels_last):
    tensors = case.tensors(channels_last=channels_last)
    assert_close(run_tiled(case, best(Form.THIN), tensors, "thin"), expected(case, *tensors))


@pytest.mark.parametrize(
    "case",
    [
        Case("large-kernel", 2, 8, 20, (9, 12), kernel=7, padding=3),
        Case("taps-that-see-only-padding", 2, 8, 8, (5, 9), dilation=6, padding=6),
        Case("results-that-see-only-padding", 1, 8, 8, (3, 4, 5), stride=2, padding=4, product="hamilton"),
    ],
    ids=str,
)
@pytest.mark.parametrize("pick", [min, max], ids=["small-boxes", "large-boxes"])
def test_skipping_padding(case, pick):
    def choose(tilings):  # the gradient of a strided call has none to skip
        direct = [t for t in tilings if t.form == Form.DIRECT]
        return pick([t for t in direct if t.trim] or direct, key=lambda t: t.box)

    tensors = case.tensors()
    assert_close(run_tiled(case, choose, tensors, "direct"), expected(case, *tensors))


@pytest.mark.parametrize(
    ("case", "form"),
    [
        (LARGER[0], "winograd"),
        (Case("five-by-five", 2, 96, 96, (12, 16), kernel=5, padding=2), "winograd"),
        (Case("dilated", 2, 128, 128, (16, 24), dilation=2, padding=2), "winograd"),
        (Case("one-quaternion", 2, 4, 4, (40, 70)), "thin"),
    ],
    ids=str,
)
def test_the_form_taken_unasked(instruction_set, case, form):
    if (form, instruction_set) == ("thin", "baseline"):
        pytest.skip("one quaternion fills its vectors")
    with qkernels.record() as passes:
        results(case.function(), *case.tensors())
    assert {(p.backend, p.form) for p in passes} == {("cpu", f"{form} {instruction_set}")}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", AWKWARD + LARGER, ids=str)
def test_sixteen_bits(case, dtype):
    check(case, "cpu", case.tensors(dtype, channels_last=dtype == torch.float16))


def test_bfloat16_results_are_float32_ones_rounded_as_torch_rounds():
    x, weight = torch.randn(3, 4, 37).bfloat16(), torch.randn(4, 4, 1).bfloat16()
    x[0, 0, :3] = torch.tensor([torch.nan, torch.inf, torch.finfo(torch.bfloat16).max])
    with qkernels.use_backend("cpu"), tiled(best(Form.DIRECT)):
        found, wide = (qconv1d(x.to(d), weight.to(d), product="real") for d in (x.dtype, torch.float32))
    torch.testing.assert_close(found, wide.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(cases(), st.sampled_from(["contiguous", "channels-last", "scrambled"]), st.integers(0, 1 << 30))
def test_any_call_under_any_tiling(dtype, case, layout, seed):
    rng = random.Random(seed)

    def choose(tilings):
        form = rng.choice(sorted({t.form for t in tilings}))
        t = rng.choice([t for t in tilings if t.form == form])
        return t._replace(
            splits=rng.randint(1, t.chunks),
            stream=rng.random() < 0.5,
            prefetch=rng.random() < 0.5,
            threads=rng.randint(1, 2),
        )

    tensors = case.tensors(dtype, channels_last=layout == "channels-last", seed=seed)
    if layout == "scrambled":
        tensors = [scrambled(tensor, rng) for tensor in tensors]
    assert_close(run_tiled(case, choose, tensors), expected(case, *tensors))


@pytest.mark.parametrize("axes", [(0,), (1,), (3,), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("channels", [4, 40])
def test_expanded_operands(axes, channels):
    case = Case("expanded", 3, channels, channels, (9, 40))
    x, weight, bias, dy = case.tensors()
    x, dy = (t.detach().mean(axes, keepdim=True).expand_as(t) for t in (x, dy))
    check(case, "cpu", (x.requires_grad_(), weight, bias, dy))


@pytest.mark.parametrize("form", [Form.DIRECT, Form.WINOGRAD, Form.THIN], ids=lambda form: form.name)
@pytest.mark.parametrize("slabs", [1, 3])
def test_weight_gradient_over_hundreds_of_boxes(form, slabs):
    case = Case("many-boxes", 50, 8, 12, (16, 16), product="hamilton")
    x, weight, bias, dy = case.tensors()
    tensors = x.detach().abs().requires_grad_(), weight, bias, dy.abs()  # errors add up when signs agree
    found = run_tiled(
        case, lambda ts: best(form)(ts)._replace(trim=False, box=(1, 1, 4, 8), slabs=slabs), tensors
    )
    assert_close(found, expected(case, *tensors))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "case", [Case("image", 2, 76, 108, (13, 18)), Case("strided", 2, 4, 20, (5, 6, 7), stride=2)], ids=str
)
def test_the_real_product_is_only_other_data(case, channels_last):
    x, weight, bias, dy = case.tensors(channels_last=channels_last)
    weight = torch.cat([weight.detach()] * 4, 1).roll(1, 0).requires_grad_()
    plan = KernelPlan(replace(case.problem(channels_last=channels_last), product=REAL))
    with poisoned_buffers():
        found = results(lambda *t: QuaternionConvolution.apply(*t, plan, False), x, weight, bias, dy)
    exact = [t.detach().double().requires_grad_() for t in (x, weight, bias)]
    assert_close(
        found, results(lambda *t: getattr(F, case.operator)(*t, **case.options), *exact, dy.double())
    )


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_every_product_has_a_shape_that_the_mixer_knows(product):
    assert (product.parts, product.rank) in [(1, 1), (4, 4), (4, 8)]
    for matrix in (product.input_mix, product.weight_mix):
        picked = sorted(part for row in matrix[4:] for part, scale in enumerate(row) if scale)
        assert picked in ([], [0, 1, 2, 3]) and all(map(any, matrix))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("product", QUATERNION_PRODUCTS)
@pytest.mark.parametrize(
    ("size", "kernel", "padding", "dilation"),
    [
        ((19, 22), 3, 1, 1),
        ((9, 10), 3, 4, 1),
        ((6, 9, 11), 3, 1, 1),
        ((19, 22), 5, 2, 1),
        ((19, 22), 3, 2, 3),
    ],
)
def test_a_zero_background_stays_exactly_zero(size, kernel, padding, dilation, product, channels_last):
    case = Case("sparse", 2, 40, 24, size, kernel, padding=padding, dilation=dilation, product=product)
    x, weight, bias, dy = case.tensors(channels_last=channels_last)
    generator = torch.Generator().manual_seed(0)
    for t in (x, dy):  # single channels of single pixels
        t.detach().mul_(torch.rand(t.shape, generator=generator) < 0.03 / t.shape[1])
    y, dx = run_tiled(case, best(Form.WINOGRAD), (x, weight, bias, dy), "winograd")[:2]
    exact_y, exact_dx = expected(case, x, weight, bias, dy)[:2]
    assert_close([y, dx], [exact_y, exact_dx])
    for got, want, background in [(y, exact_y, bias.view(-1, *[1] * len(size))), (dx, exact_dx, 0)]:
        silent = (want == background).all(1, keepdim=True).expand_as(want)
        assert 0 < silent.float().mean() < 1
        assert (got == background)[silent].all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("product", QUATERNION_PRODUCTS)
@pytest.mark.parametrize("operand", [0, 1, 3], ids=["input", "weight", "gradient"])
@pytest.mark.parametrize("form", [Form.DIRECT, Form.WINOGRAD, Form.THIN], ids=lambda form: form.name)
def test_nan_neither_vanishes_nor_reaches_another_sample(form, operand, product, value):
    case = Case("small-images", 5, 12, 20, (5, 7), product=product)
    tensors = case.tensors()
    tensors[0].detach()[2] = 0  # where the zero background's rule might hide it
    tensors[operand].detach()[2, 1, 1, 1] = value
    found = run_tiled(
        case, lambda ts: best(form)(ts)._replace(trim=False, box=(5, 1, 8, 8), slabs=1), tensors
    )
    for got, want in zip(found, expected(case, *tensors), strict=True):
        assert not got[~want.isfinite()].isfinite().any()
    if operand != 1:
        assert all(got[[0, 1, 3, 4]].isfinite().all() for got in found[:2])
