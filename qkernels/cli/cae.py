"""The `cae` commands. Each imports its own pipeline, and its docstring is its help."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace, _SubParsersAction
from collections.abc import Callable, Iterable, Sequence

from ..pipelines.errors import PipelineError
from . import cae_training
from .options import path, whole_number


def _report(errors: Iterable[str | None], total: int, lacking: str) -> None:
    """Comes after the good scans' results, which a bad one never loses."""
    from ..pipelines import progress

    if found := list(filter(None, errors)):
        for error in found:
            progress.say(error)
        raise PipelineError(f"no {lacking} for {len(found)} of {total} scans, for the reasons above")


def _print_scans(header: Sequence[str], rows: Sequence[tuple[Sequence[object], dict[str, str]]]) -> None:
    """Each row's own cells, and then its spreadsheet's."""
    from ..pipelines.storage import sheets

    names = list(dict.fromkeys(name for _, columns in rows for name in columns))
    sys.stdout.write(sheets.csv_line([*header, *(f"Sheet {n}" if n in header else n for n in names)]))
    sys.stdout.writelines(sheets.csv_line([*own, *(more.get(n, "") for n in names)]) for own, more in rows)


def prepare(options: Namespace) -> None:
    """Strip, bias-correct, align and scale T1 scans, and draw each one's alignment."""
    from ..pipelines.cae.prepare import prepare

    results = prepare(options.scans, options.out, options.voxel, options.n4, options.overwrite)
    _report((result.error for result in results), len(results), "output")


def encode(options: Namespace) -> None:
    """Print the codes of prepared scans as CSV."""
    from ..pipelines.cae.encode import encodings
    from ..pipelines.cae.trained import Autoencoder
    from ..pipelines.storage import sheets

    coder, errors = Autoencoder(options.folder, options.device), []
    sys.stdout.write(sheets.csv_line(["path", *(f"z{n}" for n in range(coder.code_size))]))
    for typed, (code, error) in zip(options.scans, encodings(coder, options.scans), strict=True):
        errors.append(error)
        if code is not None:
            print(sheets.csv_line([typed, *code]), end="", flush=True)
    _report(errors, len(errors), "code")


def reconstruct(options: Namespace) -> None:
    """Write what prepared scans become after encoding and decoding."""
    from ..pipelines import progress
    from ..pipelines.cae.encode import reconstruct

    results = reconstruct(options.folder, options.scans, options.out, options.device, options.overwrite)
    for result in results:
        if result.path:
            progress.say(f"Wrote {result.path}")
    _report((result.error for result in results), len(results), "output")


def index(options: Namespace) -> None:
    """Add a spreadsheet's scans to an index, new or old. Only scans that it lacks are encoded."""
    from ..pipelines import progress
    from ..pipelines.cae.index import index

    encoded, known, total, errors = index(options.folder, options.sheet, options.out, options.device)
    progress.say(f"Encoded {encoded} scans and knew {known} already; {options.out} now holds {total}")
    _report(errors, encoded + known + len(errors), "new entry")


def search(options: Namespace) -> None:
    """Print the indexed scans that are nearest to a prepared scan, as CSV."""
    from ..pipelines.cae.search import search

    matches = search(
        options.archive, options.scan, options.count, options.picture, options.overwrite, options.device
    )
    _print_scans(["path", "distance"], [([m.path, float(f"{m.distance:.7g}")], m.columns) for m in matches])


def code_map(options: Namespace) -> None:
    """Cluster an index's codes, draw them on a plane, and print each scan's cluster and place as CSV."""
    from ..pipelines import progress
    from ..pipelines.cae.clusters import code_map

    points, silhouette = code_map(
        options.archive, options.picture, options.colour, options.clusters, options.seed, options.overwrite
    )
    count = max(point.cluster for point in points)
    weak = ", so they are cuts through one cloud and not separate groups" * (silhouette < 0.25)
    progress.say(f"Drew {options.picture}. The {count} clusters have a silhouette of {silhouette:.2f}{weak}")
    rows = [([p.path, p.cluster, float(f"{p.x:.6g}"), float(f"{p.y:.6g}")], p.columns) for p in points]
    _print_scans(["path", "cluster", "x", "y"], rows)


def retrieval(options: Namespace) -> None:
    """Measure whether unseen scans resemble their neighbours, beside PCA and chance, and print it as CSV."""
    from ..pipelines.cae.retrieval import measure
    from ..pipelines.reports import tables

    scores = measure(
        options.folder, options.sheet, options.columns, options.count, options.split, options.device
    )
    sys.stdout.write(tables.as_csv([score._asdict() for score in scores]))


_ARGUMENTS: dict[str, dict] = {
    "folder": {"type": path, "metavar": "RUN", "help": "the --out folder of `cae train`"},
    "archive": {"type": path, "metavar": "INDEX", "help": "the --out folder of `cae index`"},
    "scans": {"nargs": "+", "metavar": "SCAN", "help": "a scan's file, or a DICOM folder"},
    "scan": {"metavar": "SCAN", "help": "the query"},
    "sheet": {"type": path, "metavar": "CSV", "help": "a spreadsheet with a `path` column"},
    "--out": {"type": path, "required": True, "metavar": "DIR", "help": "the folder to write"},
    "--overwrite": {"action": "store_true", "help": "replace earlier outputs (never an input)"},
    "--device": {"default": "cpu", "help": "cpu, cuda or cuda:N (default: cpu)"},
}


def add_to(subparsers: _SubParsersAction) -> None:
    about = "Compress brain scans with the 3D autoencoder, and search them by example."
    group = subparsers.add_parser("cae", help=about, description=f"{about} Not for clinical use.")
    leaves = group.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[..., None], *shared: str, name: str = "") -> ArgumentParser:
        name = name or run.__name__
        parser = leaves.add_parser(name, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run, command=f"cae {name}")
        for argument in shared:
            parser.add_argument(argument, **_ARGUMENTS[argument])
        return parser

    default = "(default: %(default)s)"
    count: dict = {"type": whole_number(1), "default": 5, "help": f"the number of neighbours {default}"}

    add = command(prepare, "scans", "--out", "--overwrite").add_argument
    add("--voxel", type=int, choices=(1, 2), default=2, help=f"in mm; 1 is the paper's grid {default}")
    add("--n4", action=BooleanOptionalAction, default=True, help="correct the bias field (default: yes)")

    cae_training.add_commands(command)
    command(encode, "folder", "scans", "--device")
    command(reconstruct, "folder", "scans", "--out", "--overwrite", "--device")
    command(index, "folder", "sheet", "--out", "--device")

    add = command(search, "archive", "scan", "--overwrite", "--device").add_argument
    add("-k", "--count", **count)
    add("--picture", type=path, metavar="PNG", help="draw the nearest scans beside the query")

    add = command(code_map, "archive", "--overwrite", name="map").add_argument
    add("--picture", type=path, default="map.png", metavar="PNG", help=f"the file to draw {default}")
    add("--colour", "--color", metavar="COLUMN", help="any column of the sheets (default: the cluster)")
    add("--clusters", type=whole_number(2), help="how many (default: the best of 2 to 8)")
    add("--seed", type=whole_number(0), default=0, help=f"the random seed {default}")

    add = command(retrieval, "folder", "sheet", "--device").add_argument
    add("--columns", nargs="+", metavar="COLUMN", help="what neighbours should share (default: age and sex)")
    add("-k", "--count", **count)
    add("--split", choices=("val", "test"), default="test", help=f"the queries; tune on val {default}")
