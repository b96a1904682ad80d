"""`cae prepare`: scans in, prepared scans and pictures of their alignment out."""

from pathlib import Path

from .. import progress
from ..errors import PipelineError
from ..reading import scans
from ..reading.scan_formats import Unusable
from ..storage import folders
from . import alignment, outputs, views


def prepare(
    paths: outputs.Paths, out: str | Path, voxel: int = 2, n4: bool = True, overwrite: bool = False
) -> list[outputs.Written]:
    """Writes each scan under its own name in `out`, beside a PNG of its alignment."""
    if voxel not in (1, 2):
        raise PipelineError(f"the voxel size is {voxel!r}, but it must be 1 or 2 (mm)")

    def write(source: Path, target: Path, picture: Path) -> None:
        try:
            scan = alignment.prepared(scans.read(source), voxel, n4)
        except Unusable as error:
            raise PipelineError(f"{source}: {error}") from None
        drawn = views.alignment(scan.voxels, alignment.template(voxel), target.name)
        scans.write(scan, target)
        folders.write_whole(picture, drawn)
        progress.say(f"Prepared {target}; check it in {picture}")

    return outputs.write_each(paths, out, write, "Preparing scans", overwrite, beside=[".png"])
