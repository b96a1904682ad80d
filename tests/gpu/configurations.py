"""One call for each tile that the rules can choose."""

from itertools import product

import torch

from qkernels.backends.gpu import tiles
from qkernels.backends.gpu.kernel_plan import STAGES

from ..shapes import Case

# Quaternion channels on both sides of every threshold in the rules; the paper's come first.
_WIDTHS = (12, 25, 51, 102, 64, 4, 8, 16, 32, 40, 136)


def configurations():
    """(case, channels_last, stage, tile), for 16-bit operands. Float32 takes the same tiles, shrunk."""
    found = {}
    windows = [{}, {"stride": 2}, {"kernel": 1, "padding": 0}]
    for kind, window, inputs, outputs, last in product(
        ("separable", "hamilton"), windows, _WIDTHS, _WIDTHS, (False, True)
    ):
        case = Case(f"{kind}-{inputs}-{outputs}", 1, 4 * inputs, 4 * outputs, (3, 8), product=kind, **window)
        problem = case.problem(torch.float16, "cpu", last)
        for stage in STAGES:
            for tile in tiles.candidates(problem, stage, "ieee"):
                # The forward pass and the input gradient share a kernel; folded, they are the same code.
                found.setdefault((stage == "weight_grad", tile), (case, last, stage, tile))
    return list(found.values())
