"""Divides rows into training, validation and test, with no scan or subject on two sides."""

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from ..errors import PipelineError
from ..reading import preparation, scan_formats, scans
from ..storage import sheets
from ..storage.sheets import Row

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split(rows: Sequence[Row], seed: int = 0) -> dict[str, list[Row]]:
    """The rows of "train", "val" and "test"; only the last can be empty.

    The `split` column decides. Without one the split is seeded and stratified; without validation rows,
    those are drawn likewise from training. If any row is bad, the scans are read too, to list every fault.
    """
    images = _images([row.path for row in rows])
    given = [SPELLINGS.get(row.columns.get("split", "").lower(), "") for row in rows]
    if faults := [*_cell_faults(rows, given), *_leaks(rows, images, given)]:
        whole = [row for row in rows if not row.fault]
        faults += preparation.faults([row.path for row in whole], scans.read, [row.place for row in whole])
        order = {row.place: n for n, row in enumerate(rows)}
        raise preparation.refusal(sorted(faults, key=lambda fault: order.get(fault.partition(": ")[0], 0)))
    sides = dict(enumerate(given))
    if "val" not in given:
        free = [n for n, side in sides.items() if side != "test"]
        shares = {"train": 0.85, "val": 0.15} if any(given) else SHARES
        sides |= _drawn(rows, _groups(rows, images, free), shares, seed)
    result = {name: [row for n, row in enumerate(rows) if sides[n] == name] for name in SHARES}
    if faults := list(_absences(rows, result, drawn=not any(given))):
        raise PipelineError(faults[0] + (f" (and {len(faults) - 1} more like it)" if faults[1:] else ""))
    return result


def as_csv(parts: dict[str, list[Row]]) -> str:
    """Which scan went where."""
    cells = ([row.typed, row.label, row.subject, side] for side, rows in parts.items() for row in rows)
    return sheets.as_csv(["path", "label", "subject", "split"], cells)


def repeats(parts: dict[str, list[Row]], digests: Sequence[str]) -> list[str]:
    """Faults, if one image is on two sides in files that differ, as `a.nii` and `a.nii.gz` do.

    `digests` are of the prepared volumes, in the order of `parts`. The test split's may be missing.
    Every repeat is listed then, since a split that is drawn again would part others.
    """
    firsts: dict[str, tuple[str, Row]] = {}
    faults, leak = [], False
    placed = ((side, row) for side, rows in parts.items() for row in rows)
    for digest, (side, row) in zip(digests, placed, strict=False):
        other, first = firsts.setdefault(digest, (side, row))
        leak |= side != other
        if first is not row:
            faults.append(
                f"{row.place}: {row.typed}, in {side}: is the same image as {first.typed} ({first.place}), "
                f"in {other}: keep one of them"
            )
    return faults if leak else []


def _images(paths: Sequence[Path]) -> list[Hashable]:
    """Equal for two paths to one image, be it through a link, a copy, or the other file of a pair."""
    contents = {path: _voxel_files(path) for path in paths}
    sizes = {files: sum(file.stat().st_size for file in files) for files in contents.values()}
    shared = Counter(sizes.values())
    keys = {files: _digests(files) if size and shared[size] > 1 else files for files, size in sizes.items()}
    return [keys[contents[path]] or Path(os.path.realpath(path)) for path in paths]


def _voxel_files(path: Path) -> tuple[Path, ...]:
    """Empty if they cannot be opened, which the reader will report."""
    try:
        if path.is_dir():
            files = sorted(filter(scan_formats.is_dicom, path.iterdir()))
        else:
            files = scan_formats.files(path)[-1:]
        files = [file.resolve(strict=True) for file in files]
    except (OSError, RuntimeError, ValueError):
        return ()
    return tuple(file for file in files if file.is_file() and os.access(file, os.R_OK))


def _digests(files: Sequence[Path]) -> frozenset[bytes]:
    digests = set()
    for file in files:
        with file.open("rb") as stream:
            digests.add(hashlib.file_digest(stream, "sha256").digest())
    return frozenset(digests)


def _cell_faults(rows: Sequence[Row], given: Sequence[str]) -> Iterator[str]:
    has_splits = any(row.columns.get("split") for row in rows)
    labels = Counter(row.label for row in rows if row.label)
    usual = {label.casefold(): label for label, _ in reversed(labels.most_common())}
    for row, side in zip(rows, given, strict=True):
        if row.fault:
            yield f"{row.place}: {row.fault}"
            continue
        where = f"{row.place}: {row.typed}"
        if row.label == "":
            yield f"{where}: has no label: fill it in, or delete the row"
        if row.label and row.label != (other := usual[row.label.casefold()]):
            yield f"{where}: has label {row.label!r} where others have {other!r}: spell each class one way"
        if has_splits and not side:
            yield f"{where}: has split {row.columns.get('split', '')!r}, but it must be train, val or test"


def _leaks(rows: Sequence[Row], images: Sequence[Hashable], given: Sequence[str]) -> Iterator[str]:
    by_image: dict[Hashable, int] = {}
    by_subject: dict[str, int] = {}
    for n, row in enumerate(rows):
        if row.fault:
            continue
        first = by_image.setdefault(images[n], n)
        same = f"{row.place}: {row.typed}: is the same file as {rows[first].typed} ({rows[first].place})"
        if given[n] and given[first] and given[n] != given[first]:
            yield f"{same}, but in {given[n]} and not {given[first]}: keep each scan in one split"
        elif row.label and rows[first].label and row.label != rows[first].label:
            yield f"{same}, but labelled {row.label!r} and not {rows[first].label!r}: keep one of them"
        if row.subject and given[n]:
            first = by_subject.setdefault(row.subject.casefold(), n)
            if given[n] != given[first]:
                yield (
                    f"{row.place}: subject {row.subject!r} is in {given[n]}, and also in {given[first]} "
                    f"({rows[first].place}): keep each subject in one split"
                )


def _groups(rows: Sequence[Row], images: Sequence[Hashable], free: Sequence[int]) -> list[list[int]]:
    """The rows that a shared subject or image ties together, whatever the sheet's order."""
    from scipy.cluster.hierarchy import DisjointSet

    tied = DisjointSet(free)
    firsts: dict[Hashable, int] = {}
    for n in free:
        for key in filter(None, (images[n], rows[n].subject.casefold())):
            tied.merge(n, firsts.setdefault(key, n))
    return sorted(map(sorted, tied.subsets()), key=lambda group: min(str(rows[n].path) for n in group))


def _drawn(
    rows: Sequence[Row], groups: list[list[int]], shares: dict[str, float], seed: int
) -> dict[int, str]:
    """Deals out each class, the rarest first, always to the side that is furthest from its share."""
    random.Random(seed).shuffle(groups)
    holding = defaultdict(list)
    for group in groups:
        for label in {rows[n].label for n in group}:
            holding[label].append(group)
    sides: dict[int, str] = {}
    dealt: Counter[tuple[str, str | None]] = Counter()
    for label in sorted(holding, key=lambda label: (len(holding[label]), label or "")):
        for group in holding[label]:
            if group[0] not in sides:
                side = min(shares, key=lambda side: dealt[side, label] / shares[side])
                sides |= dict.fromkeys(group, side)
                dealt.update((side, rows[n].label) for n in group)
    return sides


def _absences(rows: Sequence[Row], result: dict[str, list[Row]], drawn: bool) -> Iterator[str]:
    """A class that a split lacks could not be learnt, or would have no AUC."""
    present = {
        name: {row.label for row in part} for name, part in result.items() if part or drawn or name != "test"
    }
    for label, count in Counter(row.label for row in rows).items():
        if lacking := [name for name, labels in present.items() if label not in labels]:
            what = "the data" if label is None else f"class {label!r}"
            way = "add scans, from at least three subjects" if drawn else "add scans, or change the splits"
            hint = "" if label is None else "; a label must be a category, not a measurement"
            subjects = sorted({row.subject for row in rows if row.label == label} - {""})
            whose = f" (subjects: {', '.join(subjects)})" if drawn and 0 < len(subjects) < 3 else ""
            yield (
                f"{what} has {count} scan{'s' * (count > 1)}{whose} and none in {' or '.join(lacking)}, "
                f"but each split needs one: {way}{hint * (count < 3)}"
            )
