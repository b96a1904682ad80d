"""Single layers on the CPU, in float32."""

import pytest

import qkernels

from .cpu_cases import ROWS
from .harness import contenders


@pytest.mark.parametrize(
    ("title", "case"), [pytest.param(title, case, id=case.name) for title in ROWS for case in ROWS[title]]
)
def test_cpu(compete, compiled, title, case):
    assert qkernels.backends.availability()["cpu"] is None, "the C++ kernels are not installed"
    compete(title, case.name, case.flops, *contenders(case, compiled=compiled))
