import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import safetensors.torch

from qkernels.pipelines.cae import index_folder, views
from qkernels.pipelines.cae.encode import encode
from qkernels.pipelines.cae.index import index
from qkernels.pipelines.cae.search import Archive, search
from qkernels.pipelines.cae.trained import Autoencoder
from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.storage import folders

from ..files import snapshot
from .phantoms import cae, phantom, write, write_sheet


@pytest.fixture
def encodings(monkeypatch):
    """Gains an item for each scan that is encoded."""
    calls, code = [], Autoencoder.code
    monkeypatch.setattr(Autoencoder, "code", lambda self, volume: calls.append(1) or code(self, volume))
    return calls


def test_search_gives_true_distances_and_the_columns(run, sheet, archive, capsys):
    paths = [sheet.parent / f"scans/{number}.nii" for number in range(24)]
    codes = np.array([result.code for result in encode(run, paths)], float)
    distances = np.linalg.norm(codes - codes[3], axis=1)
    status, rows, _ = cae(capsys, "search", archive, paths[3], "-k", 99)
    assert status == 0
    assert [row["path"] for row in rows] == [str(paths[n].resolve()) for n in distances.argsort()]
    assert [float(row["distance"]) for row in rows] == pytest.approx(sorted(distances), rel=1e-6)
    assert list(rows[0].values())[1:] == ["0.0", "train", "71", "M"]


def test_an_index_is_enough_by_itself(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "data/run")
    write_sheet(tmp_path / "data/scans.csv", range(3))
    (tmp_path / "data/scans.csv").write_text(
        "path;Distance;$note^$\nscans/0.nii;far;=1+1\nscans/1.nii;;$_$\n"
    )
    index(copy, tmp_path / "data/scans.csv", tmp_path / "first")
    shutil.rmtree(tmp_path / "data")
    moved, query = (tmp_path / "first").rename(tmp_path / "a ?#% b"), write(tmp_path / "q.nii", phantom(0)[0])
    arguments = ("search", moved, query, "--picture", tmp_path / "new/near.png")
    status, rows, _ = cae(capsys, *arguments)
    assert status == 0 and (tmp_path / "new/near.png").read_bytes().startswith(b"\x89PNG")
    assert (rows[0]["distance"], rows[0]["Sheet distance"], rows[0]["$note^$"]) == ("0.0", "far", "'=1+1")
    assert "already exists" in cae(capsys, *arguments)[2]
    assert "ends in .png" in cae(capsys, "search", moved, query, "--picture", query, "--overwrite")[2]


def test_a_name_that_is_no_valid_text_is_drawn():
    assert views.neighbours([[np.zeros((2, 2))] * 3], [["\udce9.nii"]]).startswith(b"\x89PNG")


def test_an_unprepared_query_is_refused(archive, tmp_path):
    with pytest.raises(PipelineError, match="qkernels cae prepare"):
        search(archive, write(tmp_path / "q.nii", np.roll(phantom(0)[0], 5, 0)))


def test_growing_encodes_only_what_is_new(run, tmp_path, encodings):
    sheet, out = tmp_path / "data/scans.csv", tmp_path / "archive"
    assert index(run, write_sheet(sheet, range(3)), out) == (3, 0, 3, [])
    assert index(run, write_sheet(sheet, range(5)), out) == (2, 3, 5, [])

    sheet = sheet.parent.rename(tmp_path / "moved") / sheet.name
    assert index(out / "model", sheet, out) == (0, 5, 5, [])

    (sheet.parent / "scans/0.nii").unlink()
    write(sheet.parent / "scans/1.nii", phantom(41)[0])
    shutil.copy(sheet.parent / "scans/2.nii", sheet.parent / "copy.nii")
    sheet.write_text("path,site\nscans/0.nii,A\nscans/1.nii,B\ncopy.nii,C\nscans/../scans/2.nii,D\n")
    assert index(run, sheet, out) == (1, 3, 6, [])
    assert len(encodings) == 6

    found = {m.columns.get("site"): m for m in search(out, sheet.parent / "scans/1.nii", 9)}
    assert found["B"].distance == 0 and "age" not in found["B"].columns
    assert found["A"].columns["age"] == "20" and found["C"].distance == found["D"].distance
    assert all(match.path.startswith(str(sheet.parent.resolve())) for match in found.values())


def test_a_replaced_cell_leaves_the_file(run, tmp_path):
    sheet = write_sheet(tmp_path / "scans.csv", range(1))
    for name in ("Jane Doe " * 2000, ""):
        sheet.write_text(f"path,name\nscans/0.nii,{name}\n")
        index(run, sheet, tmp_path / "archive")
    assert b"Jane" not in (tmp_path / "archive/scans.sqlite").read_bytes()


def test_copies_of_a_scan_do_not_read_each_other(run, tmp_path, monkeypatch):
    sheet, entries, read = tmp_path / "scans.csv", index_folder.Database.entries, []
    sheet.write_text(
        "path\n" + "".join(f"{write(tmp_path / f'{n}.nii', phantom(0)[0])}\n" for n in range(12))
    )

    def counted(database, **equal):
        read.extend(found := list(entries(database, **equal)))
        return iter(found)

    monkeypatch.setattr(index_folder.Database, "entries", counted)
    assert index(run, sheet, tmp_path / "archive") == (1, 11, 12, [])
    assert index(run, sheet, tmp_path / "archive") == (0, 12, 12, []) and len(read) <= 24


def test_bad_rows_lose_no_others(run, tmp_path, capsys):
    sheet = write_sheet(tmp_path / "scans.csv", range(3))
    write(tmp_path / "scans/1.nii", phantom(1)[0] / 800)
    sheet.write_text(sheet.read_text() + "absent.nii,train,1,F\n,train,1,F\n")
    status, _, err = cae(capsys, "index", run, sheet, "--out", tmp_path / "archive")
    assert status == 1 and all(text in err for text in ("row 3: ", "row 5: ", "row 6: ", "3 of 5"))
    assert len(Archive(tmp_path / "archive")) == 2


def test_an_index_knows_its_model(run, sheet, archive, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    weights = safetensors.torch.load((other / "weights.safetensors").read_bytes())
    next(tensor for tensor in weights.values() if tensor.is_floating_point()).add_(0.01)
    safetensors.torch.save_file(weights, other / "weights.safetensors")
    before = snapshot(archive)
    with pytest.raises(PipelineError, match="another model"):
        index(other, sheet, archive)
    assert snapshot(archive) == before

    shutil.copy(other / "weights.safetensors", archive / "model")
    with pytest.raises(PipelineError, match="not the model that made"):
        Archive(archive)
    assert index(run, sheet, archive).encoded == 0 and len(Archive(archive)) == 24


def test_other_folders_are_refused(run, sheet, archive):
    with pytest.raises(PipelineError, match="is no index"):
        index(run, sheet, run)
    with pytest.raises(PipelineError, match=r"has no index\.json"):
        Archive(run)
    with folders.locked(archive), pytest.raises(PipelineError, match="another command"):
        index(run, sheet, archive)
    (archive / "scans.sqlite").write_bytes((archive / "scans.sqlite").read_bytes()[:9000])
    with pytest.raises(PipelineError, match="damaged"):
        Archive(archive)
    (archive / "index.json").write_text(json.dumps({"format": "qkernels-index", "format_version": 2}))
    for attempt in (lambda: Archive(archive), lambda: index(run, sheet, archive)):
        with pytest.raises(PipelineError, match=r"format 2.*upgrade"):
            attempt()


@pytest.mark.parametrize("files", range(4))
def test_a_half_made_index_is_completed(run, tmp_path, monkeypatch, files):
    sheet, write_whole, left = write_sheet(tmp_path / "scans.csv", range(2)), folders.write_whole, [files]

    def failing(path, content):
        if not left[0]:
            raise KeyboardInterrupt
        left[0] -= 1
        write_whole(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folders, "write_whole", failing)
        index(run, sheet, tmp_path / "archive")
    with pytest.raises(PipelineError):
        Archive(tmp_path / "archive")
    assert index(run, sheet, tmp_path / "archive") == (2, 0, 2, [])


def test_a_full_disk_keeps_what_was_added(run, archive, tmp_path, monkeypatch):
    sheet, connect = write_sheet(tmp_path / "scans.csv", range(30, 60)), sqlite3.connect

    def cramped(*arguments, **options):
        connection = connect(*arguments, **options)
        (pages,) = connection.execute("PRAGMA page_count").fetchone()
        connection.execute(f"PRAGMA max_page_count = {pages + 3}")
        return connection

    with monkeypatch.context() as patch, pytest.raises(PipelineError, match="disk is full"):
        patch.setattr(sqlite3, "connect", cramped)
        index(run, sheet, archive)
    added = len(Archive(archive)) - 24
    assert 0 < added < 30 and index(run, sheet, archive) == (30 - added, added, 54, [])


def test_a_killed_writer_s_change_is_undone(sheet, archive):
    expected = search(archive, sheet.parent / "scans/0.nii", 24)
    script = """
import os, sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("PRAGMA cache_size = 1")  # so that the change reaches the file
connection.execute("UPDATE scans SET code = zeroblob(50000)")
os._exit(9)
"""
    subprocess.run([sys.executable, "-c", script, archive / "scans.sqlite"])
    assert (archive / "scans.sqlite-journal").exists()
    assert search(archive, sheet.parent / "scans/0.nii", 24) == expected


def test_format_1(run, sheet, archive):
    """Reads an index as the docs say to. A change that fails here needs a new version and a migration."""
    described = json.loads((archive / "index.json").read_text())
    assert described == {
        "format": "qkernels-index",
        "format_version": 1,
        "model": index_folder.fingerprint(run),
    }
    with closing(sqlite3.connect(archive / "scans.sqlite")) as connection:
        query = "SELECT path, columns, code FROM scans JOIN slices USING (digest) ORDER BY id"
        path, columns, code = connection.execute(query).fetchone()
    assert json.loads(columns) == {"split": "train", "age": "20", "sex": "F"}
    assert np.array_equal(np.frombuffer(code, "<f4"), encode(run, path)[0].code)
