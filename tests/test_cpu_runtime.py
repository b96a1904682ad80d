"""The C++ back end among threads, forks and large tensors."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from qkernels.backends import cpu
from qkernels.backends.cpu import library

from .accuracy import check, results
from .shapes import Case

CASE = Case("threaded", 6, 52, 76, (22, 26))
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, fork and lazy pages")
pytestmark = pytest.mark.usefixtures("two_threads_on_the_kernels")


def bits(case, tensors):
    return [result.numpy().tobytes() for result in results(case.function(), *tensors)]


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_thread_count(threads):
    torch.set_num_threads(threads)
    check(CASE, "cpu", CASE.tensors())


def test_python_threads_share_no_scratch():
    cases = [CASE, CASE.but("hamilton", product="hamilton"), CASE.but("strided", stride=2)]
    calls = [(case, case.tensors(seed=seed)) for case in cases for seed in range(2)]
    alone = [bits(*call) for call in calls]
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[2]) as pool:
        assert list(pool.map(lambda call: bits(*call), calls * 4)) == alone * 4


@linux_only
def test_the_kernels_use_the_threads_of_torch_and_no_others():
    script = """
import os, torch, qkernels
layer, count = qkernels.QConv2d(64, 64, 3), lambda: len(os.listdir("/proc/self/task"))
torch.set_num_threads(1)
x = torch.ones(8, 64, 32, 32)
for threads in (1, 3):
    torch.set_num_threads(threads)
    before = count()
    layer(x)
    print(count() - before)
before = count()
x.exp()
print(count() - before)
"""
    environment = os.environ | {"QKERNELS_BACKEND": "cpu"}
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.stdout.split() == ["0", "2", "0"], run.stderr


@pytest.mark.parametrize(
    "case", [Case("winograd", 0, 32, 32, (16, 16)), Case("direct", 0, 32, 32, (16, 16), stride=2)], ids=str
)
def test_scratch_does_not_grow_with_the_batch(case):
    def peak(batch):
        library.module().take_scratch_peak()
        results(case.function(), *case.but("", batch=batch).tensors())
        return library.module().take_scratch_peak()

    # Boxes hold several small samples, up to what the cache takes.
    assert 0 < max(map(peak, (1, 16, 128, 1024))) < 2 << 20


def test_a_wide_dilation_does_not_take_winograds_boxes():
    problem = Case("wide", 1, 64, 64, (64, 64), dilation=400, padding=400).problem()
    assert "winograd" not in cpu.plan(problem, forced=True).form("forward")


def test_backward_saves_only_the_input_and_the_weight():
    x, weight, bias, _ = CASE.tensors()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda t: t):
        CASE.function()(x, weight, bias)
    assert saved == [x.data_ptr(), weight.data_ptr()]


@linux_only
@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_two_to_the_31(axis):
    case = Case("far-apart", 2, 8, 8, (3, 5))
    x, weight, bias, dy = case.tensors()
    strides = list(x.stride())
    strides[axis] = 2**31 // (x.shape[axis] - 1) + x.numel()
    try:
        far = torch.empty_strided(x.shape, strides)  # only the pages that are written take memory
    except RuntimeError:
        pytest.skip("this system does not lend 8 GB of address space")
    check(case, "cpu", (far.copy_(x.detach()).requires_grad_(), weight, bias, dy))


def test_matrix_units_get_unforced_sixteen_bit_calls(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True, "avx512_bf16": False})
    calls = [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)]
    forms = [cpu.plan(CASE.problem(dtype), forced).form("forward") for dtype, forced in calls]
    assert [form.split()[0] for form in forms] == ["torch", "cpu", "cpu"]


def test_an_unknown_instruction_set_names_the_usable_ones():
    with (
        pytest.raises(ValueError, match=r"'avx1024'.*use one of.*'baseline'"),
        cpu.use_instruction_set("avx1024"),
    ):
        pass


@pytest.mark.parametrize(
    ("case", "dtype", "reason"),
    [
        (CASE, torch.float64, "torch.float64"),
        (Case("vast", 1, 4, 4, (4, 4), dilation=3000, padding=3000), torch.float32, r"dilation=\(3000"),
    ],
    ids=["dtype", "window"],
)
def test_a_refusal_names_the_value(case, dtype, reason):
    with pytest.raises(RuntimeError, match=reason):
        case.function()(*case.tensors(dtype)[:3])
