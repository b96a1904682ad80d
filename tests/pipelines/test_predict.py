"""`predict` and `export`, from Python and from the command line."""

import csv
import json
import subprocess
import sys
from io import BytesIO, StringIO, TextIOWrapper
from pathlib import Path

import numpy as np
import pytest
import torch

from .files import needs_extra

needs_extra()

from safetensors.torch import save_file  # noqa: E402

from qkernels.cli import main  # noqa: E402
from qkernels.models import MODELS  # noqa: E402
from qkernels.pipelines.datasets import preprocessing  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402
from qkernels.pipelines.export import export  # noqa: E402
from qkernels.pipelines.predict import Predictor, predict  # noqa: E402
from qkernels.pipelines.reports import metrics  # noqa: E402

from .scan_files import AFFINE, head, nibabel, reordered, sample, save, study  # noqa: E402

SIZE = 8


def write_run(folder, field=(24, 21, 30), model="qcnn", classes=("a", "b", "c"), **more):
    """An untrained run whose answers depend on its input. Without a field, it is as the first release's."""
    torch.manual_seed(0)
    arguments = {"num_classes": len(classes), "size": SIZE}
    network = MODELS[model](**arguments)
    for _ in range(10):  # gives batch norm its statistics
        network(torch.randn(4, 1, SIZE, SIZE, SIZE))
    with torch.no_grad():  # an untrained network's logits vary too little to tell two inputs apart
        network.head.output.weight *= 10
    settings = {"input": "array", "shape": [SIZE] * 3, "normalisation": "nonzero-zscore"}
    description = {
        "format": "qkernels-run",
        "format_version": 2 if field else 1,
        "task": "classification",
        "model": {"name": model, "arguments": arguments},
        "classes": classes,
        "preprocessing": settings | ({"input": "scan", "field_mm": field} if field else {}),
    }
    folder.mkdir()
    save_file(
        {key: t.contiguous() for key, t in network.state_dict().items()}, folder / "weights.safetensors"
    )
    (folder / "run.json").write_text(json.dumps(description | more))
    (folder / "metrics.json").write_text("{}")
    return folder


def table(run, scans):
    results = predict(run, scans)
    assert [result.error for result in results] == [None] * len(results)
    return np.array([list(result.probabilities.values()) for result in results])


def printed(capsys):
    output = capsys.readouterr()
    return list(csv.reader(StringIO(output.out))), output.err


@pytest.mark.parametrize("offset", [0, -1000], ids=["mri", "ct"])
def test_one_image_gives_one_prediction(tmp_path, offset):
    voxels = head() + offset
    moved = nibabel.affines.from_matvec(np.eye(3), [40, -3, 9]) @ AFFINE
    paths = [
        save(tmp_path / name, voxels) for name in ("a.nii", "a.hdr", "a.mgz", "a.nrrd", "a.mha", "dicom")
    ]
    paths += [
        save(tmp_path / name, *reordered(voxels, AFFINE)) for name in ("b.nii.gz", "b.nrrd", "sagittal")
    ]
    paths += [save(tmp_path / "moved.nii", voxels, moved), save(tmp_path / "gain.nii", voxels * 1e-6)]
    paths.append(save(tmp_path / "padded.nii", np.pad(voxels, 3, mode="edge")))
    if not offset:
        paths.append(save(tmp_path / "spm.nii", np.where(voxels == 0, np.nan, voxels)))
    # Stored with a slope and an intercept, under which no voxel is exactly zero.
    scaled = nibabel.Nifti2Image(
        voxels * 0.37 + 0.001, AFFINE, nibabel.Nifti2Header(endianness=">"), dtype="i2"
    )
    paths.append(tmp_path / "scaled.nii")
    scaled.to_filename(paths[-1])
    others = [
        save(tmp_path / "mirrored.nii", voxels[::-1]),
        save(tmp_path / "larger.nii", voxels, AFFINE * 1.5),
    ]

    first, *rest = table(write_run(tmp_path / "run"), paths + others)
    differences = np.abs(rest - first).max(1)
    assert (differences[:-2] < 1e-4).all(), differences
    assert (differences[-2:] > 3e-3).all(), differences


@pytest.mark.parametrize("field", [(160, 192, 160), None], ids=["scans", "arrays"])
def test_other_projects_copies_of_one_image_agree(tmp_path, field):
    names = ["niftispace/LPS.nii.gz", "niftispace/RAS.nii.gz", "nifti-reader-js/air2.img.gz"]
    names += ["nifti-reader-js/big.nii.gz", "nifti-reader-js/little.nii.gz", "torchio_dicom"]
    lps, ras, air, big, little, dicom = table(write_run(tmp_path / "run", field), map(sample, names))
    np.testing.assert_allclose([lps, air, big], [ras, ras, little], atol=1e-5)
    assert min(np.abs(ras - big).max(), np.abs(ras - dicom).max()) > 1e-3


def test_a_run_of_the_first_release_takes_arrays_and_scans(tmp_path):
    run, volume = write_run(tmp_path / "run", None), head(shape=(SIZE,) * 3).astype(np.uint8)
    np.save(tmp_path / "a.npy", volume)
    scan = save(tmp_path / "a.nii", *reordered(volume, np.eye(4)))
    inside = volume[volume != 0]
    scored = torch.tensor(np.where(volume != 0, (volume - inside.mean()) / inside.std(), 0)).float()
    expected = Predictor(run).module.model(scored[None, None]).softmax(1).detach().expand(3, -1)
    np.testing.assert_allclose(table(run, [volume, tmp_path / "a.npy", scan]), expected, atol=1e-5)

    mask = (volume > 0) * np.uint8(255)
    doubled = mask.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    np.testing.assert_array_equal(preprocessing.from_array(doubled, {"shape": mask.shape}), mask)


def test_the_command_keeps_good_rows_and_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = write_run(tmp_path / "run", classes=("=cmd()", "@x"))
    save(tmp_path / "=1+1.nii")
    save(tmp_path / "é, b.nii", head(1))
    save(tmp_path / "speck.nii", head(), AFFINE * 1e-4)
    np.save("a.npy", head())
    assert main(["predict", "run", "=1+1.nii", "gone.nii", "é, b.nii", "a.npy", "speck.nii"]) == 1
    (header, *rows), errors = printed(capsys)
    assert header == ["path", "prediction", "p_=cmd()", "p_@x"]
    assert [row[0] for row in rows] == ["'=1+1.nii", "é, b.nii"]
    for row, result in zip(rows, predict(run, ["=1+1.nii", "é, b.nii"]), strict=True):
        assert row[1] == "'" + result.label == "'" + max(result.probabilities, key=result.probabilities.get)
        assert list(map(float, row[2:])) == pytest.approx(list(result.probabilities.values()), abs=1e-7)
    for cause in (
        "gone.nii: does not exist",
        "a.npy: has no voxel size",
        "speck.nii: shows nothing",
        "3 of 5",
    ):
        assert cause in errors
    assert predict(run, "gone.nii") == [(None, {}, "gone.nii: does not exist: check the path")]


def test_no_name_costs_the_other_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", TextIOWrapper(BytesIO(), "ascii"))
    names = ["~$a.nii", "é.nii", *["\udce9.nii"] * (sys.platform == "linux")]
    for name in names:
        save(tmp_path / name)
    assert main(["predict", str(write_run(tmp_path / "run", classes=("女", "男"))), *names]) == 0
    header, *rows = sys.stdout.buffer.getvalue().decode(errors="surrogateescape").split()
    assert (header, [row.split(",")[0] for row in rows]) == ("path,prediction,p_女,p_男", names)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"task": "autoencoder"}, "has the task 'autoencoder'"),
        ({"preprocessing": {"input": "slices"}}, "input is 'slices'.*upgrade"),
        ({"preprocessing": {"input": "scan"}}, "is damaged"),
    ],
)
def test_a_run_that_cannot_predict_is_named(tmp_path, change, cause):
    with pytest.raises(PipelineError, match=cause):
        Predictor(write_run(tmp_path / "run", **change))


def test_predict_repeats_the_score_of_training(tmp_path, capsys):
    sheet, run = study(tmp_path, 28), tmp_path / "run"
    assert (
        main(
            [
                "train",
                str(sheet),
                "--label",
                "sex",
                "--out",
                str(run),
                "--size",
                "6",
                "--epochs",
                "1",
                "--device",
                "cpu",
            ]
        )
        == 0
    )
    assert not list(run.glob("*prepared*"))
    rows = [row for row in csv.DictReader((run / "split.csv").read_text().split()) if row["split"] == "val"]
    capsys.readouterr()
    assert main(["predict", str(run), *(str(tmp_path / row["path"]) for row in rows)]) == 0
    (header, *answers), _ = printed(capsys)
    assert header[2:] == ["p_F", "p_M"]
    labels = np.array(["FM".index(row["label"]) for row in rows])
    loss = metrics.loss(labels, np.array([answer[2:] for answer in answers], float))
    assert loss == pytest.approx(
        json.loads((run / "metrics.json").read_text())["history"][0]["val_loss"], abs=1e-6
    )


@pytest.mark.parametrize(
    "options",
    [{"views": [[1, 2, 3], [-2, 1, -3]]}, {"field": None, "model": "cnn3d"}],
    ids=["qcnn-with-views", "cnn3d-of-first-release"],
)
def test_onnx_gives_the_same_probabilities(tmp_path, options):
    onnxruntime = pytest.importorskip("onnxruntime")
    run, path = write_run(tmp_path / "run", **options), tmp_path / "out" / "model.onnx"
    scans = [
        save(tmp_path / f"{n}.nii", voxels) for n, voxels in enumerate([head(), -head(1), np.sign(head())])
    ]
    assert main(["export", str(run), str(path)]) == 0
    assert list(path.parent.iterdir()) == [path]
    assert str(Path(__file__).parents[2]).encode() not in path.read_bytes()

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b", "c"]
    volumes, expected = np.concatenate(list(map(Predictor(run).prepare, scans))), table(run, scans)
    for count in (1, 3):
        (actual,) = session.run(["probabilities"], {"volumes": volumes[:count]})
        np.testing.assert_allclose(actual, expected[:count], atol=1e-5)


def test_export_replaces_nothing_unasked(tmp_path):
    run = write_run(tmp_path / "run")
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(PipelineError, match="pass --overwrite"):
        export(run, tmp_path / "model.onnx")
    with pytest.raises(PipelineError, match=r"ends in \.onnx"):
        export(run, run / "weights.safetensors", overwrite=True)
    assert (tmp_path / "model.onnx").read_text() == "earlier"


def test_a_cold_prediction_loads_nothing_slow(tmp_path):
    script = f"""
import sys
from qkernels.cli import main
assert main(["predict", {str(write_run(tmp_path / "run"))!r}, {str(save(tmp_path / "a.nii.gz"))!r}]) == 0
slow = {{"torch._dynamo", "sympy", "triton", "matplotlib", "sklearn", "scipy.stats", "pandas", "SimpleITK"}}
assert not slow & set(sys.modules), slow & set(sys.modules)
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
