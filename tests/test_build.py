"""Installing with no compiler, and with one that fails."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def project(tmp_path):
    """A copy of the sources, so that builds leave the checkout alone."""
    folder = tmp_path / "project"
    for name in ("csrc", "qkernels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def python(script, folder, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def build(kind, project, **environment):
    return python(
        f"from setuptools import build_meta; build_meta.build_{kind}('dist')", project, **environment
    )


def test_with_no_compiler_the_wheel_builds_and_warns_once(project, tmp_path):
    built = build("wheel", project, PATH=str(tmp_path), CXX="")
    assert built.returncode == 0, built.stderr
    assert "no C++ compiler" in built.stderr
    with zipfile.ZipFile(next(project.glob("dist/*-none-any.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    script = """
import sys, warnings, torch, qkernels
sys.modules["_qkernels_cpu"] = None  # hides the kernels that are installed for the other tests
warnings.filterwarnings("always", "qkernels")
with qkernels.record() as passes:
    for channels in (4, 8):
        qkernels.QConv2d(channels, 8, 3)(torch.ones(1, channels, 5, 5)).sum().backward()
print(*{p.backend for p in passes})
"""
    run = python(script, tmp_path / "site", QKERNELS_BACKEND="")
    assert run.stdout.split() == ["torch"], run.stderr
    assert run.stderr.count("install a C++ compiler") == 1


def test_a_compiler_that_fails_is_an_error(project, tmp_path):
    compiler = tmp_path / "broken compiler"
    compiler.write_text('#!/bin/sh\n[ "$1" = -dumpmachine ] && exit 0\necho "out of order"\nexit 1\n')
    compiler.chmod(0o755)
    built = build("wheel", project, CXX=f"'{compiler}'")
    assert built.returncode != 0
    assert "out of order" in built.stdout
    assert not list(project.glob("dist/*.whl"))


def test_the_source_distribution_holds_the_kernels(project, tmp_path):
    assert build("sdist", project).returncode == 0
    shutil.unpack_archive(next(project.glob("dist/*.tar.gz")), tmp_path / "unpacked")
    assert {f.name for f in tmp_path.glob("unpacked/*/csrc/*")} == {f.name for f in ROOT.glob("csrc/*")}
