"""Tells a scan that is not a T1 brain, stripped, aligned and scaled as the training scans were.

Disease removes tissue or changes it inside the outline. So no test asks a scan to resemble the others
everywhere: each asks for a sign that a lesion does not give, and half of the brain may be missing.
"""

import base64
import math
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from ..errors import PipelineError

PREPARED_PEAK = 255
_CELLS = 48  # along the longest axis: 4 mm on either of `prepare`'s grids
_TISSUE = 0.25  # of a scan's typical brightness: over noise and CSF, under grey matter
_MARGIN = 0.08  # of the usual brain's radius: 6 mm
_LEVELS = 32  # of the stored mean, which keeps it to a few kilobytes
_TURN, _SHIFT = 12, 2  # degrees, and cells
_FLAT = 0.95  # of the peak; a mask is all above it, and a brain hardly at all
_LEAST_DETAIL = 0.02  # the mean's average step between cells, over its brightness: a third of a brain's
_LEAST_SHARED = 0.1  # of the mean's edges; a scan that shares fewer has its likeness scaled down

_MOST_OUTSIDE = 0.015
_LEAST_RIM = 0.15
_MOST_FLAT = 0.5
_MOST_GAIN = 0.08
_LEAST_LIKENESS = 0.15
_BRIGHTNESS_FACTOR = 1.5


class Measures(NamedTuple):
    outside: float  # the share of its tissue that lies beyond the margin round the usual outline
    rim: float  # the share that it fills of the same margin inside the outline
    flat: float  # the share of its tissue that is at its peak
    gain: float  # how much better its edges agree with the mean's when that is shifted or turned
    likeness: float  # how well they agree inside the rim: 0 for no detail, and below for another contrast
    brightness: float  # its peak over the usual one


def peak(brain: np.ndarray) -> float:
    """The intensity that `prepare` scales to `PREPARED_PEAK`, from a brain's voxels."""
    return float(np.percentile(brain, 99.9))


def _cells(volume: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Coarse cells' means over the peak, with 0 where there is no tissue; that peak; and `Measures.flat`."""
    volume = np.asarray(volume, np.float32)
    edge = math.ceil(max(volume.shape) / _CELLS)
    padded = np.pad(volume, [(0, -size % edge) for size in volume.shape])
    cells = padded.reshape([n for size in padded.shape for n in (size // edge, edge)]).mean((1, 3, 5))
    positive = np.sort(cells[cells > 0])
    if not positive.size:
        return np.zeros_like(cells), 0.0, 0.0
    # Noise in the background shifts a plain median, and a bright lesion a maximum; neither shifts this much.
    totals = positive.cumsum(dtype=float)
    threshold = _TISSUE * positive[totals.searchsorted(totals[-1] / 2)]
    brightest = peak(tissue := volume[volume > threshold])
    flat = float(np.mean(tissue > _FLAT * brightest))
    return np.where(cells > threshold, cells / brightest, 0), brightest, flat


def _edges(cells: np.ndarray) -> np.ndarray:
    """`(3, *cells.shape)`: the step to the next cell along each axis."""
    return np.stack([np.diff(cells, axis=axis, append=np.float32(0)) for axis in range(3)])


def _within(region: np.ndarray) -> np.ndarray:
    """Which of the `_edges` join two cells of the region."""
    return region & (_edges(region.astype(np.float32)) == 0)


def _agreement(first: np.ndarray, second: np.ndarray, least: float = 0) -> float:
    """From -1 to 1: whether two images' edges run the same way, where both have one.

    Each counts as the weaker of the two, so a lesion's own edges and those that it erases count for little.
    """
    shared = np.minimum(np.abs(first), np.abs(second))
    return float(np.copysign(shared, first * second).sum() / max(shared.sum(), least, 1e-9))


def _near_one(ratio: float) -> bool:
    return 1 / _BRIGHTNESS_FACTOR <= ratio <= _BRIGHTNESS_FACTOR


def learn(volumes: Iterable[np.ndarray]) -> dict[str, Any]:
    """What `Guard` needs to know of the training scans, as JSON. A minority of bad ones does not move it."""
    votes, total, peaks = np.zeros(()), np.zeros(()), []
    for volume in volumes:
        cells, brightest, _ = _cells(volume)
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


def _has_detail(mean: np.ndarray, inner: np.ndarray) -> bool:
    """Whether the scans have edges in common. What a few leave in their mean by chance is not symmetric."""
    (box,) = ndimage.find_objects((mean > 0).astype(np.uint8))
    mean, within = mean[box], _within(inner[box])
    own, mirrored = _edges(mean)[within], _edges(mean[::-1])[within]
    strong = np.abs(own).sum() > _LEAST_DETAIL * own.size * mean[mean > 0].mean()
    return bool(strong) and _agreement(own, mirrored) > 0.5


class Guard:
    """Takes `(D, H, W)` volumes on the training scans' grid, in their files' units."""

    def __init__(self, learnt: dict[str, Any]) -> None:
        try:
            stored = np.frombuffer(zlib.decompress(base64.b64decode(learnt["mean"])), np.uint8)
        except zlib.error as error:
            raise ValueError(f"its guard cannot be unpacked: {error}") from error
        self._peak, mean = learnt["peak"], stored.reshape(learnt["cells"]) / np.float32(_LEVELS)
        outline = mean > 0
        radius = (3 * outline.sum() / (4 * math.pi)) ** (1 / 3)
        margin = max(_MARGIN * radius, 1.5)
        self._outside = ndimage.distance_transform_edt(~outline) > margin
        self._inner = ndimage.distance_transform_edt(np.pad(outline, 1))[1:-1, 1:-1, 1:-1] > margin
        self._rim = outline & ~self._inner
        planes, axes = ((0, 1), (0, 2), (1, 2)), np.eye(3)
        turned = [ndimage.rotate(mean, a, p, reshape=False, order=1) for p in planes for a in (-_TURN, _TURN)]
        shifted = [ndimage.shift(mean, step * axis, order=0) for axis in axes for step in (-_SHIFT, _SHIFT)]
        self._edges, *self._moved = map(_edges, [mean, *turned, *shifted])
        # A scan may be flat, or unlike the mean, if the training scans were: they may be shapes or phantoms.
        self._shaded = np.quantile(mean[outline], 0.9) < _FLAT - 1 / _LEVELS
        self._detailed = _has_detail(mean, self._inner)

    def measures(self, volume: np.ndarray) -> Measures:
        cells, brightest, flat = _cells(volume)
        tissue, edges = cells > 0, _edges(cells)
        outside = tissue[self._outside].sum() / max(tissue.sum(), 1)
        places = np.flatnonzero(edges)
        own = edges.take(places)
        still, *moved = (_agreement(own, mean.take(places)) for mean in (self._edges, *self._moved))
        # Where a lesion leaves no likeness at all, a move that lessens the unlikeness shows nothing.
        gain = max(moved) - max(still, 0)
        inner = _within(self._inner & tissue)
        usual = self._edges[inner]
        likeness = _agreement(edges[inner], usual, _LEAST_SHARED * np.abs(usual).sum())
        rim = tissue[self._rim].mean()
        return Measures(float(outside), float(rim), flat, gain, likeness, brightest / self._peak)

    def fault(self, volume: np.ndarray) -> str:
        """Worded to follow the scan's name; empty if it passes."""
        outside, rim, flat, gain, likeness, brightness = self.measures(volume)
        if outside > _MOST_OUTSIDE:
            found = f"{outside:.1%} of its tissue lies well outside their outline; {_MOST_OUTSIDE:.1%} may"
        elif rim < _LEAST_RIM:
            found = f"it reaches {rim:.0%} of their outline, and must reach {_LEAST_RIM:.0%}"
        elif self._shaded and flat > _MOST_FLAT:
            return f"is a mask or is clipped, and no T1 scan ({flat:.0%} of its tissue has one intensity)"
        elif gain > _MOST_GAIN:
            found = "it fits them far better when shifted or turned"
        elif self._detailed and likeness < _LEAST_LIKENESS:
            return (
                "lacks the training scans' T1 contrast, as a mask or a T2 scan does (its edges agree with "
                f"theirs by {likeness:.2f}, and must by {_LEAST_LIKENESS})"
            )
        elif not _near_one(brightness):
            found = f"its intensities peak at {brightness * self._peak:.4g}, and theirs at {self._peak:.4g}"
        else:
            return ""
        return f"is not stripped, aligned and scaled as the training scans were ({found})"

    def check(self, volume: np.ndarray, name: object) -> None:
        if fault := self.fault(volume):
            way = "run the T1 scan through `qkernels cae prepare` first"
            if not _near_one(PREPARED_PEAK / self._peak):  # what `prepare` writes would be refused in turn
                way += (
                    f", and multiply that by {self._peak / PREPARED_PEAK:.3g} for the training scans' units"
                )
            raise PipelineError(f"{name}: {fault}: {way}")
