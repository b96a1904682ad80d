"""A trained classifier as one ONNX file, which runs without qkernels or PyTorch."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import expanduser
from pathlib import Path

import torch

from .errors import PipelineError
from .predict import Predictor
from .storage import folders


def export(run: str | Path, path: str | Path, overwrite: bool = False) -> None:
    """Writes a graph from `volumes`, float32 `(N, 1, size, size, size)`, to `probabilities`, `(N, classes)`.

    Its metadata holds `classes` and `preprocessing`, as JSON.
    """
    import onnxscript  # noqa: F401  (PyTorch would report its absence only after tracing)

    path = Path(expanduser(path))
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise PipelineError(f"{path} must name a file that ends in .onnx, such as model.onnx")
    if path.exists() and not overwrite:
        raise PipelineError(f"{path} exists: choose another name, or pass --overwrite")
    predictor = Predictor(run)
    predictor.module.dtype = torch.float32  # many runtimes have no float64
    example = torch.ones(2, 1, *predictor.settings["shape"])
    with _quietly():
        program = torch.onnx.export(
            predictor.module,
            (example,),
            input_names=["volumes"],
            output_names=["probabilities"],
            dynamic_shapes=[{0: "N"}],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    facts = {"classes": predictor.classes, "preprocessing": predictor.settings}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in facts.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    folders.write_whole(path, program.model_proto.SerializeToString())


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of libraries that these models do not use."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logging.disable(level)
