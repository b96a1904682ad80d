"""Tells a scan that is not stripped, aligned and scaled as the training scans were.

Only the outline and the overall brightness count. Disease removes tissue or changes it inside the outline,
so no anatomy is compared, and half of the brain may be missing.
"""

import base64
import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import ndimage

from ..errors import PipelineError

_CELLS = 48  # along the longest axis: 4 mm on either of `prepare`'s grids
_TISSUE = 0.25  # of a scan's typical brightness: over noise and CSF, under grey matter
_MARGIN = 0.08  # of the usual brain's radius: 6 mm
_MOST_OUTSIDE = 0.01
_LEAST_RIM = 0.25
_BRIGHTNESS_FACTOR = 2.0
_WAY_OUT = "run it through `qkernels cae prepare` first"


def peak(brain: np.ndarray) -> float:
    """The intensity that `prepare` scales to 255, from a brain's voxels."""
    return float(np.percentile(brain, 99.9))


def _measure(volume: np.ndarray) -> tuple[np.ndarray, float]:
    """Which coarse cells hold tissue, and the peak intensity."""
    volume = np.asarray(volume, np.float32)
    edge = math.ceil(max(volume.shape) / _CELLS)
    padded = np.pad(volume, [(0, -size % edge) for size in volume.shape])
    cells = padded.reshape([n for size in padded.shape for n in (size // edge, edge)]).mean((1, 3, 5))
    positive = cells[cells > 0]
    if not positive.size:
        return cells > 0, 0.0
    # Noise in the background shifts a median, and a bright lesion a maximum; neither shifts this much.
    threshold = _TISSUE * np.median(positive[positive >= positive.mean()])
    return cells > threshold, peak(volume[volume > threshold])


def learn(volumes: Iterable[np.ndarray]) -> dict[str, Any]:
    """What `Guard` needs to know of the training scans, as JSON. A minority of bad ones does not move it."""
    votes, peaks = np.zeros(()), []
    for volume in volumes:
        tissue, brightest = _measure(volume)
        votes = votes + tissue
        peaks.append(brightest)
    outline = ndimage.binary_fill_holes(2 * votes >= len(peaks))
    if not outline.any():
        raise PipelineError(
            "the training scans have no tissue in a common place: run them through `qkernels cae prepare`"
        )
    return {
        "cells": list(outline.shape),
        "outline": base64.b64encode(zlib.compress(np.packbits(outline).tobytes())).decode(),
        "peak": float(np.median(peaks)),
    }


class Guard:
    """Takes `(D, H, W)` volumes on the training scans' grid, in their files' units."""

    def __init__(self, learnt: dict[str, Any]) -> None:
        bits = np.frombuffer(zlib.decompress(base64.b64decode(learnt["outline"])), np.uint8)
        outline = np.unpackbits(bits, count=math.prod(learnt["cells"])).reshape(learnt["cells"]).astype(bool)
        radius = (3 * outline.sum() / (4 * math.pi)) ** (1 / 3)
        margin = max(_MARGIN * radius, 1.5)
        self._outside = ndimage.distance_transform_edt(~outline) > margin
        self._rim = outline & (ndimage.distance_transform_edt(np.pad(outline, 1))[1:-1, 1:-1, 1:-1] <= margin)
        self._peak = learnt["peak"]

    def measures(self, volume: np.ndarray) -> tuple[float, float, float]:
        """The share of tissue outside the outline, the share of its rim that is filled, and the brightness."""
        tissue, brightest = _measure(volume)
        outside = tissue[self._outside].sum() / max(tissue.sum(), 1)
        return float(outside), float(tissue[self._rim].mean()), brightest / self._peak

    def check(self, volume: np.ndarray, name: object) -> None:
        outside, rim, brightness = self.measures(volume)
        if outside > _MOST_OUTSIDE:
            fault = (
                f"is not stripped and aligned as the training scans were ({outside:.1%} of its tissue lies "
                f"well outside their outline, and {_MOST_OUTSIDE:.0%} may)"
            )
        elif rim < _LEAST_RIM:
            fault = (
                f"is not aligned as the training scans were (it reaches {rim:.0%} of their outline, "
                f"and must reach {_LEAST_RIM:.0%})"
            )
        elif not 1 / _BRIGHTNESS_FACTOR <= brightness <= _BRIGHTNESS_FACTOR:
            fault = (
                f"is not scaled as the training scans were (its intensities peak at {brightness * self._peak:.4g}"
                f", and theirs at {self._peak:.4g})"
            )
        else:
            return
        raise PipelineError(f"{name} {fault}: {_WAY_OUT}")


def check_all(learnt: dict[str, Any], volumes: Iterable[np.ndarray], names: Iterable[object]) -> None:
    """Raises one error that lists every scan that fails."""
    guard, faults = Guard(learnt), []
    for volume, name in zip(volumes, names, strict=True):
        try:
            guard.check(volume, name)
        except PipelineError as error:
            faults.append(str(error))
    if faults:
        raise PipelineError("\n".join(["some scans are not like the other training scans:", *faults]))
