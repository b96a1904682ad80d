"""Runs the tests that need Triton's interpreter, and rehearses the GPU report."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]


def run(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize(
    "name", sorted(path.name for path in (ROOT / "tests/gpu/interpreted").glob("test_*.py"))
)
def test_in_the_interpreter(name):
    assert " passed" in run("pytest", "-q", f"tests/gpu/interpreted/{name}")


def test_the_report_can_be_rehearsed(tmp_path):
    run("bench.gpu_report", "--rehearse", "--eager", "--out", str(tmp_path / "report.md"))
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "4 checks passed" in report
    assert all(text in report for text in ("Roofline", "qcnn-step", "cae-encode", "cae-step"))
