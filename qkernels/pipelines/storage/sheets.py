"""Spreadsheets in and out: the CSV that lists scans, and the CSV that every command prints."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import StringIO
from os.path import expanduser, lexists
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from unicodedata import normalize

from ..errors import PipelineError

_SEPARATORS = (",", ";", "\t")
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
# A joined file's byte-order mark, the marks that come with pasted text, and DOS's end of file.
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u202a\u202c\x1a"
_SUBJECT = re.compile(r"(subject|participant|patient)[ _-]?(id)?")
_BIDS_NAME = re.compile(r"sub-[A-Za-z0-9]+(?=_)")
_FORMULA = re.compile(r"[\t\r\n]|\s*(?![+-]\d+(\.\d+)?\Z)[=+@-]")
_QUOTED = ";\t\r\n"


class Row(NamedTuple):
    path: Path  # absolute
    typed: str  # the path as the sheet has it
    columns: dict[str, str]  # every other cell as text, by its header in lower case
    place: str  # for messages: "row 7"
    label: str | None = None  # None if no label was asked for
    subject: str = ""
    fault: str = ""  # why the cells cannot be trusted; `splits.split` reports it
    lone: bool = False  # without a subject it is tied to no other scan, as in a run that release 0.2.0 began

    def lacks_subject(self) -> bool:
        """Whether it has a cell for the subject, and that is empty."""
        return not (self.subject or self.lone) and any(map(_SUBJECT.fullmatch, self.columns))

    def named_subject(self) -> str:
        """The `sub-01` of a BIDS file name, or else empty."""
        named = None if self.lone else _BIDS_NAME.match(self.path.name)
        return named[0] if named else ""


def column_name(text: str) -> str:
    """A header, or a user's name for one, as `Row.columns` spells it."""
    return normalize("NFC", " ".join(_trimmed(text).split()).lower())


def _trimmed(cell: str) -> str:
    return cell.strip().strip(_INVISIBLE).strip()


def read(path: str | Path, label: str | None = None) -> list[Row]:
    """The rows under the first one with a `path` cell. The scans themselves are not opened."""
    import webencodings

    path = Path(expanduser(path)).absolute()
    if not path.is_file():
        raise PipelineError(f"{path} is not a file: give a CSV with a `path` column")
    text, _ = webencodings.decode(path.read_bytes(), "utf-8")  # or as its byte-order mark says
    if "\0" in text:
        raise PipelineError(f"{path} is not plain text: save the sheet as CSV UTF-8")
    lines = StringIO(text, newline="").readlines()
    start, separator, header = _header(path, lines)

    def check_spelling(cells: Iterable[str], number: int) -> None:
        """Legacy encodings cannot be told apart, but they agree on ASCII."""
        if undecoded and (cell := next((cell for cell in cells if not cell.isascii()), None)):
            raise PipelineError(
                f"{path} is not in the encoding UTF-8, so {cell!r} in row {number} could be in any "
                "alphabet: save the sheet as CSV UTF-8"
            )

    undecoded = _UNDECODED in text
    check_spelling(header, start)
    subjects = sorted(
        (name for name in header if _SUBJECT.fullmatch(name)), key=lambda name: name != "subject"
    )
    label = None if label is None else column_name(label)
    for name in ("path", "split", *subjects[:1], label):
        if name and header.count(name) > 1:
            raise PipelineError(f"{path} has {header.count(name)} columns named {name!r}: rename all but one")
    if label is not None and (label in ("", "path") or label not in header):
        others = ", ".join(name for name in header if name not in ("", "path")) or "there is none"
        raise PipelineError(
            f"{path} has no label column {label!r}: give --label one of its columns ({others})"
        )
    subject = next((name for name in subjects if name != label), "")
    names = [
        name if header.index(name) == n or not name else f"{name} {n + 1}" for n, name in enumerate(header)
    ]

    named_width = max(n for n, name in enumerate(names, 1) if name)

    rows, reader = [], csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    number = start
    try:
        for number, cells in enumerate(reader, start + 1):
            if any(cells := list(map(_trimmed, cells))):
                padded = cells + [""] * len(names)
                columns = {name: cell for name, cell in zip(names, padded, strict=False) if name}
                used = ("path", "split", subject, label) if label else columns
                check_spelling((columns.get(name, "") for name in used), number)
                typed = columns.pop("path")
                columns = {name: normalize("NFC", cell) for name, cell in columns.items()}
                scan = _located(typed, path.parent)
                fault = _path_fault(typed, scan)
                if len(cells) > len(names) and any(cells[named_width:]):
                    fault = f"has more cells than the header: put quotes round any that holds {separator!r}"
                known = columns[label] if label else None, columns.get(subject, ""), fault
                rows.append(Row(scan, typed, columns, f"row {number}", *known))
    except csv.Error as error:
        raise PipelineError(f"{path}, row {number + 1}, has a stray quote ({error}): remove it") from error
    if not rows:
        raise PipelineError(f"{path} has no rows under its header: list one scan a row")
    return rows


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of the header's last line, the separator that gives it the most cells, and those cells."""
    found = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            headers = ([column_name(cell) for cell in cells] for cells in reader)
            if header := next((names for names in headers if "path" in names), None):
                found.append((reader.line_num, separator, header))
    if not found:
        also = "is not in the encoding UTF-8, and " * any(_UNDECODED in line for line in lines)
        raise PipelineError(
            f"{path} {also}has no row with a `path` cell: name the scans' column so, and save the sheet as "
            "CSV UTF-8, with commas, semicolons or tabs"
        )
    return min(found, key=lambda candidate: (candidate[0], -len(candidate[2])))


def _located(typed: str, folder: Path) -> Path:
    """macOS stores an accent apart from its letter (NFD), while a keyboard joins them (NFC)."""
    if lexists(folder / typed):
        return folder / typed
    for part in Path(expanduser(typed.replace("\\", "/"))).parts:
        spellings = [folder / name for name in (part, normalize("NFC", part), normalize("NFD", part))]
        folder = next(filter(lexists, spellings), spellings[0])
    return folder


def _path_fault(typed: str, located: Path) -> str:
    if not typed:
        return "has no path: fill it in, or delete the row"
    if PureWindowsPath(typed).is_absolute() and not Path(typed).is_absolute() and not lexists(located):
        return f"{typed} is a path on a Windows machine: make it relative to the CSV"
    return ""


def csv_line(cells: Iterable[object]) -> str:
    """One row, with its newline. Text that a spreadsheet would run gets a leading apostrophe."""
    text = StringIO()
    texts = (str(cell) if isinstance(cell, Path) else cell for cell in cells)
    safe = [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in texts]
    # The writer quotes cells with any character of the terminator, and spreadsheets may split at these.
    csv.writer(text, lineterminator=_QUOTED).writerow(safe)
    return text.getvalue().removesuffix(_QUOTED) + "\n"


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    return "".join(map(csv_line, [header, *rows]))
