"""The examples in the README, the docs and the docstrings run."""

import doctest
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import qkernels

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.filterwarnings("ignore:qkernels.convert swapped")
@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if "```python" in text], ids=lambda p: p.name
)
def test_page(page, tmp_path, monkeypatch):
    """A page's `python` blocks run in order, in one namespace and an empty folder.

    An example that needs data or an earlier run is fenced as `py`, and is not run.
    """
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    text, namespace = PAGES[page], {"__name__": "example"}
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python"), "an indented block would not run"
    for example in examples:
        lines_before = "\n" * text.count("\n", 0, example.start(1))  # tracebacks then show the page's lines
        exec(compile(lines_before + example[1], str(page), "exec"), namespace)


def test_docstrings():
    names = ["functional", *(f"nn.{module.name}" for module in pkgutil.iter_modules(qkernels.nn.__path__))]
    results = [
        doctest.testmod(import_module(f"qkernels.{name}"), extraglobs={"torch": torch}) for name in names
    ]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)


def test_reference_page_names_every_layer_and_tool():
    assert not [name for name in qkernels.nn.__all__ if f"`{name}" not in PAGES[ROOT / "docs" / "layers.md"]]
