import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from .files import needs_extra, write_set

needs_extra()
from qkernels.pipelines import medmnist_files, run_folder  # noqa: E402
from qkernels.pipelines.classifier.classification import Classification  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402
from qkernels.pipelines.recipes import DEFAULT  # noqa: E402
from qkernels.pipelines.reports import metrics  # noqa: E402
from qkernels.pipelines.storage import store  # noqa: E402
from qkernels.pipelines.training import devices  # noqa: E402

from . import two_processes  # noqa: E402


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_train_one_model(tmp_path):
    write_set(tmp_path, counts=(33, 11, 4))  # the last batch leaves one process with nothing
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    result = subprocess.run(
        [sys.executable, *launcher, "-m", two_processes.__name__, tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    leader, other = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))

    # One process loads, writes and prints; a refusal stops both.
    assert "run.json" in leader["writes"] and leader["loads"]
    assert other["writes"] == other["loads"] == []
    assert result.stdout.count("split,auc") == result.stderr.count("epoch 2/2") == 2
    assert leader["statuses"] == other["statuses"] == [0, 130, 1, 0]

    # Each validation volume counts once in each epoch, and is scored by the model that is stored.
    shares = [seen["first"]["validated"] for seen in (leader, other)]
    assert all(shares) and sorted(shares[0] + shares[1]) == sorted([*range(11)] * 2)
    run, data = run_folder.load(tmp_path / "whole"), medmnist_files.load("vesselmnist3d", 6, tmp_path)
    with torch.no_grad():
        rows = Classification("qcnn", data, DEFAULT, torch.device("cpu")).evaluate(
            run.model, torch.arange(11)
        )
    kept = run.metrics["history"][run.metrics["best_epoch"] - 1]
    assert kept["val_loss"] == pytest.approx(metrics.loss(data.val.labels, rows.numpy()), rel=1e-5)
    assert (run.metrics["val"]["count"], run.metrics["test"]["count"]) == (11, 4)
    assert run.description["device"].endswith("2 processes")

    # Unequal shares of a batch give one process's gradient, and a resumed run equals an unbroken one.
    assert leader["line"] == other["line"]
    np.testing.assert_allclose(leader["line"], two_processes.fitted_line(), rtol=1e-5)
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("run", "whole")}) == 1
    assert leader["large"] == other["large"] == store.digest(two_processes.LARGE[::-1])


def test_each_process_takes_its_own_gpu(monkeypatch):
    current = []
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    for name, value in {"is_available": True, "device_count": 2}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "set_device", lambda name: current.append(torch.device(name).index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    for name, value in {"RANK": "5", "WORLD_SIZE": "6", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert devices.prepare() == torch.device("cuda:1")
    with pytest.raises(PipelineError, match="needs cuda:1"):
        devices.prepare("cuda:0")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(PipelineError, match="one process for each GPU"):
        devices.prepare()
