"""The examples in the README, the docs and the docstrings run."""

import doctest
import pkgutil
import re
import shlex
import sys
from contextlib import nullcontext, redirect_stdout
from glob import glob
from importlib import import_module
from pathlib import Path

import pytest
import torch

import qkernels
from qkernels.cli import main

from .pipelines.files import needs_extra, write_set

ROOT = Path(__file__).parent.parent
PAGES = {
    page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```|^ {4,}([^\n]+)", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|&&|-m|=\S+) *\bqkernels +([^&\n]+)", re.MULTILINE)
# Appended to a command, whose own options are still parsed.
BRIEFLY = {
    "demo": "--epochs 1",
    "train": "--epochs 1 --size 4",
    "compare": "--epochs 1 --size 4 --runs 1",
    "cae train": "--epochs 1",
}


def examples(text):
    """In order: `("python", code)` and `("qkernels", arguments)`."""
    for block in BLOCK.finditer(text):
        language, fenced, indented = block.groups()
        if language == "python":
            lines_before = "\n" * text.count("\n", 0, block.start(2))  # tracebacks then show the page's lines
            yield "python", lines_before + fenced
        elif language != "text":  # which is output
            yield from (("qkernels", line) for line in COMMAND.findall(fenced or indented))


def run_command(line):
    """As a shell would, with its patterns, `> file` and comments."""
    words, output = shlex.split(line, comments=True), None
    if ">" in words:
        *words, _, output = words
    words = [name for word in words for name in (sorted(glob(word)) if "*" in word else [word])]
    words += next((more for name, more in BRIEFLY.items() if f"{line} ".startswith(f"{name} ")), "").split()
    with open(output, "w") if output else nullcontext(sys.stdout) as file, redirect_stdout(file):
        assert main(words) == 0, line


def furnish(folder, patch):
    """The files that the examples name, generated and tiny. What other tests cover at a cost is left out."""
    needs_extra()
    for module in ("nibabel", "nilearn", "onnxruntime"):
        pytest.importorskip(module, reason="needs the medical extra")
    from .pipelines.retrieval import phantoms

    phantoms.write_sheet(
        folder / "scans.csv", range(24), lambda n: ("train", "val", "test")[(n > 15) + (n > 17)]
    )
    for number, name in enumerate(["new.nii.gz", "new/a.nii.gz", "new/b.nii.gz", "raw/new.nii.gz"], 24):
        phantoms.write(folder / name, phantoms.phantom(number)[0])
    (root := folder / ".medmnist").mkdir()
    for name, size in [("vesselmnist3d", 28), ("vesselmnist3d", 4), ("adrenalmnist3d", 4)]:
        write_set(root, name, size, (4, 2, 2))
    patch.setenv("HOME", str(folder))
    patch.setattr("qkernels.pipelines.medmnist_files._download", lambda *what: pytest.fail(f"no {what}"))
    patch.setattr("qkernels.pipelines.cae.alignment.prepared", lambda scan, *_: scan)
    patch.setattr("qkernels.pipelines.cae.views.alignment", lambda *_: b"")
    patch.setattr("qkernels.pipelines.cae.alignment.template", lambda *_: None)
    patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.mark.filterwarnings("ignore:qkernels.convert swapped")
@pytest.mark.parametrize(
    "page", [p for p, text in PAGES.items() if any(examples(text))], ids=lambda p: p.name
)
def test_page(page, tmp_path, monkeypatch):
    """A page's `python` blocks and `qkernels` command lines run in order, in one namespace and one folder."""
    (folder := tmp_path / "scans, é (1)").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr("qkernels.pipelines.demo._EDGE", 4)
    torch.manual_seed(0)
    namespace = {"__name__": "example"}
    for kind, example in examples(PAGES[page]):
        needs_files = (
            "qkernels.pipelines" in example if kind == "python" else example[:4] not in ("demo", "info")
        )
        if needs_files and not (folder / "scans.csv").exists():
            furnish(folder, monkeypatch)
        if kind == "python":
            exec(compile(example, str(page), "exec"), namespace)
        else:
            run_command(example)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_passed_over(page):
    text = PAGES[page]
    assert set(re.findall(r"```(\w+)", text)) <= {"python", "sh", "text", "cpp"}
    assert text.count("```python") == sum(kind == "python" for kind, _ in examples(text)), "one is indented"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_the_prose_exist_with_their_options(page, capsys):
    for command, rest in re.findall(r"`qkernels ((?:cae )?[a-z]+)\b([^`]*)`", PAGES[page]):
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), "--help"])
        assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_docstrings():
    names = ["functional", *(f"nn.{module.name}" for module in pkgutil.iter_modules(qkernels.nn.__path__))]
    results = [
        doctest.testmod(import_module(f"qkernels.{name}"), extraglobs={"torch": torch}) for name in names
    ]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)


def test_reference_page_names_every_layer_and_tool():
    assert not [name for name in qkernels.nn.__all__ if f"`{name}" not in PAGES[ROOT / "docs" / "layers.md"]]
