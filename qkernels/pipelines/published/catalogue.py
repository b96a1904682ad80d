"""The 3D sets of MedMNIST v2 (Yang et al., Scientific Data 10, 41, 2023)."""

from typing import NamedTuple

from ..errors import PipelineError


class Entry(NamedTuple):
    classes: tuple[str, ...]
    mirror_safe: bool  # known to have no label that depends on a side


_ORGANS = (
    *("liver", "kidney-right", "kidney-left", "femur-right", "femur-left", "bladder"),
    *("heart", "lung-right", "lung-left", "spleen", "pancreas"),
)
_FRACTURES = ("buckle rib fracture", "nondisplaced rib fracture", "displaced rib fracture")

SETS = {
    "adrenalmnist3d": Entry(("normal", "hyperplasia"), True),
    "fracturemnist3d": Entry(_FRACTURES, True),
    "nodulemnist3d": Entry(("benign", "malignant"), True),
    "organmnist3d": Entry(_ORGANS, False),
    "synapsemnist3d": Entry(("inhibitory synapse", "excitatory synapse"), True),
    "vesselmnist3d": Entry(("vessel", "aneurysm"), True),
}
PUBLISHED_SIZES = (28, 64)
DEFAULT_ROOT = "~/.medmnist"  # where the medmnist package keeps its files


def look_up(name: str) -> Entry:
    if name not in SETS:
        raise PipelineError(f"{name!r} is not a MedMNIST3D set: use one of {', '.join(SETS)}")
    return SETS[name]
