"""What the distributions hold, and installing without the tools that the kernels need."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("csrc", "qkernels", "tests", "docs", "bench", ".ci")


@pytest.fixture
def project(tmp_path):
    """A copy of the sources, so that builds leave the checkout alone."""
    folder = tmp_path / "project"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "CHANGELOG.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def python(script, folder, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def build(kind, project, first="", **environment):
    script = f"from setuptools import build_meta\n{first}\nbuild_meta.build_{kind}('dist')"
    return python(script, project, **environment)


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_with_no_compiler_the_wheel_builds_and_warns_once(project, tmp_path):
    (project / "build/lib/qkernels").mkdir(parents=True)
    (project / "build/lib/qkernels/of_an_earlier_version.py").touch()
    built = build("wheel", project, PATH=str(tmp_path), CXX="")
    assert built.returncode == 0, built.stderr
    assert "no C++ compiler" in built.stderr
    with zipfile.ZipFile(next(project.glob("dist/*-none-any.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert files(tmp_path / "site/qkernels") == files(project / "qkernels")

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


def test_missing_python_headers_are_named(project):
    no_headers = (
        "import sysconfig; sysconfig._INSTALL_SCHEMES[sysconfig.get_default_scheme()]['include'] = '.'"
    )
    built = build("wheel", project, no_headers)
    assert built.returncode != 0
    assert "python3-dev" in built.stderr


def test_the_source_distribution_holds_the_whole_project(project, tmp_path):
    sources = files(project)
    (project / "tests/left_behind.pyc").touch()
    assert build("sdist", project).returncode == 0
    shutil.unpack_archive(next(project.glob("dist/*.tar.gz")), tmp_path / "unpacked")
    held = files(next(tmp_path.glob("unpacked/*")))
    assert {path for path in held if path.parts[0] != "qkernels.egg-info"} == sources | {
        Path("PKG-INFO"),
        Path("setup.cfg"),
    }
