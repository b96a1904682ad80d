"""Imports point one way, and importing the package does little."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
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
# Inside `pipelines`, a module or subpackage may import only from itself and from the rows below it.
PIPELINE_LAYERS = [
    ["compare", "export"],
    ["cae", "demo", "predict", "train"],
    ["classifier"],
    ["datasets", "training"],
    ["medmnist_files", "reading", "reports", "run_folder"],
    ["inference", "published", "recipes", "storage"],
    ["errors", "progress"],
]
PIPELINE_DEPTH = {name: depth for depth, names in enumerate(PIPELINE_LAYERS) for name in names}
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


def pipeline_imports():
    """Each module of `pipelines`, with those that it imports, as paths such as `("reading", "scans")`."""
    modules = {
        source.with_suffix("").parts[1:]: source
        for source in SOURCES
        if source.parts[0] == "pipelines" and source.parts[1] != "__init__.py"
    }
    graph = {}
    for module, source in modules.items():
        names = [name.split(".") for name in imported_by(source) if name.startswith("qkernels.pipelines.")]
        graph[module] = {tuple(name[2:] if tuple(name[2:]) in modules else name[2:-1]) for name in names}
        assert graph[module] <= set(modules), f"{source} imports a module that does not exist"
    return graph


def test_imports_point_down_inside_pipelines():
    graph = pipeline_imports()
    assert {module[0] for module in graph} == set(PIPELINE_DEPTH), "give each a row in PIPELINE_LAYERS"
    assert not [
        (module, target)
        for module, targets in graph.items()
        for target in targets
        if target[0] != module[0] and PIPELINE_DEPTH[target[0]] <= PIPELINE_DEPTH[module[0]]
    ]
    TopologicalSorter(graph).prepare()  # raises on a cycle inside a subpackage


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
