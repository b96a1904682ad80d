"""Pictures of an alignment, of a search and of an index's map, as PNG bytes."""

import textwrap
from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..reports.lettering import literal_text
from ..reports.plots import png

_PLANES = ("Sagittal, front on the right", "Coronal, left on the left", "Axial, left on the left")
_GREY = (0.8, 0.8, 0.8, 1.0)  # for a missing value
_PALETTE = [*colormaps["tab10"](range(7)), *colormaps["tab10"]([8, 9]), *colormaps["tab20b"](range(0, 20, 4))]
_MOST_POINTS = 50_000


def _short(text: str, width: int = 28) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width - 1]}…"


def show(axes: Axes, image: np.ndarray, white: float = 255, aspect: float = 1) -> None:
    """A slice of a volume in RAS order, so the subject's left is on the left."""
    axes.imshow(image.T, cmap="gray", origin="lower", vmin=0, vmax=white, aspect=aspect)
    axes.set(xticks=[], yticks=[])


@literal_text
def alignment(volume: np.ndarray, template: np.ndarray, name: str) -> bytes:
    """Five slices in each plane, under the template's outline."""
    figure = Figure((11, 7.4), layout="constrained")
    figure.suptitle(f"{_short(name, 70)}: the brain should follow the template's red outline")
    for axis, row in enumerate(figure.subplots(3, 5)):
        row[0].set_ylabel(_PLANES[axis], fontsize="small")
        for axes, share in zip(row, (0.25, 0.4, 0.52, 0.62, 0.75), strict=True):
            place = int(share * volume.shape[axis])
            show(axes, volume.take(place, axis))
            axes.contour(template.take(place, axis).T, [0.2], colors="red", linewidths=0.6)
    return png(figure)


@literal_text
def neighbours(slices: Sequence[Sequence[np.ndarray]], captions: Sequence[Sequence[str]]) -> bytes:
    """A column of three slices for each scan, the query first, under the lines of its caption."""
    width = min(len(slices), 11)
    bands = -(-len(slices) // width)
    figure = Figure((1.9 * width, 6.6 * bands), layout="constrained")
    panels = figure.subplots(3 * bands, width, squeeze=False)
    for axes in panels.flat:
        axes.set_axis_off()
    for number, (images, (name, *lines)) in enumerate(zip(slices, captions, strict=True)):
        band, place = divmod(number, width)
        column = panels[3 * band : 3 * band + 3, place]
        title = [*textwrap.wrap(_short(name, 80), 26, max_lines=3, placeholder="…"), *map(_short, lines[:6])]
        column[0].set_title("\n".join(title), fontsize="x-small")
        for axes, image in zip(column, images, strict=True):
            show(axes, image)
    return png(figure)


def _by_category(axes: Axes, places: np.ndarray, cells: Sequence[str], size: float) -> None:
    counts = Counter(filter(None, cells))
    shown = sorted((cell for cell, _ in counts.most_common(len(_PALETTE))), key=lambda c: (len(c), c))
    colours = dict(zip(shown, _PALETTE, strict=False))
    rest = np.array([cell not in colours for cell in cells])
    axes.scatter(places[:, 0], places[:, 1], s=size, c=[colours.get(cell, _GREY) for cell in cells])
    keys = [(_short(cell), colour) for cell, colour in colours.items()]
    keys += [("others" if len(counts) > len(shown) else "missing", _GREY)] * bool(rest.any())
    handles = [axes.scatter([], [], color=colour) for _, colour in keys]
    axes.legend(handles, [text for text, _ in keys], loc="upper left", bbox_to_anchor=(1, 1))


@literal_text
def code_map(
    places: np.ndarray, shares: Sequence[float], values: np.ndarray | Sequence[str], column: str
) -> bytes:
    """`places` is `(N, 2)`. An array of `values` holds numbers, with NaN for none; a list, categories."""
    figure = Figure((7.5, 6), layout="constrained")
    axes = figure.subplots()
    drawn = np.random.default_rng(0).permutation(len(places))[:_MOST_POINTS]
    size = float(np.clip(5000 / len(drawn), 1, 30))
    if isinstance(values, np.ndarray):
        colours = colormaps["viridis"].with_extremes(bad=_GREY)
        x, y = places[drawn].T
        points = axes.scatter(x, y, s=size, c=values[drawn], cmap=colours, plotnonfinite=True)
        figure.colorbar(points, label=_short(column))
    else:
        _by_category(axes, places[drawn], [values[n] for n in drawn], size)
    count = f"{len(drawn):,} of " * (len(drawn) < len(places)) + f"{len(places):,} scans"
    first, second = (f"Component {n} ({share:.1%} of the variance)" for n, share in enumerate(shares, 1))
    axes.set(xlabel=first, ylabel=second, title=f"{count}, by {_short(column)}")
    return png(figure)
