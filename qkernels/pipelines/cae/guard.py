"""Tells a scan that is not stripped, aligned and scaled as the training scans were.

Disease removes tissue or changes it inside the outline. So no test asks a scan to resemble the others:
each asks for a sign of misplacement that a lesion does not give, and half of the brain may be missing.
"""

import base64
import math
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from ..errors import PipelineError
from ..reading import preparation

PREPARED_PEAK = 255
_CELLS = 48  # along the longest axis: 4 mm on either of `prepare`'s grids
_TISSUE = 0.25  # of a scan's typical brightness: over noise and CSF, under grey matter
_MARGIN = 0.08  # of the usual brain's radius: 6 mm
_LEVELS = 32  # of the stored mean, which keeps it to a few kilobytes
_TURN = 15  # degrees
_MOST_OUTSIDE = 0.015
_LEAST_RIM = 0.15
_MOST_GAIN = 0.1
_BRIGHTNESS_FACTOR = 1.5


class Measures(NamedTuple):
    outside: float  # the share of its tissue that lies beyond the margin round the usual outline
    rim: float  # the share that it fills of the same margin inside the outline
    gain: float  # how much better it correlates with the mean when that is turned
    brightness: float  # its peak over the usual one


def peak(brain: np.ndarray) -> float:
    """The intensity that `prepare` scales to `PREPARED_PEAK`, from a brain's voxels."""
    return float(np.percentile(brain, 99.9))


def _cells(volume: np.ndarray) -> tuple[np.ndarray, float]:
    """The means of coarse cells over the peak intensity, with 0 where there is no tissue; and that peak."""
    volume = np.asarray(volume, np.float32)
    edge = math.ceil(max(volume.shape) / _CELLS)
    padded = np.pad(volume, [(0, -size % edge) for size in volume.shape])
    cells = padded.reshape([n for size in padded.shape for n in (size // edge, edge)]).mean((1, 3, 5))
    positive = np.sort(cells[cells > 0])
    if not positive.size:
        return np.zeros_like(cells), 0.0
    # Noise in the background shifts a plain median, and a bright lesion a maximum; neither shifts this much.
    totals = positive.cumsum(dtype=float)
    threshold = _TISSUE * positive[totals.searchsorted(totals[-1] / 2)]
    brightest = peak(volume[volume > threshold])
    return np.where(cells > threshold, cells / brightest, 0), brightest


def _near_one(ratio: float) -> bool:
    return 1 / _BRIGHTNESS_FACTOR <= ratio <= _BRIGHTNESS_FACTOR


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's, and 0 where it has no value."""
    varied = first.size > 1 and min(np.ptp(first), np.ptp(second)) > 0
    return float(np.corrcoef(first, second)[0, 1]) if varied else 0.0


def learn(volumes: Iterable[np.ndarray]) -> dict[str, Any]:
    """What `Guard` needs to know of the training scans, as JSON. A minority of bad ones does not move it."""
    votes, total, peaks = np.zeros(()), np.zeros(()), []
    for volume in volumes:
        cells, brightest = _cells(volume)
        votes, total = votes + (cells > 0), total + cells
        peaks.append(brightest)
    outline = ndimage.binary_fill_holes(2 * votes >= len(peaks))
    if not outline.any():
        raise PipelineError(
            "the training scans have no tissue in a common place: run them through `qkernels cae prepare`"
        )
    mean = (outline * np.rint(_LEVELS * total / len(peaks)).clip(1, _LEVELS)).astype(np.uint8)
    return {
        "peak": float(np.median(peaks)),
        "cells": list(mean.shape),
        "mean": base64.b64encode(zlib.compress(mean.tobytes(), 9)).decode(),
    }


class Guard:
    """Takes `(D, H, W)` volumes on the training scans' grid, in their files' units."""

    def __init__(self, learnt: dict[str, Any]) -> None:
        stored = np.frombuffer(zlib.decompress(base64.b64decode(learnt["mean"])), np.uint8)
        self._peak, self._mean = learnt["peak"], stored.reshape(learnt["cells"]).astype(np.float32)
        outline = self._mean > 0
        radius = (3 * outline.sum() / (4 * math.pi)) ** (1 / 3)
        margin = max(_MARGIN * radius, 1.5)
        self._outside = ndimage.distance_transform_edt(~outline) > margin
        self._rim = outline & (ndimage.distance_transform_edt(np.pad(outline, 1))[1:-1, 1:-1, 1:-1] <= margin)
        self._turned = [
            ndimage.rotate(self._mean, angle, plane, reshape=False, order=1)
            for plane in ((0, 1), (0, 2), (1, 2))
            for angle in (-_TURN, _TURN)
        ]

    def measures(self, volume: np.ndarray) -> Measures:
        cells, brightest = _cells(volume)
        tissue = cells > 0
        still, *turned = (correlation(cells[tissue], mean[tissue]) for mean in (self._mean, *self._turned))
        outside = tissue[self._outside].sum() / max(tissue.sum(), 1)
        rim = tissue[self._rim].mean()
        # Where a lesion leaves no likeness at all, a turn that lessens the unlikeness shows nothing.
        return Measures(float(outside), float(rim), max(turned) - max(still, 0), brightest / self._peak)

    def fault(self, volume: np.ndarray) -> str:
        """Worded to follow the scan's name; empty if it passes."""
        outside, rim, gain, brightness = self.measures(volume)
        if outside > _MOST_OUTSIDE:
            found = f"{outside:.1%} of its tissue lies well outside their outline; {_MOST_OUTSIDE:.1%} may"
        elif rim < _LEAST_RIM:
            found = f"it reaches {rim:.0%} of their outline, and must reach {_LEAST_RIM:.0%}"
        elif gain > _MOST_GAIN:
            found = f"it fits them far better when turned by {_TURN}°"
        elif not _near_one(brightness):
            found = f"its intensities peak at {brightness * self._peak:.4g}, and theirs at {self._peak:.4g}"
        else:
            return ""
        return f"is not stripped, aligned and scaled as the training scans were ({found})"

    def check(self, volume: np.ndarray, name: object) -> None:
        if fault := self.fault(volume):
            way = "run it through `qkernels cae prepare` first"
            if not _near_one(PREPARED_PEAK / self._peak):  # what `prepare` writes would be refused in turn
                way += (
                    f", and multiply that by {self._peak / PREPARED_PEAK:.3g} for the training scans' units"
                )
            raise PipelineError(f"{name}: {fault}: {way}")


def check_all(learnt: dict[str, Any], volumes: Iterable[np.ndarray], names: Iterable[object]) -> None:
    """Raises one error that lists every scan that fails."""
    guard, faults = Guard(learnt), []
    for volume, name in zip(volumes, names, strict=True):
        try:
            guard.check(volume, name)
        except PipelineError as error:
            faults.append(str(error))
    if faults:
        raise preparation.refusal(faults)
