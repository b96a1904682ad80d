"""Divides rows into training, validation and test, with no scan or subject on two sides."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from unicodedata import normalize

from ..errors import PipelineError
from ..reading import copies, preparation, scans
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
    images = copies.identities([row.path for row in rows])
    given = [SPELLINGS.get(row.columns.get("split", "").lower(), "") for row in rows]
    free = [] if "val" in given else [n for n, side in enumerate(given) if side != "test"]
    if faults := [*_cell_faults(rows, given), *_leaks(rows, images, given), *_untied(rows, free)]:
        whole = [row for row in rows if not row.fault]
        faults += preparation.faults([row.path for row in whole], scans.read, [row.place for row in whole])
        order = {row.place: n for n, row in enumerate(rows)}
        raise preparation.refusal(sorted(faults, key=lambda fault: order.get(fault.partition(": ")[0], 0)))
    sides = dict(enumerate(given))
    if free:
        shares = {"train": 0.85, "val": 0.15} if any(given) else SHARES
        sides |= _drawn(rows, _groups(rows, images, free), shares, seed)
    result = {name: [row for n, row in enumerate(rows) if sides[n] == name] for name in SHARES}
    _check_classes(rows, result, drawn=not any(given))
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


def subject_of(row: Row) -> str:
    """Equal for one person's rows: the subject's cell, or else a BIDS file name's. Empty if unknown."""
    return _meant(row.subject or row.named_subject())


def _meant(text: str) -> str:
    """Equal for cells that differ only as typists and programs make them: `F` and `f`, or `1` and `1.0`."""
    return re.sub(r"^([+-]?\d+)[.,]0+$", r"\1", " ".join(normalize("NFKC", text).casefold().split()))


def _cell_faults(rows: Sequence[Row], given: Sequence[str]) -> Iterator[str]:
    has_splits = any(row.columns.get("split") for row in rows)
    labels = Counter(row.label for row in rows if row.label)
    usual = {_meant(label): label for label, _ in reversed(labels.most_common())}
    for row, side in zip(rows, given, strict=True):
        if row.fault:
            yield f"{row.place}: {row.fault}"
            continue
        where = f"{row.place}: {row.typed}"
        if row.label == "":
            yield f"{where}: has no label: fill it in, or delete the row"
        if row.label and row.label != (other := usual[_meant(row.label)]):
            yield f"{where}: has label {row.label!r} where others have {other!r}: spell each class one way"
        if has_splits and not side:
            yield f"{where}: has split {row.columns.get('split', '')!r}, but it must be train, val or test"


def _leaks(rows: Sequence[Row], images: Sequence[Hashable], given: Sequence[str]) -> Iterator[str]:
    by_image: dict[Hashable, int] = {}
    by_subject: dict[tuple[str, str], int] = {}
    for n, row in enumerate(rows):
        if row.fault:
            continue
        first = by_image.setdefault(images[n], n)
        same = f"{row.place}: {row.typed}: is the same file as {rows[first].typed} ({rows[first].place})"
        if given[n] and given[first] and given[n] != given[first]:
            yield f"{same}, but in {given[n]} and not {given[first]}: keep each scan in one split"
        elif row.label and rows[first].label and row.label != rows[first].label:
            yield f"{same}, but labelled {row.label!r} and not {rows[first].label!r}: keep one of them"
        if (subject := row.subject or row.named_subject()) and given[n]:
            # Every BIDS study has a sub-01, so a file's name proves a leak only within one study's folder.
            study = "" if row.subject else str(row.path).partition(subject)[0]
            first = by_subject.setdefault((study, subject_of(row)), n)
            if given[n] != given[first]:
                yield (
                    f"{row.place}: subject {subject!r} is in {given[n]}, and also in {given[first]} "
                    f"({rows[first].place}): keep each subject in one split"
                )


def _untied(rows: Sequence[Row], free: Sequence[int]) -> Iterator[str]:
    """A merged cell is saved in its first row only. Its other rows would be drawn as strangers."""
    if any(row.subject for row in rows):
        for row in (rows[n] for n in free):
            if row.lacks_subject() and not row.fault:
                yield (
                    f"{row.place}: {row.typed}: has no subject, though other rows have: fill merged cells "
                    "down, and give an unknown subject a name of its own"
                )


def _groups(rows: Sequence[Row], images: Sequence[Hashable], free: Sequence[int]) -> list[list[int]]:
    """The rows that a shared subject or image ties together, whatever the sheet's order."""
    from scipy.cluster.hierarchy import DisjointSet

    tied = DisjointSet(free)
    firsts: dict[Hashable, int] = {}
    for n in free:
        for key in filter(None, (images[n], subject_of(rows[n]))):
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


def _check_classes(rows: Sequence[Row], result: dict[str, list[Row]], drawn: bool) -> None:
    """A class that a split lacks could not be learnt, or would have no AUC."""
    present = {
        name: {row.label for row in part} for name, part in result.items() if part or drawn or name != "test"
    }
    counts = Counter(row.label for row in rows)
    short = [label for label in counts if not all(label in labels for labels in present.values())]
    if not short:
        return
    label, count = short[0], counts[short[0]]
    lacking = " or ".join(name for name, labels in present.items() if label not in labels)
    what = "the data" if label is None else f"class {label!r}"
    way = "add scans, from at least three subjects" if drawn else "add scans, or change the splits"
    hint = "; a label must be a category, not a measurement" if label is not None and count < 3 else ""
    subjects = sorted({row.subject for row in rows if row.label == label} - {""})
    whose = f" (subjects: {', '.join(subjects)})" if drawn and 0 < len(subjects) < 3 else ""
    more = f" (and {len(short) - 1} more like it)" if short[1:] else ""
    raise PipelineError(
        f"{what} has {count} scan{'s' * (count > 1)}{whose} and none in {lacking}, "
        f"but each split needs one: {way}{hint}{more}"
    )
