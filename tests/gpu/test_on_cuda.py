"""The GPU report's checks, where there is a GPU."""

import pytest
import torch

from bench.gpu_checks import all_checks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    "check", [pytest.param(check, id=f"cuda {name}") for name, check in all_checks().items()]
)
def test_check(check):
    try:
        assert check("cuda") < 8e-3
    except torch.OutOfMemoryError:
        pytest.skip("this GPU has too little free memory")
