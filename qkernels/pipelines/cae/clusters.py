"""`cae map`: an index's codes in clusters, and on a plane."""

from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

from ..errors import PipelineError
from . import columns, index_folder, outputs, views

_TRIED = range(2, 9)
_SAMPLE = 5000  # a silhouette compares every pair


class Point(NamedTuple):
    path: str
    cluster: int  # from 1, the largest first
    x: float
    y: float
    columns: dict[str, str]


class CodeMap(NamedTuple):
    points: list[Point]
    silhouette: float  # from -1 to 1; near 0, the clusters are arbitrary cuts through one cloud


def _clustered(codes: np.ndarray, clusters: int | None, seed: int) -> tuple[np.ndarray, float]:
    """k-means, fitted to a sample. Without a number of clusters, the best silhouette chooses."""
    sample = codes[np.random.default_rng(seed).permutation(len(codes))[:_SAMPLE]]
    most = len(np.unique(sample, axis=0)) - 1
    if most < 2:
        raise PipelineError("a map needs at least 3 different scans: add some with `qkernels cae index`")
    if clusters is not None and not 2 <= clusters <= most:
        raise PipelineError(f"{clusters} clusters cannot be made of these scans: ask for 2 to {most}")
    counts = [clusters] if clusters else [count for count in _TRIED if count <= most]
    fits = [KMeans(count, n_init=4, random_state=seed).fit(sample) for count in counts]
    scores = [float(silhouette_score(sample, fit.labels_)) for fit in fits]
    labels = fits[np.argmax(scores)].predict(codes)
    by_size = np.argsort(-np.bincount(labels), kind="stable")
    return np.argsort(by_size)[labels] + 1, max(scores)


def code_map(
    archive: str | Path,
    picture: str | Path | None = None,
    colour: str | None = None,
    clusters: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> CodeMap:
    """The plane is the first two principal components'. `colour` is a column, or else the cluster."""
    folder = Path(expanduser(archive))
    index_folder.check(folder)
    write = None if picture is None else outputs.picture_writer(picture, overwrite)
    with index_folder.opened(folder) as database:
        entries = list(database.entries())
    known = dict.fromkeys(name for entry in entries for name in entry.columns)
    colour = columns.named(colour, [*known, "cluster"]) if colour else None

    codes = np.array([entry.code for entry in entries])
    labels, silhouette = _clustered(codes, clusters, seed)
    if codes.shape[1] < 2:
        raise PipelineError("the codes have one number, but a map needs two: train a shallower model")
    plane = PCA(2, random_state=seed)
    places = plane.fit_transform(codes)
    if write:
        if colour and colour in known:
            values = columns.values(colour, [entry.columns.get(colour, "") for entry in entries])
        else:
            values = list(map(str, labels))
        write(views.code_map(places, plane.explained_variance_ratio_, values, colour or "cluster"))
    rows = zip(entries, labels.tolist(), places.tolist(), strict=True)
    return CodeMap([Point(e.path, label, x, y, e.columns) for e, label, (x, y) in rows], silhouette)
