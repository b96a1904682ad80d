"""The `qkernels` command. PyTorch loads only once a command runs, so help and usage errors are instant."""

import errno
import os
import sys
from collections.abc import Sequence
from io import TextIOWrapper

from ..pipelines.errors import INSTALL_EXTRA, PipelineError
from .parser import build_parser

_EXTRA_MODULES = (
    *("filelock", "matplotlib", "rich", "safetensors", "scipy", "sklearn"),
    *("deepbet", "nibabel", "nilearn", "SimpleITK", "webencodings", "onnx", "onnxscript"),
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(argv)
    if isinstance(sys.stdout, TextIOWrapper):  # a name that the locale cannot spell must not end the command
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        return 141
    except KeyboardInterrupt:
        print(f"qkernels {options.command}: interrupted", file=sys.stderr)
        return 130
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRA_MODULES:
            raise
        fault = f"{package} is not installed: {INSTALL_EXTRA}"
    except (PipelineError, OSError) as error:
        fault = str(error)
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            file = error.filename or "a file"
            fault = f"{file} cannot be written ({error.strerror}): free some space, and repeat the command"
    else:
        return 0
    print(f"qkernels {options.command}: error: {fault}", file=sys.stderr)
    return 1
