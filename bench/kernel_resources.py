"""Prints what the compiler made of the Triton kernels for each benchmark shape. Needs no GPU.

python -m bench.kernel_resources [--card A100|L4|H100] [--dtype bfloat16] [NAME…]
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter

import torch
import triton

from qkernels.backends.gpu import cards
from qkernels.backends.gpu.kernel_plan import STAGES, dot_precision
from qkernels.backends.gpu.tuned import forms

from .gpu_cases import ROWS
from .harness import layouts
from .table import markdown


def resources(kernel):
    """Registers and spilled bytes from the binary; load widths and the matrix instruction from its PTX."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ptx = kernel.asm["ptx"]
    widths = Counter(
        int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+|\d+)", ptx)
    )
    widths.update(
        int(count or 1) * int(bits) // 8
        for count, bits in re.findall(r"ld\.global\S*?(?:\.v(\d))?\.b(\d+)", ptx)
    )
    return {
        "Registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "Spilled, B": int(re.search(r"STACK:(\d+)", usage)[1]),
        "Shared, KiB": kernel.metadata.shared // 1024,
        "Loads (bytes: count)": dict(widths.most_common()),
        "Matrix instruction": " ".join(
            sorted({f"{a} {b}" for a, b in re.findall(r"(wgmma|mma)\S*?\.(m\d+n\d+k\d+)", ptx)})
        ),
    }


def main_kernels(problem, card):
    """(stage, compiled kernel, tile) for every tile that can be chosen."""
    for stage in STAGES:
        for plan in forms(problem, stage, dot_precision(problem), only_triton=True).values():
            lowered = plan.lower_dense(stage, card)
            launch = lowered.first if stage == "weight_grad" else lowered.second
            yield stage, launch.compile(card.capability), launch.spec.tile


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the shapes whose names start so")
    parser.add_argument("--card", choices=["A100", "L4", "H100"], default="H100")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    args = parser.parse_args()
    cases = dict.fromkeys(case for row in ROWS.values() for case, _ in row)
    rows = [
        {"Call": f"{case}{layout}", "Pass": stage, "Tile": tile, **resources(kernel)}
        for case in cases
        if case.name.startswith(tuple(args.names) or "")
        for layout, last in layouts(case).items()
        for stage, kernel, tile in main_kernels(
            case.problem(getattr(torch, args.dtype), "cuda", last), getattr(cards, args.card)
        )
    ]
    print(markdown(rows))


if __name__ == "__main__":
    main()
