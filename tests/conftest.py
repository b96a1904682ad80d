import os

import pytest

# Test processes share cores, where OpenMP's spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr("qkernels.nn.fused._FEWEST_VALUES", 0)
