"""Builds the C++ kernels with ninja. Everything else about the package is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

SOURCES = Path(__file__).resolve().parent / "csrc"
PYTHON_HEADERS = Path(sysconfig.get_path("include"))
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall"]
X86_SETS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mfma"]}


def find_compiler() -> list[str] | None:
    """$CXX, or else the first usual name on the path."""
    if chosen := shlex.split(os.environ.get("CXX", "")):
        return chosen if shutil.which(chosen[0]) else None
    names = [] if sys.platform == "win32" else ["c++", "g++", "clang++"]  # the sources need POSIX
    return next(([name] for name in names if shutil.which(name)), None)


def objects(compiler: list[str]) -> list[tuple[str, str, list[str]]]:
    """Each object's name, source and own flags, in link order.

    Of an inline function that several objects hold, the linker keeps the first. The wider instruction sets
    come last, so that their copies never run on behalf of a narrower one.
    """
    import pybind11

    target = subprocess.run([*compiler, "-dumpmachine"], check=True, capture_output=True, text=True).stdout
    sets = {"baseline": [], **(X86_SETS if target.startswith(("x86_64", "amd64")) else {})}
    headers = pybind11.get_include(), PYTHON_HEADERS
    return [
        ("module", "module.cpp", [f"-isystem{folder}" for folder in headers]),
        *[(name, f"{name}.cpp", []) for name in ("geometry", "memory", "threads")],
        *[(name, "kernels.cpp", [f"-DQK_SET={name}", *flags]) for name, flags in sets.items()],
    ]


def ninja_file(compiler: list[str]) -> str:
    def command(*words: str) -> str:
        return shlex.join([*compiler, *FLAGS, *words]).replace("$", "$$")

    compile_flags, link_flags = (shlex.split(os.environ.get(name, "")) for name in ("CXXFLAGS", "LDFLAGS"))
    link_flags += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    listed = objects(compiler)
    lines = [
        "rule compile\n  command = $run -MMD -MF $out.d -o $out\n  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {command('-shared', *link_flags)} $in -o $out",
        f"build module.so: link {' '.join(f'{name}.o' for name, _, _ in listed)}",
    ]
    for name, source, flags in listed:
        run = command(*flags, *compile_flags, "-c", str(SOURCES / source))
        lines.append(f"build {name}.o: compile\n  run = {run}")
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        import ninja

        assert COMPILER
        if not (PYTHON_HEADERS / "Python.h").exists():
            raise CompileError(
                f"the C++ kernels need Python's headers, and {PYTHON_HEADERS} has no Python.h: install them "
                "(python3-dev or python3-devel), or set CXX=none to do without the kernels"
            )
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(extension.name))
        for needed in (folder, target.parent):
            needed.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(COMPILER))
        subprocess.run([shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "-C", folder], check=True)
        shutil.copy(folder / "module.so", target)


class FreshBuild(build_py):
    def run(self) -> None:
        # pip builds inside the checkout, and would install the modules that an earlier version left there.
        shutil.rmtree(Path(self.build_lib) / "qkernels", ignore_errors=True)
        super().run()


COMPILER = find_compiler()
if not COMPILER:
    print("qkernels: no C++ compiler was found, so CPU calls will use plain PyTorch", file=sys.stderr)

setup(
    ext_modules=[Extension("_qkernels_cpu", sources=[])] if COMPILER else [],
    cmdclass={"build_ext": NinjaBuild, "build_py": FreshBuild},
)
