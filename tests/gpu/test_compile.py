"""Compiles the Triton kernels for real architectures, as a launch would, without a GPU."""

import os
from itertools import cycle

import pytest
import torch

pytest.importorskip("triton")

from bench.kernel_resources import main_kernels, resources
from qkernels.backends.gpu import tiles
from qkernels.backends.gpu.cards import A100, H100, L4
from qkernels.backends.gpu.channels import lower_mix, lower_sums
from qkernels.backends.gpu.folding import lower_fold
from qkernels.backends.gpu.kernel_plan import STAGES, KernelPlan
from qkernels.backends.gpu.launch import INTERPRETED
from qkernels.backends.gpu.lowering import Layout
from qkernels.products import SEPARABLE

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


_UNUSUAL = [
    case for case in AWKWARD if case.name in ("all-uneven", "signal", "hamilton-groups", "volume", "linear")
]


@pytest.mark.parametrize(
    ("case", "arithmetic"),
    list(zip([*_UNUSUAL, Case("wide", 2**13, 16, 16, (128, 128))], cycle(_ARITHMETIC[::-1]))),
    ids=str,
)
def test_unusual_calls_compile(case, arithmetic):
    problem = case.problem(arithmetic[0], "cuda")
    for stage in STAGES:
        plan = KernelPlan(problem, tiles.candidates(problem, stage, arithmetic[1])[0], arithmetic[1])
        launches = plan.lower_dense(stage, L4)[:2]
        assert launches[0].spec.wide == (case.name == "wide")
        assert_fits(launches, L4)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_channel_kernels_compile(channels_last):
    dy = QCNN_LAYERS[1].but("one", batch=1).tensors(channels_last=channels_last)[3]
    assert_fits([lower_sums(Layout.of(dy), torch.bfloat16)[0]], L4)
    assert_fits([lower_mix(SEPARABLE.output_mix, (2, 100, 8, 8), channels_last, True, torch.bfloat16)], L4)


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


def test_a_new_batch_or_image_size_compiles_nothing():
    compiled = set()
    for batch, size in [(2, (5, 24)), (17, (64, 40))]:
        problem = Case("any", batch, 8, 8, size).problem(torch.float16, "cuda")
        plan = KernelPlan(problem, tiles.candidates(problem, "forward", "ieee")[0], "ieee")
        compiled.add(plan.lower_dense("forward", A100).second.compile(A100.capability))
    assert len(compiled) == 1
