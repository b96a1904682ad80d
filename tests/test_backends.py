"""Forcing a back end, and recording which one ran."""

import pytest
import torch

import qkernels


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("QKERNELS_BACKEND", raising=False)


def backends_used(dtype=torch.float32):
    layer = qkernels.QConv2d(64, 64, 3, padding=1, dtype=dtype)
    with qkernels.record() as passes:
        layer(torch.randn(4, 64, 16, 16, dtype=dtype))
    return [p.backend for p in passes]


def test_the_kernels_serve_by_default():
    assert backends_used() == ["cpu"]


def test_what_the_kernels_refuse_runs_on_torch_unless_they_are_forced():
    assert backends_used(torch.float64) == ["torch"]
    with qkernels.use_backend("cpu"), pytest.raises(RuntimeError, match=r"'cpu' cannot serve .*float64"):
        backends_used(torch.float64)


def test_contexts_nest_and_override_the_environment(monkeypatch):
    monkeypatch.setenv("QKERNELS_BACKEND", "torch")
    assert backends_used() == ["torch"]
    with qkernels.use_backend("cpu"):
        assert backends_used() == ["cpu"]
        with pytest.raises(KeyError), qkernels.use_backend("torch"):
            assert backends_used() == ["torch"]
            raise KeyError
        assert backends_used() == ["cpu"]
    assert backends_used() == ["torch"]


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"'cuda' .* 'triton'"), qkernels.use_backend("cuda"):
        pass
    monkeypatch.setenv("QKERNELS_BACKEND", "fast")
    with pytest.raises(ValueError, match="'fast' is unknown"):
        backends_used()


def test_exporting_ignores_a_forced_back_end():
    layer, x = qkernels.QConv2d(4, 4, 3).double(), torch.randn(1, 4, 5, 5).double()
    with qkernels.use_backend("cpu"):
        program = torch.export.export(layer, (x,))
    torch.testing.assert_close(program.module()(x), layer(x))


def test_recording_notes_only_the_passes_inside():
    layer, x = qkernels.QConv2d(8, 12, 3), torch.randn(2, 8, 5, 5)
    with qkernels.record() as outer:
        with qkernels.record() as inner:
            y = layer(x)
        y.sum().backward()
    layer(x)
    assert [p.stage for p in inner] == ["forward"]
    assert [p.stage for p in outer] == ["forward", "weight_grad"]
    assert {(p.input_shape, p.weight_shape) for p in outer} == {((2, 8, 5, 5), (12, 2, 3, 3))}
