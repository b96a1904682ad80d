import os

import pytest

# Test processes share cores, where OpenMP's spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr("qkernels.nn.fused._FEWEST_VALUES", 0)


@pytest.fixture
def two_threads_on_the_kernels():
    import torch  # after the wait policy is set

    import qkernels

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with qkernels.use_backend("cpu"):
        yield
    torch.set_num_threads(before)
