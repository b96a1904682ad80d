"""Whole networks on a GPU against stock: the Q-CNN's step, and the autoencoder's encoding and step."""

from functools import partial
from itertools import product
from typing import NamedTuple

import torch

import qkernels
from qkernels.pipelines.training.graphs import EAGER_CALLS, Replayed
from tests.gpu.blocks import as_close_as_stock

from . import cae_rivals, qcnn_rivals
from .gpu_speed import Sides, peak_bytes
from .harness import measure
from .table import markdown

QCNN_STEP, CAE_ENCODE, CAE_STEP = "qcnn-step", "cae-encode", "cae-step"


class Heat(NamedTuple):
    """Our network against one stock form, in each layout and compiled. Heats compile side by side."""

    name: str
    form: str
    folded: bool  # the stock network borrows our algebra: the converter's fold, or the unpooling's
    shape: tuple[int, ...]
    depth: int = 5

    def __str__(self):
        return f"{self.name} against {self.form}{' folded' * self.folded}"


def heats(rehearse=False):
    """Each with the dtype of its autocast."""
    if rehearse:
        small = [Heat(name, "stock", name == CAE_STEP, (1, 1, 4, 4, 4), 2) for name in (CAE_ENCODE, CAE_STEP)]
        return [(heat, None) for heat in (Heat(QCNN_STEP, "dense", True, (2, 1, 8, 8, 8)), *small)]
    forms, scan = product(("dense", "grouped", "separate"), (False, True)), (1, 1, *cae_rivals.FULL_SIZE)
    return [
        *((Heat(QCNN_STEP, *form, (32, 1, 64, 64, 64)), torch.bfloat16) for form in forms),
        (Heat(CAE_ENCODE, "stock", False, scan), None),
        *((Heat(CAE_STEP, "stock", folded, scan), None) for folded in (False, True)),
    ]


def _replayed(step, device):
    """As the trainer replays its step."""
    replayed = partial(Replayed(lambda _: step()), torch.zeros(1, device=device))
    for _ in range(EAGER_CALLS + 1):
        replayed()
    return replayed


class ModelContest(Sides):
    """Has the steps of `Contest`."""

    def __init__(self, heat, autocast, device="cuda", compiled=False):
        self.heat, self.autocast, self.device = heat, autocast, device
        self.volumes = torch.rand(heat.shape, device=device)
        torch.backends.cudnn.benchmark = True
        ours, stock = self._networks(compiled, dropout=0.2)
        self.ours, self.stock = ({name: self._call(m) for name, m in side.items()} for side in (ours, stock))

    def _networks(self, compiled, dropout):
        heat = self.heat
        if heat.name == QCNN_STEP:
            ours, stock = qcnn_rivals.networks(heat.shape[2], dropout, self.device, compiled, [heat.form])
        else:
            ours, stock = cae_rivals.networks(self.device, heat.depth)
            if heat.name == CAE_ENCODE:
                ours, stock = ({name: m.encoder for name, m in side.items()} for side in (ours, stock))
            stock = cae_rivals.with_compiled(stock) if compiled else stock
        return ours, {name: model for name, model in stock.items() if ("folded" in name) == heat.folded}

    def _call(self, model):
        if self.heat.name == CAE_ENCODE:
            return qcnn_rivals.inference(model, self.volumes)
        rivals = qcnn_rivals if self.heat.name == QCNN_STEP else cae_rivals
        return rivals.training_step(model, self.volumes, self.autocast)

    def compile_ours(self):
        """Deterministic mode times nothing, so the GPU may be busy."""
        backend = "triton" if self.device == "cuda" else "torch"
        torch.backends.cudnn.deterministic = True
        try:
            with qkernels.use_backend(backend):
                self.ours["ours"]()
        finally:
            torch.backends.cudnn.deterministic = False

    def verify(self):
        as_close_as_stock(self._networks(False, dropout=0.0)[0]["ours"], self.volumes, self.autocast)

    def measure(self):
        sides = self.ours, self.stock
        peaks = {name: peak_bytes(call, self.device) for side in sides for name, call in side.items()}
        if self.heat.name == QCNN_STEP and self.device == "cuda":
            sides = ({name: _replayed(call, self.device) for name, call in side.items()} for side in sides)
        result = measure(self.heat.name, 0, *sides, self.device)
        result.notes = peaks
        return result


def model_table(results):
    """For each call, a row against every stock form, and one against those that are not folded."""
    rows = []
    for name, borrowing in product(dict.fromkeys(r.name for r in results), (True, False)):
        every = [r for r in results if r.name == name]
        chosen = [r for r in every if borrowing or "folded" not in r.rival]
        if not chosen or (not borrowing and chosen == every):
            continue
        best = min(chosen, key=lambda r: r.times[r.rival])
        ours, leanest = (
            best.notes["ours"],
            min(n for r in chosen for who, n in r.notes.items() if who != "ours"),
        )
        rows.append(
            {
                "Call": name if borrowing else f"{name}, against unfolded forms",
                "Ours, ms": f"{best.times['ours'] * 1e3:.3f}",
                "Stock, ms": f"{best.times[best.rival] * 1e3:.3f}",
                "Fastest stock form": best.rival,
                "Ratio": f"{best.ratio:.2f}×",
                "Peak MiB: ours / leanest stock": f"{ours / 2**20:.1f} / {leanest / 2**20:.1f}",
                "Share": f"{ours / leanest:.2f}" if leanest else "",
            }
        )
    return markdown(rows)
