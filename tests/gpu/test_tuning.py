"""The choice between forms, with the GPU's stopwatch replaced by a table."""

import json

import pytest
import torch

pytest.importorskip("triton")

from qkernels.backends import gpu
from qkernels.backends.blocks import Block
from qkernels.backends.gpu import fused, stopwatch, timings_cache, tuned
from qkernels.backends.gpu.launch import Launch
from qkernels.backends.gpu.stopwatch import Timing

from ..accuracy import poisoned_buffers
from ..shapes import QCNN_LAYERS

LAYER, COMPILE_AHEAD = QCNN_LAYERS[1], tuned.compile_ahead
# Our kernels cost the host less, and the dense form costs the GPU less.
TIMINGS = {
    "triton": Timing(2e-5, 9e-6, 2e-6),
    "dense": Timing(1e-4, 9e-6, 1e-6),
    "grouped": Timing(2e-4, 9e-6, 3e-6),
}


@pytest.fixture(autouse=True)
def timed(monkeypatch, tmp_path):
    """The batch sizes of the problems that were timed."""
    batches = []

    def time_forms(problem, stage, forms):
        batches.append(problem.input_shape[0])
        return {name: TIMINGS[name.removeprefix("torch ").split()[0]] for name in forms(problem)}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(timings_cache, "_known", {})
    monkeypatch.setattr(stopwatch, "time_forms", time_forms)
    monkeypatch.setattr(tuned, "INTERPRETED", False)
    monkeypatch.setattr(tuned, "compile_ahead", lambda *_: None)
    monkeypatch.setattr(tuned, "rehearse", lambda *_: None)
    return batches


def plan(only_triton=False, **changes):
    return tuned.TunedPlan(LAYER.but("changed", **changes).problem(torch.bfloat16), only_triton)


def test_one_timing_serves_every_batch_size(timed):
    assert plan(batch=2).form("forward").startswith("triton")
    assert plan(batch=4096).form("forward") == "torch dense"
    plan(size=(56, 48)).form("forward")
    assert timed == [2]


def test_other_layers_and_passes_are_timed_on_their_own(timed):
    plan().form("forward")
    plan().form("weight_grad")
    plan(outputs=48).form("forward")
    plan(size=(63, 63)).form("forward")
    assert len(timed) == 4


def test_the_next_process_reads_the_timings(timed):
    first = plan(batch=4096).form("forward")
    timings_cache._known.clear()
    assert plan(batch=4096).form("forward") == first
    assert len(timed) == 1


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[]", b'{"timings": {}}', b'{"timings": 3}'])
def test_a_damaged_file_is_replaced(timed, tmp_path, content):
    first = plan().form("forward")
    (path,) = tmp_path.glob("qkernels/*")
    path.write_bytes(content)
    timings_cache._known.clear()
    assert plan().form("forward") == first
    assert first in json.loads(path.read_bytes())["timings"]


def test_a_cache_that_cannot_be_written_is_harmless(timed, tmp_path):
    (tmp_path / "qkernels").write_text("a file is in the folder's place")
    assert plan().form("forward") == plan(batch=33).form("forward")
    assert len(timed) == 1


def test_deterministic_mode_follows_a_rule(timed):
    with poisoned_buffers():
        assert plan(batch=4096).form("forward").startswith("triton")
        assert plan(product="hamilton").form("forward") == "torch dense"
    assert not timed


def test_a_capture_never_tunes_and_counts_only_the_gpu(timed, monkeypatch):
    layer = plan()
    with monkeypatch.context() as capture:
        capture.setattr(stopwatch, "is_capturing", lambda _: True)
        assert layer.form("forward").startswith("triton")
        assert not timed
    assert layer.form("forward").startswith("triton")
    monkeypatch.setattr(stopwatch, "is_capturing", lambda _: True)
    assert layer.form("forward") == "torch dense"
    assert len(timed) == 1


def test_the_forced_back_end_never_takes_cudnn():
    assert plan(only_triton=True, batch=4096).form("forward").startswith("triton")


def test_no_memory_to_tune_in_leaves_the_rule(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(stopwatch, "time_forms", fail)
    assert plan().form("forward").startswith("triton")


def test_kernels_that_cannot_be_built_leave_plain_pytorch(monkeypatch):
    def fail(*_):
        raise PermissionError("the cache is read-only")

    monkeypatch.setattr(tuned, "compile_ahead", fail)
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*read-only"):
        assert plan().form("forward").startswith("torch")
    with pytest.raises(PermissionError):
        plan(only_triton=True).form("forward")


def test_a_block_that_cannot_be_built_leaves_the_separate_modules(monkeypatch):
    def fail(_):
        raise PermissionError("the cache is read-only")

    monkeypatch.setattr(fused.TritonBlockPlan, "compile_ahead", fail)
    block = Block(LAYER.but("unbuilt", batch=7).problem(torch.bfloat16), 0.0, 0.0, (1, 1), False, False)
    with pytest.warns(RuntimeWarning, match="separately.*read-only"):
        assert gpu.block_plan(block, False) is None
    with pytest.raises(PermissionError):
        gpu.block_plan(block, True)


def test_a_depthwise_pointwise_layer_only_scales(timed):
    layer = plan(outputs=LAYER.inputs, groups=LAYER.inputs // 4, kernel=1, padding=0)
    assert layer.form("forward") == layer.form("input_grad") == "triton scaling"
    assert not timed


def test_a_new_batch_lowers_nothing_ahead(monkeypatch):
    compiled = []
    monkeypatch.setattr(tuned, "compile_ahead", COMPILE_AHEAD)
    monkeypatch.setattr(Launch, "compile", lambda launch, *_: compiled.append(launch))
    plan(outputs=20, batch=3).form("forward")
    assert len(compiled) == 2  # the weight's packing, and the convolution
    plan(outputs=20, batch=9).form("forward")
    assert len(compiled) == 2
