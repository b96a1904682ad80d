"""Single layers: on the CPU, and on a GPU if there is one."""

from functools import partial

import pytest
import torch

import qkernels

from . import gpu_cases
from .cpu_cases import EDGES, ROWS, SIXTEEN_BITS
from .harness import contenders


@pytest.mark.parametrize(
    ("title", "case"), [pytest.param(title, case, id=case.name) for title in ROWS for case in ROWS[title]]
)
def test_cpu(compete, compiled, title, case):
    assert qkernels.backends.availability()["cpu"] is None, "the C++ kernels are not installed"
    compete(title, case.name, case.flops, *contenders(case, compiled=compiled))


@pytest.mark.parametrize("case", EDGES, ids=str)
@pytest.mark.parametrize("threads", sorted({1, torch.get_num_threads()}))
def test_edge(compete, request, threads, case):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    compete(f"Edges, {threads} thread{'s' * (threads > 1)}", case.name, case.flops, *contenders(case))


@pytest.mark.parametrize("case", SIXTEEN_BITS, ids=str)
def test_bfloat16(compete, case):
    compete("bfloat16", case.name, case.flops, *contenders(case, torch.bfloat16))


# The other GPU calls take minutes to compile; bench.gpu_report compiles them side by side.
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    ("title", "case", "dtype"),
    [
        pytest.param(title, *call, id=call[0].name)
        for title in list(gpu_cases.ROWS)[:2]
        for call in gpu_cases.ROWS[title]
    ],
)
def test_gpu(compete, compiled, title, case, dtype):
    from .gpu_speed import Contest

    contest = Contest(case, dtype, compiled=compiled)
    name = f"{case} on {torch.cuda.get_device_name()}"
    result = compete(f"{title} on a GPU", name, case.flops, contest.ours, contest.stock, "cuda")
    result.notes = contest.notes(result)
