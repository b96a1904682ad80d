"""The paper's figures, as PNG bytes: slices of inputs and their reconstructions, and line profiles."""

from collections.abc import Iterator, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import ndimage

from ..reports.lettering import literal_text
from ..reports.plots import png
from .views import show

# For each scan's title, its versions by name, the input first: `(D, H, W)` in RAS order, scaled to 0..1.
Cases = Mapping[str, Mapping[str, np.ndarray]]

_PLANES = {"coronal": 1, "axial": 2, "sagittal": 0}
# The paper's three regions lie in one coronal plane, at these heights in MNI millimetres.
_FRONT, _HEIGHTS = -16, {"lateral ventricles": 22, "Sylvian fissures": 6, "hippocampi": -20}


def _landmarks(volume: np.ndarray, affine: np.ndarray) -> tuple[list[int], dict[str, int]]:
    """A voxel that the slices pass through, and each line's height. Outside MNI space, the brain's centre."""
    points = [np.linalg.solve(affine, [0, _FRONT, height, 1])[:3].round() for height in _HEIGHTS.values()]
    centre = np.array(ndimage.center_of_mass(volume.clip(min=0))).round().astype(int)
    if all((np.abs(point - centre) < np.array(volume.shape) / 4).all() for point in points):
        heights = {f"level of the {name}": int(p[2]) for name, p in zip(_HEIGHTS, points, strict=True)}
        return points[0].astype(int).tolist(), heights
    steps = {"upper line": 1, "middle line": 0, "lower line": -1}
    top = volume.shape[2] - 1
    return centre.tolist(), {name: min(max(centre[2] + n * top // 8, 0), top) for name, n in steps.items()}


def _panels(cases: Cases, width: float, height: float) -> tuple[Figure, Iterator]:
    figure = Figure((width, height * len(cases)), layout="constrained")
    parts = figure.subfigures(len(cases), squeeze=False)[:, 0]
    for part, title in zip(parts, cases, strict=True):
        part.suptitle(title)
    return figure, zip(parts, cases.values(), strict=True)


def _show(axes: Axes, volume: np.ndarray, axis: int, place: int, affine: np.ndarray) -> None:
    across, up = np.delete(np.linalg.norm(affine[:3, :3], axis=0), axis)
    show(axes, volume.take(place, axis), 1, up / across)


@literal_text
def slices(cases: Cases, affine: np.ndarray) -> bytes:
    """A column for each version, under its name and the size of its code."""
    columns = len(next(iter(cases.values())))
    figure, panels = _panels(cases, 2.1 * columns, 7.0)
    for part, versions in panels:
        centre, _ = _landmarks(next(iter(versions.values())), affine)
        grid = part.subplots(len(_PLANES), columns, squeeze=False)
        for row, (plane, axis) in zip(grid, _PLANES.items(), strict=True):
            for axes, volume in zip(row, versions.values(), strict=True):
                _show(axes, volume, axis, centre[axis], affine)
            row[0].set_ylabel(plane)
        for axes, name in zip(grid[0], versions, strict=True):
            axes.set_title(name if len(name) <= 28 else f"…{name[-27:]}", fontsize="small")
    return png(figure)


@literal_text
def profiles(cases: Cases, affine: np.ndarray) -> bytes:
    """Intensity along three left-to-right lines of one coronal slice."""
    figure, panels = _panels(cases, 15, 3.6)
    for part, versions in panels:
        original = next(iter(versions.values()))
        (_, front, _), heights = _landmarks(original, affine)
        key, *graphs = part.subplots(1, 1 + len(heights))
        _show(key, original, 1, front, affine)
        for number, (axes, (name, height)) in enumerate(zip(graphs, heights.items(), strict=True), 1):
            key.axhline(height, color="yellow", linewidth=0.8)
            key.text(0, height + 0.5, str(number), color="yellow")
            rights = affine[0, 0] * np.arange(len(original)) + affine[0, 1:] @ [front, height, 1]
            lines = [axes.plot(rights, v[:, front, height], linewidth=1)[0] for v in versions.values()]
            lines[0].set(color="black", linewidth=1.8)
            axes.set(title=f"{number}: {name}", xlabel="Left to right (mm)", ylabel="Intensity")
        part.legend(lines, list(versions), loc="outside right center", fontsize="small")
    return png(figure)
