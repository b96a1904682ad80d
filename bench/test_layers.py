"""Single layers: on the CPU in float32, and on a GPU if there is one."""

import pytest
import torch

import qkernels

from . import gpu_cases
from .cpu_cases import ROWS
from .harness import contenders


@pytest.mark.parametrize(
    ("title", "case"), [pytest.param(title, case, id=case.name) for title in ROWS for case in ROWS[title]]
)
def test_cpu(compete, compiled, title, case):
    assert qkernels.backends.availability()["cpu"] is None, "the C++ kernels are not installed"
    compete(title, case.name, case.flops, *contenders(case, compiled=compiled))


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
