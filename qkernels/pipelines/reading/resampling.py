"""Trilinear resampling, smoothed first where the new voxels are larger. It repeats bit for bit."""

from collections.abc import Sequence

import numpy as np

_LONGEST = 4096  # an axis's weights start as a square matrix


def resampled(
    voxels: np.ndarray, sources: np.ndarray, shape: Sequence[int], background: float | None
) -> np.ndarray:
    """`sources` is the affine from new indices to old."""
    if np.allclose(sources, sources.round(), rtol=0, atol=1e-4):  # headers hold only float32
        sources = sources.round()
    steps = sources[:3, :3]
    if np.count_nonzero(np.abs(steps) > 1e-6) != 3 or max(voxels.shape) > _LONGEST:
        return _sampled(voxels, sources, shape, background)

    # Where the grids are parallel, the same sums go axis by axis, and only those that are needed.
    partners = np.abs(steps).argmax(1)
    for axis in np.argsort(voxels.strides)[::-1]:
        line = np.array([[steps[axis, partners[axis]], 0, sources[axis, 3]], [0, 1, 0], [0, 0, 1]])
        edge, outside = voxels.shape[axis], None if background is None else 0.0
        weights = _sampled(np.eye(edge, dtype=np.float32), line, (shape[partners[axis]], edge), outside)
        voxels = _mixed(voxels.swapaxes(0, axis), weights, background or 0.0).swapaxes(0, axis)
    return np.ascontiguousarray(voxels.transpose(np.argsort(partners)))


def _sampled(
    values: np.ndarray, sources: np.ndarray, shape: Sequence[int], background: float | None
) -> np.ndarray:
    from scipy import ndimage

    widths = ((np.linalg.norm(sources[:-1, :-1], axis=1) - 1) / 2).clip(0, values.shape)
    smooth = ndimage.gaussian_filter(values, widths, output=np.float32, mode="nearest", truncate=3)
    mode = "nearest" if background is None else "grid-constant"
    return ndimage.affine_transform(
        smooth, sources, output_shape=tuple(shape), order=1, mode=mode, cval=background or 0.0
    )


def _mixed(planes: np.ndarray, weights: np.ndarray, background: float) -> np.ndarray:
    """`weights @ planes`, where each row of weights is a short band. What it lacks of 1 is background."""
    result = np.empty((len(weights), *planes.shape[1:]), np.float32)
    for n, row in enumerate(weights):
        used = row.nonzero()[0]
        band = slice(used[0], used[-1] + 1) if len(used) else slice(0)
        result[n] = np.einsum("k,kij->ij", row[band], planes[band]) + background * (1 - row.sum())
    return result
