"""CSVs as people and spreadsheets save them, and as we print them."""

import csv
import random
from io import StringIO
from unicodedata import normalize

import pytest

from qkernels.pipelines.errors import PipelineError
from qkernels.pipelines.storage import sheets

pytest.importorskip("webencodings", reason="needs the medical extra")

CLEAN = 'path,group,split\nscans/é 1.nii,01,train\n"a, b.nii",NA,val\nc.nii,Größe,test\n'
SEMICOLONS = "path;group;split\nscans/é 1.nii;01;train\na, b.nii;NA;val\nc.nii;Größe;test\n"
SAVED = {
    "clean": CLEAN.encode(),
    "excel-utf8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel-german": SEMICOLONS.encode("utf-8-sig"),
    "excel-unicode-text": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "old-mac-lines": CLEAN.replace("\n", "\r").encode(),
    "no-last-newline": CLEAN.strip().encode(),
    "separator-line": ("sep=;\n" + SEMICOLONS).encode(),
    "title": ('"My" study, by path; 2024\n\n;;\n' + SEMICOLONS).encode("utf-8-sig"),
    "two-line-title": ('"Scans,\nall of them",,\n' + CLEAN).encode(),
    "empty-rows": CLEAN.replace("\n", "\n,,\n\n  \n").encode(),
    "empty-columns": "".join(f";{line};;\n" for line in SEMICOLONS.splitlines()).encode(),
    "spaces-and-case": SEMICOLONS.replace("path;group;split", " Path\xa0;GROUP;Split")
    .replace(";", " ; ")
    .encode(),
    "all-quoted": "".join('"' + s.replace(";", '";"') + '"\n' for s in SEMICOLONS.splitlines()).encode(),
    "row-names-of-r": "".join(f'"{n or ""}",{s}\n' for n, s in enumerate(CLEAN.splitlines())).encode(),
    "decomposed": CLEAN.replace("Größe", normalize("NFD", "Größe")).encode(),
    "invisible-marks": (
        "\ufeff" + CLEAN.replace("c.nii", "\u202ac.nii").replace("01", "01\u200b") + "\x1a"
    ).encode("utf-8-sig"),
    "backslashes": CLEAN.replace("/", "\\").encode(),
}


def read(tmp_path, content, label="group"):
    (tmp_path / "s.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return sheets.read(tmp_path / "s.csv", label)


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_clean_rows(tmp_path, way):
    assert [(row.path, row.label, row.columns["split"], row.fault) for row in read(tmp_path, SAVED[way])] == [
        (tmp_path / "scans" / "é 1.nii", "01", "train", ""),
        (tmp_path / "a, b.nii", "NA", "val", ""),
        (tmp_path / "c.nii", "Größe", "test", ""),
    ]


def test_short_sheets_in_any_script_keep_their_text(tmp_path):
    words = ["é", "Müller", "año", "œdème", "µ°", "ÉÀ", "±€", "肿瘤", "да", "β", "łż", "🧠"]
    generator = random.Random(0)
    for _ in range(150):
        encoding = generator.choice(["utf-8", "utf-8-sig", "utf-16"])
        labels = generator.choices(words, k=generator.randint(1, 4))
        text = "path,group\n" + "".join(f"{n}.nii,{label}\n" for n, label in enumerate(labels))
        assert [row.label for row in read(tmp_path, text.encode(encoding))] == labels, encoding


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "Größe"), ("mac-roman", "é"), ("cp1250", "łż"), ("cp1251", "да"), ("shift-jis", "表")],
)
def test_a_legacy_encoding_is_refused_only_where_it_matters(tmp_path, encoding, word):
    sheet = "{}\npath,group,subject,{}\n{}.nii,{},{},{}\n"

    def saved(*places):
        return sheet.format(*(word if n in places else "x" for n in range(6))).encode(encoding)

    assert read(tmp_path, saved(0, 5))[0].label == "x"  # a title and a note
    for place, label in [(1, "group"), (2, "group"), (3, "group"), (4, "group"), (5, None)]:
        with pytest.raises(PipelineError, match=r"not in the encoding UTF-8.*row [23].*save the sheet as"):
            read(tmp_path, saved(place), label)


def test_a_legacy_label_that_looks_like_utf8_is_refused(tmp_path):
    assert "女".encode("gbk").decode() == "Ů"
    with pytest.raises(PipelineError, match="not in the encoding UTF-8"):
        read(tmp_path, "path,group,note\na.nii,女,男\n".encode("gbk"))


def test_a_row_keeps_its_cells_and_its_number(tmp_path):
    (row,) = read(tmp_path, "Study\n\nPath,Age,Participant_ID,note,note\n\n/data/a.nii,041,p1,x\n", None)
    assert (str(row.path), row.typed, row.label, row.subject) == ("/data/a.nii", "/data/a.nii", None, "p1")
    assert row.columns == {"age": "041", "participant_id": "p1", "note": "x", "note 5": ""}
    assert row.place == "row 5"
    assert read(tmp_path, "path\tGroup\ta,b,c,d\nx.nii\t\t1,5\n", " group")[0].label == ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no row with a `path` cell"),
        ("file,group\na.nii,x\n", "no row with a `path` cell"),
        ("path\xa0,group\na.nii,x\n".encode("cp1252"), "not in the encoding UTF-8"),
        (b"PK\x03\x04\x81\x00\x8d" * 50, "not plain text"),
        ("path,group\n\n", "no rows under its header"),
        ("path,age,sex\na.nii,3,F\n", r"no label column 'group'.*\(age, sex\)"),
        ("path,group,Group\na.nii,x,y\n", "2 columns named 'group'"),
        ('path,group\na.nii,x\nb.nii,"y\nc.nii,x\n', "row 3, has a stray quote"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, cause):
    with pytest.raises(PipelineError, match=cause):
        read(tmp_path, content)


def test_a_malformed_row_carries_its_fault(tmp_path):
    first, second = read(tmp_path, "path,group\na, b.nii,x\n,y\n")
    assert "more cells than the header" in first.fault
    assert "no path" in second.fault
    shifted, noted = read(tmp_path, "path,age,group,,\na.nii,38,5,x,,\nb.nii,40,y,,a note\n")
    assert "more cells than the header" in shifted.fault and not noted.fault
    assert "on a Windows machine" in read(tmp_path, "path,group\nC:\\scans\\a.nii,x\n")[0].fault


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_accents_find_their_file_however_they_are_composed(tmp_path, form):
    scan = tmp_path / normalize("NFC", "Müller") / normalize("NFD", "é.nii")
    scan.parent.mkdir()
    scan.touch()
    assert read(tmp_path, normalize(form, "path,group\nMüller\\é.nii,x\n"))[0].path.samefile(scan)


def test_formulas_stay_text_and_numbers_stay_numbers():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1", "-x.nii"]
    plain = ["01", "NA", "-1", "a=b", 'a,"b"', "a\nb", "a\rb", "a;=1"]
    text = sheets.as_csv(formulas, [plain, [-0.5, 1e-9, 3, None]])
    assert list(csv.reader(StringIO(text, newline=""))) == [
        [f"'{cell}" for cell in formulas],
        plain,
        ["-0.5", "1e-09", "3", ""],
    ]
    assert '"a;=1"' in text
