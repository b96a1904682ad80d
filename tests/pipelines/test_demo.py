import pytest
import torch

from qkernels.pipelines import demo
from qkernels.pipelines.errors import PipelineError

CPU = torch.device("cpu")


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_kernel_fails_the_demo(monkeypatch, factor):
    ours = demo._ours
    monkeypatch.setattr(demo, "_ours", lambda *operands: ours(*operands) * factor)
    with pytest.raises(PipelineError, match="off the reference"):
        demo.check_kernel(CPU)
