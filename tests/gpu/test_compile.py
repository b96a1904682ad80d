"""Compiles the Triton kernels for real architectures, as a launch would, without a GPU."""

import os
from itertools import cycle

import pytest
import torch

pytest.importorskip("triton")

from bench.kernel_resources import main_kernels, resources
from qkernels.backends.blocks import Block
from qkernels.backends.gpu import norm, tiles
from qkernels.backends.gpu.cards import A100, H100, L4
from qkernels.backends.gpu.channels import lower_mix, lower_sums
from qkernels.backends.gpu.folding import lower_fold
from qkernels.backends.gpu.kernel_plan import STAGES, KernelPlan
from qkernels.backends.gpu.launch import INTERPRETED
from qkernels.backends.gpu.lowering import Layout
from qkernels.backends.gpu.pointwise import Activations
from qkernels.backends.gpu.specs import Epilogue
from qkernels.backends.gpu.thin import Thin
from qkernels.problem import Problem
from qkernels.products import REAL, SEPARABLE

from ..shapes import AWKWARD, QCNN_LAYERS, Case
from .configurations import configurations

pytestmark = pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET turns the compiler off")

_ARITHMETIC = [
    (torch.bfloat16, "ieee"),
    (torch.float32, "tf32"),
    (torch.float16, "ieee"),
    (torch.float32, "tf32x3"),
]
# Each tile meets every card in one arithmetic, in turn. This variable asks for all four.
_EXHAUSTIVE = bool(os.environ.get("QKERNELS_TEST_EXHAUSTIVE"))
_TURNS = cycle(_ARITHMETIC)


def assert_fits(launches, card):
    for launch in launches:
        assert launch.compile(card.capability).metadata.shared <= card.shared_memory


@pytest.mark.parametrize(
    ("card", "dtype", "precision", "case", "channels_last", "stage", "tile"),
    [
        pytest.param(card, *arithmetic, *found, id=f"sm_{card.capability} {arithmetic} {found[2]} {found[3]}")
        for found in configurations()
        for card in (A100, L4, H100)
        for arithmetic in (_ARITHMETIC if _EXHAUSTIVE else [next(_TURNS)])
    ],
)
def test_every_tile_fits_every_card(card, dtype, precision, case, channels_last, stage, tile):
    lowered = KernelPlan(case.problem(dtype, "cuda", channels_last), tile, precision).lower_dense(stage, card)
    assert_fits([lowered.first if stage == "weight_grad" else lowered.second], card)


_NAMED = {case.name: case for case in AWKWARD}
_BFLOAT16, _TF32, _FLOAT16, _TF32X3 = _ARITHMETIC
# The code that tiles alone do not reach: strides, groups, halos, 3D, 64-bit offsets, the eight products.
_UNUSUAL = [
    (_NAMED["all-uneven"], _TF32),
    (_NAMED["signal"], _FLOAT16),
    (_NAMED["volume"], _BFLOAT16),
    (_NAMED["hamilton-groups"], _BFLOAT16),
    (_NAMED["hamilton-linear"], _TF32X3),
    (Case("eight-products", 1, 64, 64, (56, 56), product="hamilton"), _TF32X3),
    (Case("wide", 2**13, 16, 16, (128, 128)), _BFLOAT16),
]
_CARDS = cycle((L4, H100, A100))


@pytest.mark.parametrize(
    ("case", "dtype", "precision", "stage", "card"),
    [
        pytest.param(case, *arithmetic, stage, card, id=f"sm_{card.capability} {case} {stage}")
        for case, arithmetic in _UNUSUAL
        for stage in STAGES
        for card in ((A100, L4, H100) if _EXHAUSTIVE else [next(_CARDS)])
    ],
)
def test_unusual_calls_compile(case, dtype, precision, stage, card):
    problem = case.problem(dtype, "cuda")
    plan = KernelPlan(problem, tiles.candidates(problem, stage, precision)[0], precision)
    launches = plan.lower_dense(stage, card)[:2]
    assert launches[0].spec.wide == (case.name == "wide")
    assert (launches[0].spec.rank == 8) == (precision == "tf32x3")
    assert_fits(launches, card)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_channel_kernels_compile(channels_last):
    dy = QCNN_LAYERS[1].but("one", batch=1).tensors(channels_last=channels_last)[3]
    assert_fits([lower_sums(Layout.of(dy), torch.bfloat16)[0]], L4)
    assert_fits(
        [lower_mix(SEPARABLE.output_mix, (2, 100, 8, 8), channels_last, torch.bfloat16, True, True)], L4
    )


@pytest.mark.parametrize("unfold", [False, True])
def test_the_fold_compiles(unfold):
    problem = QCNN_LAYERS[1].but("hamilton", product="hamilton").problem(torch.bfloat16, "cuda")
    weight, dense = (Layout.of(torch.empty(100, inputs, 3, 3)) for inputs in (12, 48))
    assert_fits([lower_fold(problem, weight, dense, unfold)], L4)


@pytest.mark.parametrize("case", QCNN_LAYERS, ids=str)
def test_the_papers_layers_use_tensor_cores_and_wide_loads_without_spills(case):
    for stage, kernel, _ in main_kernels(case.problem(torch.bfloat16, "cuda"), H100):
        found = resources(kernel)
        assert found["Spilled, B"] == 0, stage
        assert "wgmma" in found["Matrix instruction"], stage
        assert 16 in found["Loads (bytes: count)"], stage
        assert "atom." not in kernel.asm["ptx"], stage


def test_a_new_batch_or_an_image_that_aligns_alike_compiles_nothing():
    compiled = set()
    for batch, size in [(2, (5, 24)), (17, (64, 40))]:
        problem = Case("any", batch, 8, 8, size).problem(torch.float16, "cuda")
        plan = KernelPlan(problem, tiles.candidates(problem, "forward", "ieee")[0], "ieee")
        compiled.add(plan.lower_dense("forward", A100).second.compile(A100.capability))
    assert len(compiled) == 1


def assert_lean(launches, card, widest=None):
    """No spills and no atomics, and loads of `widest` bytes."""
    for launch in launches:
        kernel = launch.compile(card.capability)
        found = resources(kernel)
        assert found["Spilled, B"] == 0, kernel.name
        assert kernel.metadata.shared <= card.shared_memory, kernel.name
        assert "atom." not in kernel.asm["ptx"], kernel.name
        assert widest is None or widest in found["Loads (bytes: count)"], kernel.name


def _in_turn(*rows):
    """Each row on sm_80 or sm_90."""
    cards = cycle((H100, A100))
    return [(*row, card) for row in rows for card in ((A100, H100) if _EXHAUSTIVE else [next(cards)])]


@pytest.mark.parametrize(("case", "card"), _in_turn(*zip(QCNN_LAYERS[1:])), ids=str)
def test_the_papers_layers_take_their_statistics_without_spills(case, card):
    problem = case.problem(torch.bfloat16, "cuda")
    plan = KernelPlan(problem, tiles.candidates(problem, "forward", "ieee")[0], "ieee")
    assert_lean([plan.lower_dense("forward", card, Epilogue(0.0, moments=True)).second], card, 16)


@pytest.mark.parametrize(
    ("activations", "widest", "card"),
    _in_turn(
        (Activations((32, 100, 64, 64), False, torch.bfloat16, (2, 2), 0.0, 1, 0.2), 16),
        (Activations((32, 408, 32, 32), True, torch.float16, (4, 4), 0.0, 1, 0.2), 16),
        (Activations((32, 204, 8, 8), False, torch.float32, (1, 1), 0.0), 16),
        (Activations((2**20, 27, 9, 9, 9), False, torch.bfloat16, (4, 2, 4), 0.1, 1, 0.1), None),
    ),
    ids=str,
)
def test_the_pointwise_kernels_are_lean(activations, widest, card):
    a, epilogue = activations, Epilogue(activations.slope, moments=True)
    lowered = a.activate(True, epilogue), a.finish(True), a.sums(), a.gradient(True)
    assert_lean([found[0] for found in lowered], card, widest)


@pytest.mark.parametrize(("count", "card"), _in_turn((2**32,), (512,)), ids=str)
def test_the_norms_kernels_are_lean(count, card):
    assert_lean(norm.lower_normalise(100, count, 64, 1e-5, 0.1, *[(torch.bfloat16, 1)] * 4), card)
    assert_lean(norm.lower_slopes(100, count, count // 64), card)


@pytest.mark.parametrize(
    ("dtype", "precision", "batch", "card"), _in_turn((*_TF32, 1), (*_BFLOAT16, 32), (*_TF32X3, 1)), ids=str
)
def test_the_autoencoders_first_block_is_lean(dtype, precision, batch, card):
    shapes, ones = [(batch, channels, 160, 192, 160) for channels in (1, 27)], (1, 1, 1)
    problem = Problem(REAL, *shapes, (3, 3, 3), ones, ones, ones, 1, False, dtype, torch.device("cuda"))
    x = Layout(problem.input_shape, problem.input_strides)
    thin = Thin(Block(problem, 0.0, 0.0, (2, 2, 2), False, True), x, precision)
    assert_lean(
        [found[0] for found in (thin.forward(True, True), thin.weight_grad(), thin.input_grad())], card
    )
