"""From a CSV, a folder or an .npz to a data set: splits, checks and preparation."""

import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from .files import needs_extra, write_set

needs_extra()

from qkernels.pipelines.classifier.batches import Batches  # noqa: E402
from qkernels.pipelines.datasets import preprocessing, sources, splits  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402
from qkernels.pipelines.reading import preparation, scans  # noqa: E402
from qkernels.pipelines.storage.sheets import Row  # noqa: E402

from .scan_files import AFFINE, head, save, study  # noqa: E402


def rows_of(labels, subjects=None, sides=None):
    return [
        Row(
            Path(f"/absent/{n}.nii"),
            f"{n}.nii",
            {"split": sides[n]} if sides else {},
            f"row {n}",
            label,
            subject,
        )
        for n, (label, subject) in enumerate(zip(labels, subjects or [""] * len(labels), strict=True))
    ]


def names(parts):
    return {side: {row.typed for row in rows} for side, rows in parts.items()}


def test_a_drawn_split_is_seeded_stratified_and_blind_to_row_order():
    rows = rows_of(["a"] * 100 + ["b"] * 20 + ["c"] * 3)
    parts = splits.split(rows, 1)
    assert [Counter(row.label for row in part) for part in parts.values()] == [
        {"a": 70, "b": 14, "c": 1},
        *[{"a": 15, "b": 3, "c": 1}] * 2,
    ]
    assert names(parts) == names(splits.split(rows[::-1], 1)) != names(splits.split(rows, 2))


@pytest.mark.parametrize("seed", range(5))
def test_a_drawn_split_keeps_subjects_and_files_together(seed):
    generator = np.random.default_rng(seed)
    subjects = [f"{generator.choice(['s', 'S'])}{n}" for n in generator.integers(0, 30, 90)]
    rows = rows_of(generator.choice(["a", "b"], 90).tolist(), subjects)
    rows += [row._replace(subject="") for row in rows[:20]]
    parts = splits.split(rows, seed).values()
    assert sum(map(len, parts)) == len(rows)
    for key in (lambda row: row.subject.lower(), lambda row: row.path):
        seen = Counter(value for part in parts for value in set(map(key, part)) if value)
        assert set(seen.values()) == {1}


def test_bids_names_tie_a_sheets_scans_without_a_subject_column():
    rows = [
        row._replace(path=Path(f"/absent/sub-study/sub-{n // 3}_run-{n % 3}.nii"))
        for n, row in enumerate(rows_of("aaabbb" * 10))
    ]
    people = [{row.path.name.split("_")[0] for row in part} for part in splits.split(rows).values()]
    assert sum(map(len, people)) == 20


def test_a_bids_subject_of_one_study_cannot_be_in_two_given_splits():
    def rows(*paths):
        plain = rows_of("abab", sides=["train", "train", "val", "val"])
        return [plain[0]._replace(path=Path(paths[0])), *plain[1:3], plain[3]._replace(path=Path(paths[1]))]

    with pytest.raises(PipelineError, match="subject 'sub-1' is in val, and also in train"):
        splits.split(rows("/a/sub-1/ses-1/sub-1_T1w.nii", "/a/sub-1/ses-2/sub-1_T1w.nii"))
    assert len(splits.split(rows("/a/sub-1/sub-1_T1w.nii", "/b/sub-1/sub-1_T1w.nii"))["val"]) == 2


def test_merged_subject_cells_are_refused_where_the_split_is_drawn(tmp_path):
    sheet = study(tmp_path, 4)
    lines = [f"scans/{n}.nii.gz,{'FM'[n % 2]},{subject}" for n, subject in enumerate(["p", "", "q", "r"])]
    sheet.write_text("\n".join(["path,sex,Patient ID", *lines]))
    with pytest.raises(PipelineError, match=r"(?s)1 fault.*row 3: .*has no subject.*merged cells"):
        sources.load(sheet, "sex", 4)
    lines = [f"{line},{side}" for line, side in zip(lines, ["train"] * 2 + ["val"] * 2, strict=True)]
    sheet.write_text("\n".join(["path,sex,Patient ID,split", *lines]))
    assert len(sources.load(sheet, "sex", 4).train) == 2


@pytest.mark.parametrize(
    ("usual", "odd"), [("1", "1.0"), ("1.0", "1,0"), ("a b", "a\xa0 b"), ("1", "\uff11")]
)
def test_one_class_in_two_spellings_is_refused(usual, odd):
    with pytest.raises(PipelineError, match="spell each class one way"):
        splits.split(rows_of([usual] * 4 + [odd] * 3))
    assert splits.split(rows_of([usual, "01", "10", "1.5"] * 3))


def test_given_splits_stand_and_validation_is_drawn_if_absent():
    parts = splits.split(rows_of("ab" * 3, sides=["Train", "TRAINING", "val", "Validation", "test", "Test"]))
    assert names(parts) == {
        "train": {"0.nii", "1.nii"},
        "val": {"2.nii", "3.nii"},
        "test": {"4.nii", "5.nii"},
    }
    parts = splits.split(rows_of("ab" * 21, sides=["test"] * 2 + ["train"] * 40))
    assert (len(parts["train"]), len(parts["val"]), names(parts)["test"]) == (34, 6, {"0.nii", "1.nii"})
    assert not splits.split(rows_of("abab", sides=["train"] * 2 + ["val"] * 2))["test"]
    assert [len(part) for part in splits.split(rows_of([None] * 20)).values()] == [14, 3, 3]


def test_a_class_too_small_for_every_split_is_named():
    with pytest.raises(PipelineError, match="class 'b' has 2 scans and none in test"):
        splits.split(rows_of("aaaaabb"))
    with pytest.raises(PipelineError, match="class 'b' has 1 scan and none in val"):
        splits.split(rows_of("aba", sides=["train", "train", "val"]))


def test_every_bad_row_is_listed_at_once(tmp_path):
    sheet = study(tmp_path, 8)
    (tmp_path / "link.nii.gz").symlink_to("scans/0.nii.gz")
    shutil.copy(tmp_path / "scans/0.nii.gz", tmp_path / "copy.nii.gz")
    save(tmp_path / "flat.nii", np.ones((4, 4, 4)))
    shutil.copytree(save(tmp_path / "series"), tmp_path / "again")
    save(tmp_path / "pair.hdr")
    save(tmp_path / "twin.hdr", head(1))  # the same header, and other voxels
    lines = {
        "scans/0.nii.gz,F,train,p0": None,
        "scans/1.nii.gz,F,train,p1": None,
        "pair.hdr,M,train,": None,
        "twin.hdr,M,val,": None,
        "series,F,train,": None,
        "again,F,val,": "same file as series",
        "pair.img,M,val,": "same file as pair.hdr",
        "scans/../scans/0.nii.gz,F,val,": "same file as scans/0.nii.gz (row 2), but in val and not train",
        "link.nii.gz,F,test,": "same file",
        "copy.nii.gz,F,test,": "same file",
        "scans/1.nii.gz,M,train,": "labelled 'M' and not 'F'",
        "scans/2.nii.gz,F,test,P1": "subject 'P1' is in test, and also in train (row 3)",
        "scans/3.nii.gz,,train,": "has no label",
        "scans/4.nii.gz,f,train,": "'f' where others have 'F'",
        "scans/5.nii.gz,M,tset,": "split 'tset'",
        "scans/6.nii.gz,M,,": "split ''",
        ",M,train,": "has no path",
        "gone.nii,M,train,": "gone.nii: does not exist",
        "flat.nii,M,test,": "flat.nii: is constant",
    }
    sheet.write_text("\n".join(["path,sex,split,subject", *lines]))
    with pytest.raises(PipelineError) as caught:
        sources.load(sheet, "sex")
    listed = dict(line.strip().split(": ", 1) for line in str(caught.value).splitlines()[1:])
    expected = {f"row {n}": cause for n, cause in enumerate(lines.values(), 2) if cause}
    assert list(listed) == list(expected)
    assert all(cause in listed[place] for place, cause in expected.items())


@pytest.mark.parametrize("content", [b"", None], ids=["bad-header", "bad-voxels"])
def test_bad_scans_are_listed_and_nothing_is_kept(tmp_path, content):
    sheet = study(tmp_path)
    for n in (1, 2, 3, 4, 5):
        path = save(tmp_path / "scans" / f"{n}.nii.gz", np.full((4, 4, 4), n, np.uint8))
        path.write_bytes(path.read_bytes() if content is None else content)
    with pytest.raises(PipelineError, match="has 5 faults"):
        sources.load(sheet, "sex", 4, folder=tmp_path / "out")
    assert not list(tmp_path.glob("out/*prepared*"))


def test_a_sheet_is_prepared_once_and_again_when_a_file_changes(tmp_path, monkeypatch):
    sheet, out, reads, read = study(tmp_path), tmp_path / "out", [], scans.read
    monkeypatch.setattr(scans, "read", lambda path: reads.append(path) or read(path))
    data = sources.load(sheet, "Sex", 6, folder=out)
    assert (data.classes, data.mirror_safe, data.size) == (("F", "M"), False, 6)
    assert (len(data.train), len(data.val), len(data.test), len(reads)) == (10, 2, 2, 14)
    assert data.preprocessing["field_mm"] == [24, 21, 30]

    again = sources.load(sheet, "sex", 6, folder=out)
    assert len(reads) == 14
    np.testing.assert_array_equal(again.test.volumes, data.test.volumes)
    save(tmp_path / "scans/0.nii.gz", head(99))
    sources.load(sheet, "sex", 6, folder=out)
    assert (len(reads), len(list(out.glob("*prepared*")))) == (28, 1)
    preparation.discard(out)
    assert not list(out.glob("*prepared*"))

    reads.clear()
    assert sources.load(sheet, "sex", 6, test=False).test is None
    held_out = [tmp_path / line.split(",")[0] for line in data.split_sheet.split() if line.endswith(",test")]
    assert set(tmp_path.glob("scans/*")) - set(reads) == set(held_out)


def test_the_field_holds_the_training_scans_but_not_an_outlier(tmp_path):
    lines = ["path,label,split"]
    for n, (scale, side) in enumerate([(1, "train"), (1, "train"), (9, "train"), (30, "val"), (30, "val")]):
        save(tmp_path / f"{n}.nii", head(n), AFFINE @ np.diag([scale, 1 + n / 10, 1, 1]))
        lines.append(f"{n}.nii,{n % 2},{side}")
    (tmp_path / "s.csv").write_text("\n".join(lines))
    assert sources.load(tmp_path / "s.csv", size=4).preprocessing["field_mm"] == [36, 25.2, 30]


def test_preparation_keeps_order_with_flat_memory():
    def peak(count):
        tracemalloc.start()
        paths = [Path(str(n)) for n in range(count)]
        array = preparation.prepare(paths, lambda path: np.full(2**16, int(path.name)), (256, 256), np.int16)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert array[:, 7, 9].tolist() == list(range(count))
        return used

    assert peak(400) < 2**19 * 24  # of 400 results of 512 KiB, 8 threads hold at most 18


def test_a_folder_of_classes(tmp_path):
    for n, name in enumerate(["a.nii.gz", "b.hdr", "c.mhd", "series", "p7/early.nii", "p7/late/dicom"]):
        save(tmp_path / "01" / name, head(n))
    for n, name in enumerate(["a.nii", "b.nrrd", "sub-3_run-1.nii", "sub-3_run-2.nii"]):
        save(tmp_path / "NA" / name, head(10 + n))
    for clutter in ("01/a.json", "01/._a.nii.gz", "NA/Thumbs.db", "README.txt", "run/run.json"):
        (tmp_path / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / clutter).write_text("{}")
    data = sources.load(tmp_path, size=4)
    assert (data.classes, len(data.train) + len(data.val) + len(data.test)) == (("01", "NA"), 10)
    tied = [line.split(",")[2:] for line in data.split_sheet.split()[1:] if line.split(",")[2]]
    assert sorted(Counter(map(tuple, tied)).values()) == [2, 2]
    save(tmp_path / "loose.nii")
    with pytest.raises(PipelineError, match=r"no class, such as loose\.nii"):
        sources.load(tmp_path)


@pytest.mark.parametrize("layout", ["{side}/{label}", "{label}/{side}"])
def test_folders_named_after_splits_are_not_classes(tmp_path, layout):
    for n, (side, label) in enumerate(product(["train", "Val"], "ab")):
        save(tmp_path / layout.format(side=side, label=label) / "scan.nii", head(n))
    (tmp_path / "run").mkdir()  # as --resume finds it
    data = sources.load(tmp_path, size=4)
    assert (data.classes, data.val.labels.tolist(), data.test) == (("a", "b"), [0, 1], None)
    assert all(("Val" in line) == line.endswith(",val") for line in data.split_sheet.split())
    save(tmp_path / layout.format(side="spare", label="a") / "scan.nii")
    with pytest.raises(PipelineError, match="named after the splits, and also scans in spare"):
        sources.load(tmp_path)


def test_masks_among_a_folders_scans_are_refused(tmp_path):
    for n in range(6):
        save(tmp_path / ["mask", "no mask"][n % 2] / f"{n}_masked.nii", head(n))
    save(tmp_path / "mask" / "0_fl3d_seg.nii", head(6))
    assert sources.load(tmp_path, size=4).classes == ("mask", "no mask")
    save(tmp_path / "mask" / "0_seg.nii", np.sign(head()))
    with pytest.raises(PipelineError, match=r"masks among its scans, such as mask/0_seg\.nii"):
        sources.load(tmp_path)


def test_a_class_may_be_called_test_and_a_lone_subject_is_named(tmp_path):
    for n in range(6):
        save(tmp_path / ["test", "control"][n % 2] / "T1" / f"{n}.nii", head(n))
    with pytest.raises(PipelineError, match=r"class 'control' has 3 scans \(subjects: T1\)"):
        sources.load(tmp_path)


def test_one_image_in_two_formats_cannot_be_in_two_splits(tmp_path):
    lines = ["path,label,split"]
    for n, side in enumerate(["train", "train", "val", "val"]):
        lines.append(f"{save(tmp_path / f'{n}.nii', head(n))},{n % 2},{side}")
    for name in ("copy.nii.gz", "copy.nrrd"):
        lines.append(f"{save(tmp_path / name, head(0))},0,val")
    (tmp_path / "s.csv").write_text("\n".join(lines))
    with pytest.raises(
        PipelineError, match=r"(?s)2 faults.*copy.nii.gz, in val: is the same image as .*0.nii"
    ):
        sources.load(tmp_path / "s.csv", size=4, folder=tmp_path / "out")
    assert not list(tmp_path.glob("out/*prepared*"))


def test_water_in_an_npz_of_ct_is_no_background(tmp_path):
    def scored(volumes):
        arrays = {"train_images": volumes, "val_images": volumes[:, ::-1]}
        np.savez(tmp_path / "a.npz", **arrays, train_labels=[0, 1], val_labels=[0, 1])
        data = sources.load(tmp_path / "a.npz")
        settings = preprocessing.checked(data.preprocessing)
        np.testing.assert_array_equal(preprocessing.apply(settings, volumes[0]), data.train.volumes[0])
        return Batches(data.train, torch.device("cpu")).inputs(torch.arange(2))[:, 0].numpy()

    masked = np.stack([head(n, (10, 10, 10)) for n in range(2)]).astype(np.int16)
    ct = np.where(masked == 0, -1000, masked - 50).astype(np.int16)
    assert (ct == 0).any()
    np.testing.assert_allclose(scored(ct), scored(ct + 2000), atol=1e-4)
    signed = np.where(masked == 0, np.nan, ct)  # such as a map of statistics
    assert not scored(signed)[masked == 0].any()


def test_an_npz_keeps_its_volumes_and_is_not_mirrored(tmp_path):
    path = write_set(tmp_path)
    data = sources.load(path)
    assert (data.classes, data.mirror_safe, data.size, len(data.test)) == (("0", "1"), False, 6, 14)
    np.testing.assert_array_equal(data.train.volumes, np.load(path)["train_images"])
    assert sources.load(path, size=4, test=False).val.volumes.shape == (12, 4, 4, 4)
    assert sources.load("VesselMNIST3D", size=6, root=tmp_path).mirror_safe


def test_an_npz_of_any_type_shape_and_labels(tmp_path):
    volumes, labels = np.stack([head(n) - 1000 for n in range(4)]).astype(">f8"), np.array([10.0, 2, 2, 10])
    np.savez(
        tmp_path / "a.npz",
        train_images=volumes,
        train_labels=labels,
        val_images=volumes + 1,
        val_labels=labels,
    )
    data = sources.load(tmp_path / "a.npz", size=8)
    assert (data.classes, data.train.labels.tolist(), data.test) == (("2", "10"), [1, 0, 0, 1], None)
    assert (data.train.volumes.shape, data.train.volumes.dtype) == ((4, 8, 8, 8), np.float32)


@pytest.mark.parametrize(
    ("replaced", "cause"),
    [
        ({"val_labels": None}, "has no val_labels"),
        ({"val_labels": np.zeros(12)}, r"val_labels holds \[0\]"),
        ({"val_labels": np.zeros((12, 2))}, "one label for each of 12"),
        ({"val_labels": np.linspace(0, 1, 12)}, "fractions"),
        ({"val_labels": np.array([0, 1] * 6, object)}, "pickled"),
        ({"train_images": np.full((40, 6, 6, 6), "a")}, "one real number"),
        ({"val_images": np.ones((12, 6, 6))}, "not a 3D volume"),
        ({"val_images": np.ones((12, 6, 6, 6))}, r"(?s)12 faults.*val_images\[11\]: is constant"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, replaced, cause):
    with pytest.raises(PipelineError, match=cause):
        sources.load(write_set(tmp_path, **replaced))


def test_one_volume_of_an_npz_cannot_be_in_two_splits(tmp_path):
    arrays = dict(np.load(write_set(tmp_path)))
    arrays["test_images"][5] = arrays["train_images"][3]
    path = write_set(tmp_path, test_images=arrays["test_images"].astype(float))
    with pytest.raises(PipelineError, match=r"(?s)1 fault.*test_images\[5\].*same image as train_images\[3"):
        sources.load(path)


def test_other_sources_are_named(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(b"PK")
    (tmp_path / "a.npz").write_bytes(b"PK")
    for source, label, cause in [
        ("vesselmnist", None, "neither a file"),
        (tmp_path / "a.xlsx", None, "save it as CSV"),
        (tmp_path / "a.npz", None, "truncated or damaged"),
        (tmp_path / "a.npz", "sex", "leave it out"),
        (tmp_path, None, "no subfolders with scans"),
    ]:
        with pytest.raises(PipelineError, match=cause):
            sources.load(source, label)


def test_an_npz_needs_no_scan_library(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["nibabel", "SimpleITK", "medmnist", "webencodings"]))
from qkernels.pipelines.datasets import sources
assert sources.load({str(write_set(tmp_path))!r}, size=4).size == 4
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
