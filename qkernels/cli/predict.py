"""The commands that put a trained classifier to use."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from ..pipelines.errors import PipelineError
from .options import path


def predict(options: Namespace) -> None:
    """Classify scans with a trained run, and print the classes and probabilities as CSV."""
    from ..pipelines import progress
    from ..pipelines.predict import Predictor
    from ..pipelines.storage import sheets

    predictor = Predictor(options.folder, options.device)
    sys.stdout.write(sheets.csv_line(["path", "prediction", *(f"p_{name}" for name in predictor.classes)]))
    lost = 0
    for typed, result in zip(options.scans, predictor.each(options.scans), strict=True):
        if result.error:
            lost += 1
            progress.say(result.error)
        else:
            rounded = (f"{probability:.8g}" for probability in result.probabilities.values())
            print(sheets.csv_line([typed, result.label, *rounded]), end="", flush=True)
    if lost:
        raise PipelineError(f"no row for {lost} of {len(options.scans)} scans, for the reasons above")


def export(options: Namespace) -> None:
    """Write a trained classifier as an ONNX file."""
    from ..pipelines import progress
    from ..pipelines.export import export

    export(options.folder, options.file, options.overwrite)
    progress.say(f"Wrote {options.file}")


def add_commands(command: Callable[[Callable[..., None]], ArgumentParser]) -> None:
    run = "the --out folder of a finished training"
    add = command(predict).add_argument
    add("folder", type=path, metavar="RUN", help=run)
    add("scans", nargs="+", metavar="SCAN", help="a scan's file, a DICOM folder, or an .npy array")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")

    add = command(export).add_argument
    add("folder", type=path, metavar="RUN", help=run)
    add("file", type=path, metavar="FILE", help="the file to write, such as model.onnx")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
