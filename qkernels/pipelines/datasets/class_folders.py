"""Lists the scans of a folder that has one subfolder for each class."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from unicodedata import normalize

import numpy as np

from .. import progress
from ..errors import PipelineError
from ..reading import scan_formats, scans
from ..storage.sheets import Row
from . import splits

_BIDS_SUBJECT = re.compile(r"sub-[A-Za-z0-9]+")
_MASK = re.compile(r"(?<![a-z])(brainmask|mask|[ad]?seg|segmentation)s?(?![a-z])", re.IGNORECASE)


def read(root: Path) -> list[Row]:
    """`CLASS/SCAN` or `CLASS/SUBJECT/…/SCAN`. The splits' folders may lie above or below `CLASS`."""
    rows, suspects, others = [], [], list[Path]()
    found = _found(root, others)
    if _are_splits(root, [top.name for top in found]):
        groups = [(folder, top.name, paths) for top in found for folder, paths in _found(top, []).items()]
    else:
        groups = [(folder, "", paths) for folder, paths in found.items()]
    for folder, above, paths in groups:
        label = normalize("NFC", folder.name)
        withins = [path.relative_to(folder).parts for path in paths]
        below = not above and _are_splits(folder, {within[0] if within else "." for within in withins})
        for path, within in zip(paths, withins, strict=True):
            side = within[0] if below else above
            named = _BIDS_SUBJECT.search("/".join(within))
            # Splits made by hand may well reuse a folder's name for other people.
            subject = named[0] if named else within[0] if len(within) > 1 and not side else ""
            typed = path.relative_to(root).as_posix()
            rows.append(Row(path, typed, {"split": side}, f"class {label}", label, subject))
            if _MASK.search("/".join(within)):
                suspects.append(rows[-1])
    if not rows:
        raise PipelineError(f"{root} has no subfolders with scans: make one for each class, or give a CSV")
    if len(suspects) < len(rows) and (mask := next(filter(_is_mask, suspects), None)):
        raise PipelineError(
            f"{root} holds masks among its scans, such as {mask.typed}, and each would be trained on as a "
            "scan: move them away, or give a CSV"
        )
    if others:
        progress.say(f"Leaving out files in no scan format, such as {others[0]} ({len(others)} in all)")
    return rows


def _is_mask(row: Row) -> bool:
    """A name proves nothing: `seg` is also a kind of MRI sequence. A mask's voxels mostly repeat the last."""
    try:
        voxels = scans.read(row.path).voxels
    except PipelineError:  # it is reported with the other bad scans
        return False
    inside = voxels[1:] > voxels.min()
    return bool(2 * np.count_nonzero(inside & (voxels[1:] == voxels[:-1])) >= np.count_nonzero(inside))


def _found(parent: Path, others: list[Path]) -> dict[Path, list[Path]]:
    """The subfolders that hold scans, with those."""
    found = {}
    for folder in _subfolders(parent):
        if paths := list(_scans(folder, others)):
            found[folder] = paths
        else:
            progress.say(f"Leaving out {folder}, which holds no scan")
    return found


def _are_splits(parent: Path, names: Collection[str]) -> bool:
    """One such name among others can be a class, as in `test` and `control`."""
    strays = sorted(name for name in names if name.lower() not in splits.SPELLINGS)
    if strays and len(names) - len(strays) > 1:
        raise PipelineError(
            f"{parent} has folders named after the splits, and also scans in {strays[0]}: "
            "move that away or into a split, or give a CSV"
        )
    return not strays


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _subfolders(folder: Path) -> list[Path]:
    entries = _visible(folder)
    if loose := [path.name for path in entries if scan_formats.suffix(path) and not path.is_dir()]:
        raise PipelineError(
            f"{folder} holds scans with no class, such as {loose[0]}: move each into its class's "
            "subfolder, or give a CSV"
        )
    return [path for path in entries if path.is_dir()]


def _scans(folder: Path, others: list[Path]) -> Iterator[Path]:
    """Each scan once. Sidecars, notes and whatever else go to `others`."""
    entries = _visible(folder)
    named = [path for path in entries if scan_formats.suffix(path) and not path.is_dir()]
    parts = {file for path in named for file in scan_formats.files(path)}
    unnamed = [path for path in entries if path not in parts and not path.is_dir()]
    if any(map(scan_formats.is_dicom, unnamed)):
        yield folder
    else:
        others += unnamed
    for path in named:
        header = scan_formats.files(path)[0]
        if header == path or not header.exists():
            yield path
    for path in filter(Path.is_dir, entries):
        yield from _scans(path, others)
