"""Imports point one way, and importing the package does little."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import qkernels

PACKAGE = Path(qkernels.__file__).parent
# A module may import from its own row and from those below it.
LAYERS = [
    ["__main__", "cli"],
    ["pipelines"],
    ["models"],
    ["nn"],
    ["chains", "functional", "rivals"],
    ["dispatch", "opaque"],
    ["ops"],
    ["backends"],
    ["reference"],
    ["arguments"],
    ["problem"],
    ["products"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
SOURCES = sorted(
    path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"
)


def imported_by(source):
    package = ".".join(["qkernels", *source.parts[:-1]])
    for node in ast.walk(ast.parse((PACKAGE / source).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_imports_point_down(source):
    layer = source.parts[0].removesuffix(".py")
    assert layer in DEPTH, "give the new module a row in LAYERS"
    targets = {name.split(".")[1] for name in imported_by(source) if name.startswith("qkernels.")}
    # A name that is no module is a layer that the package exports.
    assert not {target for target in targets if DEPTH.get(target, DEPTH["nn"]) < DEPTH[layer]}


def test_importing_is_lazy():
    script = """
import sys, qkernels
assert "torch" not in sys.modules
import torch
qkernels.QConv2d(4, 4, 3)(torch.zeros(1, 4, 3, 3))
assert not {"qkernels.pipelines", "qkernels.models", "qkernels.backends.gpu", "medmnist"} & set(sys.modules)
assert not torch.cuda.is_initialized()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_every_public_name_resolves():
    assert {"QConv2d", "convert", "functional", "record"} <= set(dir(qkernels))
    assert all(getattr(qkernels, name).__doc__ for name in qkernels.__all__)
    with pytest.raises(AttributeError, match="QConv4d"):
        _ = qkernels.QConv4d
