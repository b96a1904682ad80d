"""The index folder, as `docs/retrieval.md` specifies it. Every later release must open what this writes."""

import hashlib
import json
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import run_folder
from ..errors import PipelineError
from ..storage import folders

FORMAT = folders.Format("qkernels-index", 1)
DESCRIPTION, MODEL, DATABASE = "index.json", "model", "scans.sqlite"
# The pictures have their own table, so that loading the codes does not read them.
_TABLES = """
CREATE TABLE IF NOT EXISTS scans (
    id INTEGER PRIMARY KEY,
    path TEXT NOT NULL UNIQUE,
    digest TEXT NOT NULL,
    columns TEXT NOT NULL,
    code BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS scans_by_digest ON scans (digest);
CREATE TABLE IF NOT EXISTS slices (digest TEXT PRIMARY KEY, pixels BLOB NOT NULL);
"""
_ENTRY = "SELECT id, path, digest, columns, code FROM scans"
_CODE = np.dtype("<f4")
_PATIENCE = 120  # seconds that a writer waits for a reader, and a reader for a writer


class Entry(NamedTuple):
    id: int | None  # None until it is stored
    path: str
    digest: str
    columns: dict[str, str]
    code: np.ndarray


def slices_of(volume: np.ndarray, scale: float) -> list[np.ndarray]:
    """The uint8 slice that pictures show of each plane. Just off the middle misses the brain's fissure."""
    images = (volume.take(int(0.54 * size), axis) for axis, size in enumerate(volume.shape))
    return [np.rint(255 * np.clip(image / scale, 0, 1)).astype(np.uint8) for image in images]


def fingerprint(run: Path) -> str:
    """Differs between runs that can give different codes."""
    description = run_folder.read_description(run)
    with run_folder.damage_named(run):
        settings = json.dumps([description["model"], description["preprocessing"]], sort_keys=True)
        return hashlib.sha256(settings.encode() + (run / run_folder.WEIGHTS).read_bytes()).hexdigest()


def check(folder: Path) -> None:
    """Refuses what is not a whole index with the model that made it."""
    if not (folder / DESCRIPTION).is_file():
        raise PipelineError(f"{folder} has no {DESCRIPTION}: give the --out folder of `qkernels cae index`")
    if fault := _model_fault(folder / MODEL, FORMAT.read(folder / DESCRIPTION).get("model")):
        raise PipelineError(
            f"the index's model cannot be used ({fault}): index again with the original run to restore it"
        )


def _model_fault(copy: Path, expected: object) -> str:
    try:
        run_folder.read_metrics(copy)
        return "" if fingerprint(copy) == expected else f"{copy} is not the model that made the codes"
    except (PipelineError, FileNotFoundError) as error:
        return str(error)


def _check_growable(folder: Path, run: Path, model: str) -> None:
    if (folder / DESCRIPTION).is_file():
        if FORMAT.read(folder / DESCRIPTION).get("model") != model:
            raise PipelineError(
                f"{folder} was made by another model than the one in {run}, and their codes cannot be "
                f"compared: give {folder / MODEL} as the run, or choose another --out"
            )
    elif names := folders.contents(folder):
        raise PipelineError(f"{folder} is no index, and holds files such as {names[0]}: choose another --out")


@contextmanager
def claim(folder: Path, run: Path) -> Iterator["Database"]:
    """Holds the folder for one writer, having made whatever of the index is not there yet."""
    model = fingerprint(run)
    _check_growable(folder, run, model)  # before the lock, so that a refusal leaves nothing behind
    with folders.locked(folder):
        _check_growable(folder, run, model)
        if not (folder / DESCRIPTION).is_file():  # first, so that a half-made index is known for one
            folders.write_whole(folder / DESCRIPTION, FORMAT.encode({"model": model}))
        if _model_fault(folder / MODEL, model):
            (folder / MODEL).mkdir(exist_ok=True)
            for name in (run_folder.WEIGHTS, run_folder.METRICS, run_folder.DESCRIPTION):
                folders.write_whole(folder / MODEL / name, (run / name).read_bytes())
        with opened(folder, create=True) as database:
            yield database


@contextmanager
def opened(folder: Path, create: bool = False) -> Iterator["Database"]:
    path = folder / DATABASE
    # A reader also asks to write, which it must in order to undo a killed writer's last change.
    # SQLite opens a write-protected file for reading all the same.
    address = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    try:
        with closing(sqlite3.connect(address, timeout=_PATIENCE, uri=True)) as connection:
            if create:
                connection.execute("PRAGMA secure_delete = ON")  # or replaced cells would stay in the file
                connection.executescript(f"BEGIN; {_TABLES} COMMIT;")
            yield Database(connection)
    except UnicodeEncodeError as error:
        raise PipelineError(f"the path {error.object!r} is not valid UTF-8: rename it") from error
    except sqlite3.OperationalError as error:
        raise PipelineError(
            f"{path} cannot be used ({error}): check the disk's space and permissions, and repeat "
            "`qkernels cae index`, which keeps the scans added so far"
        ) from error
    except (sqlite3.DatabaseError, json.JSONDecodeError, zlib.error) as error:
        raise PipelineError(
            f"{path} is damaged ({error}): restore it, or delete it and index again"
        ) from error


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def __len__(self) -> int:
        return self.connection.execute("SELECT count(*) FROM scans").fetchone()[0]

    def entries(self, **equal: object) -> Iterator[Entry]:
        """In the order of their adding; all, or those with the given `id`, `path` or `digest`."""
        wanted = " AND ".join(f"{name} = :{name}" for name in equal) or "1"
        for *known, columns, code in self.connection.execute(f"{_ENTRY} WHERE {wanted} ORDER BY id", equal):
            yield Entry._make((*known, json.loads(columns), np.frombuffer(code, _CODE)))

    def code(self, digest: str) -> np.ndarray | None:
        found = self.connection.execute("SELECT code FROM scans WHERE digest = ?", (digest,)).fetchone()
        return found and np.frombuffer(found[0], _CODE)

    def codes(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Every id `(N,)` and code `(N, size)`."""
        ids, packed = [], bytearray()
        for number, code in self.connection.execute("SELECT id, code FROM scans ORDER BY id"):
            ids.append(number)
            packed += code
        codes = np.frombuffer(packed, _CODE)
        if len(codes) != len(ids) * size or not np.isfinite(codes.sum(dtype=float)):
            raise sqlite3.DatabaseError(f"some code is not {size} finite numbers")
        return np.array(ids), codes.reshape(-1, size)

    def slices(self, digest: str, shape: Sequence[int]) -> list[np.ndarray]:
        """What `put` was given for a volume of this shape."""
        found = self.connection.execute("SELECT pixels FROM slices WHERE digest = ?", (digest,)).fetchone()
        if not found:
            raise sqlite3.DatabaseError("a scan has no slices")
        pixels = np.frombuffer(zlib.decompress(found[0]), np.uint8)
        x, y, z = shape
        first, second, third = np.split(pixels, [y * z, y * z + x * z])
        return [first.reshape(y, z), second.reshape(x, z), third.reshape(x, y)]

    def put(self, entry: Entry, slices: Sequence[np.ndarray] = ()) -> None:
        """Adds the entry, or replaces the one with its id, in one transaction."""
        columns, code = json.dumps(entry.columns, ensure_ascii=False), entry.code.astype(_CODE).tobytes()
        with self.connection as connection:
            earlier = connection.execute("SELECT digest FROM scans WHERE id = ?", (entry.id,)).fetchone()
            connection.execute("REPLACE INTO scans VALUES (?, ?, ?, ?, ?)", (*entry[:3], columns, code))
            if slices:
                pixels = zlib.compress(b"".join(image.tobytes() for image in slices))
                connection.execute("REPLACE INTO slices VALUES (?, ?)", (entry.digest, pixels))
            if earlier and self.code(earlier[0]) is None:
                connection.execute("DELETE FROM slices WHERE digest = ?", earlier)
