import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from .files import needs_extra, snapshot

needs_extra()
pytest.importorskip("nibabel", reason="needs the medical extra")
from scipy import ndimage  # noqa: E402

from qkernels.pipelines.cae import baselines, evaluate, guard, measures, recipes, seen, trained  # noqa: E402
from qkernels.pipelines.cae.train import Reconstruction, train  # noqa: E402
from qkernels.pipelines.errors import PipelineError  # noqa: E402
from qkernels.pipelines.reading import scans  # noqa: E402
from qkernels.pipelines.storage import sheets  # noqa: E402

from .retrieval.phantoms import AFFINE, SHAPE, cae, ellipsoid, write  # noqa: E402

SPLITS = ["train"] * 10 + ["val"] * 2 + ["test"] * 3
PAPER = replace(recipes.PAPER, epochs=3)


def brain(number):
    """A blob with a cavity, smoothly warped, with a peak of 1000."""
    centre = (7.5, 11.5, 7.5)
    voxels = ellipsoid(SHAPE, centre, (6, 9, 6)) - 0.6 * ellipsoid(SHAPE, centre, (2.5, 5, 2.5))
    moves = np.random.default_rng(number).normal(0, 0.6, (3, 2, 3, 2))
    places = np.indices(SHAPE) + ndimage.zoom(moves, (1, 8, 8, 8), order=1)
    voxels = ndimage.map_coordinates(ndimage.gaussian_filter(voxels, 0.6), places, order=1)
    return (1000 * voxels / voxels.max()).astype(np.float32)


def write_sheet(path, rows, header=("path", "split")):
    path.write_text(sheets.as_csv(header, rows))
    return path


@pytest.fixture(scope="module")
def sheet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("brains")
    rows = [[write(folder / f"${n}$.nii", brain(n)), split, f"S{n}"] for n, split in enumerate(SPLITS)]
    return write_sheet(folder / "scans.csv", rows, ["path", "split", "subject"])


@pytest.fixture(scope="module")
def run(sheet):
    train(sheet, sheet.parent / "default")
    return sheet.parent / "default"


@pytest.fixture(scope="module")
def paper_run(sheet):
    train(sheet, sheet.parent / "paper", PAPER)
    return sheet.parent / "paper"


def rmse(coder, volumes):
    return np.sqrt(((coder.decode(coder.encode(volumes)) - volumes) ** 2).mean((1, 2, 3))) / 10


def test_measures_are_those_of_the_docs():
    volumes = torch.full((2, 1, 2, 2, 2), 0.5)
    rows = measures.errors(volumes, volumes + torch.tensor([0.05, 0]).view(2, 1, 1, 1, 1))
    assert rows[0].tolist() == pytest.approx([5, 20]) and rows[1, 0] == 0 and rows.isfinite().all()


def test_evaluate_gives_the_table_and_figures(capsys, run, paper_run, tmp_path):
    status, rows, _ = cae(capsys, "evaluate", run, paper_run, "--out", tmp_path)
    assert status == 0 and {path.name for path in snapshot(tmp_path)} == set(evaluate.FILES)
    described = [(row["method"], row["depth"], row["dimensions"]) for row in rows]
    assert described[:3] == [("default", "", "96"), ("paper", "3", "12"), ("mean", "", "0")]
    default, _, mean, pca = (float(row["test_rmse"]) for row in rows)
    volumes = np.stack([brain(n) for n in range(len(SPLITS))])
    assert mean == pytest.approx(
        np.sqrt(((volumes[12:] - volumes[:10].mean(0)) ** 2).mean((1, 2, 3))).mean() / 10, abs=1e-4
    )
    assert default == pytest.approx(rmse(trained.Autoencoder(run), volumes[12:]).mean(), abs=1e-4)
    assert max(default, pca) < mean / 2


def test_near_the_mean_code_distance_is_image_distance_but_for_brightness(run):
    coder = trained.Autoencoder(run)
    axis, code = (
        coder.model.brightness_axis.numpy(),
        np.random.default_rng(0).normal(0, 0.01, coder.code_size),
    )
    code -= (code @ axis) * axis
    average, other = coder.decode(np.stack([0 * code, code]))
    assert np.sqrt(((average - other) ** 2).mean()) / 10 == pytest.approx(np.linalg.norm(code), rel=0.1)
    brighter = np.linalg.norm(coder.encode(1.05 * average[None]))
    assert brighter == pytest.approx(np.sqrt(((0.05 * average) ** 2).mean()) / 10 / 4, rel=0.1)


def test_a_reconstruction_gives_its_code_back(run):
    coder = trained.Autoencoder(run)
    codes = coder.encode(brain(20)[None]) / 2
    with torch.inference_mode():
        assert np.linalg.norm(coder.encode(coder.decode(codes)) - codes) < np.linalg.norm(codes) / 10


@pytest.mark.parametrize("gain", [0.7, 1.5])
def test_a_brightness_that_training_never_saw(run, gain):
    coder, volumes = trained.Autoencoder(run), brain(20)[None]
    assert rmse(coder, gain * volumes) / gain < 1.5 * rmse(coder, volumes)


def test_one_training_scan_and_no_split_column(capsys, sheet, tmp_path):
    few = write_sheet(tmp_path / "few.csv", [[sheet.parent / f"${n}$.nii"] for n in range(3)], ["path"])
    assert cae(capsys, "train", few, "--out", tmp_path / "run", "--epochs", 1)[0] == 0
    status, (default, mean, _), _ = cae(capsys, "evaluate", tmp_path / "run", "--out", tmp_path / "out")
    assert status == 0 and float(default["test_rmse"]) < float(mean["test_rmse"])


def test_test_scans_and_voxel_order_do_not_change_a_run(sheet, paper_run, tmp_path):
    flipped = AFFINE @ np.array([[0, -1, 0, 15], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    rows = [
        [write(tmp_path / f"{n}.nii", brain(n)[::-1].swapaxes(0, 1), flipped), split]
        for n, split in enumerate(SPLITS[:12])
    ]
    again = train(write_sheet(tmp_path / "scans.csv", rows), tmp_path / "run", PAPER)
    assert again.description["preprocessing"] == {"shape": [*SHAPE], "affine": AFFINE.tolist(), "scale": 1000}
    assert (
        len({(folder / "weights.safetensors").read_bytes() for folder in (paper_run, tmp_path / "run")}) == 1
    )
    losses = [epoch["train_loss"] for epoch in again.metrics["history"]]
    assert losses[-1] < losses[0] / 2


def test_a_resumed_run_equals_an_unbroken_one(sheet, run, tmp_path):
    with (
        patch.object(Reconstruction, "scores", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train(sheet, tmp_path)
    with patch.object(Reconstruction, "initialise", side_effect=AssertionError):
        train(sheet, tmp_path, resume=True)
    assert (tmp_path / "weights.safetensors").read_bytes() == (run / "weights.safetensors").read_bytes()
    assert not list(tmp_path.glob(".*prepared*"))


def test_a_stricter_guard_does_not_strand_a_run(sheet, tmp_path):
    run, recipe = tmp_path / "run", replace(PAPER, epochs=1)
    with (
        patch.object(Reconstruction, "scores", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train(sheet, run, recipe, 1)
    with patch.object(guard.Guard, "fault", return_value="is refused"):
        train(sheet, run, recipe, 1, resume=True)
        with pytest.raises(PipelineError, match="has 3 faults"):  # the test scans alone
            evaluate.evaluate([run], tmp_path / "out")
        with pytest.raises(PipelineError, match="has 15 faults"):
            train(sheet, run, recipe, 2, resume=True, overwrite=True)


def test_every_bad_scan_is_listed(capsys, sheet, tmp_path):
    rows = [[row.path, row.columns["split"]] for row in sheets.read(sheet)]
    moved = AFFINE + np.array([[0, 0, 0, 40]] * 3 + [[0] * 4])
    rows[0][0] = write(tmp_path / "moved.nii", brain(0), moved)
    rows[-1][0] = write(tmp_path / "skull.nii", brain(14) + 600)
    status, _, err = cae(capsys, "train", write_sheet(tmp_path / "bad.csv", rows), "--out", tmp_path / "run")
    assert status == 1 and all(text in err for text in ("2 faults", "moved.nii", "skull.nii", "cae prepare"))
    assert not snapshot(tmp_path / "run")


def test_one_image_in_two_splits_is_refused(capsys, sheet, tmp_path):
    rows = [[row.path, row.columns["split"]] for row in sheets.read(sheet)]
    rows.append([write(tmp_path / "again.nii.gz", brain(0)), "test"])
    status, _, err = cae(capsys, "train", write_sheet(tmp_path / "leak.csv", rows), "--out", tmp_path / "run")
    assert status == 1 and "again.nii.gz, in test: is the same image" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--depth", 2], "add --recipe paper"), (["--recipe", "paper", "--depth", 4], "--depth of at most 3")],
)
def test_a_depth_that_cannot_be(capsys, sheet, tmp_path, options, message):
    status, _, err = cae(capsys, "train", sheet, "--out", tmp_path, *options)
    assert status == 1 and message in err


def test_a_training_scan_never_counts_as_unseen(capsys, sheet, paper_run, tmp_path):
    renamed = shutil.copy(sheet.parent / "$0$.nii", tmp_path / "copy.nii")
    new = write(tmp_path / "new.nii", brain(30))
    other = write_sheet(tmp_path / "other.csv", [[renamed, "test"], [new, "test"]])
    assert cae(capsys, "evaluate", paper_run, other, "--no-pca", "--out", tmp_path / "out")[0] == 0
    found = {row.path.name: row.columns["split"] for row in sheets.read(tmp_path / "out" / evaluate.ERRORS)}
    assert found == {"copy.nii": "train", "new.nii": "test"}


def test_a_training_scan_saved_again_is_refused(capsys, paper_run, tmp_path):
    other = write_sheet(tmp_path / "other.csv", [[write(tmp_path / "0.nii", brain(0).round()), "train"]])
    status, _, err = cae(capsys, "evaluate", paper_run, other, "--out", tmp_path / "out")
    assert status == 1 and "does not know, such as" in err


def test_new_scans_get_the_runs_baseline_and_no_seen_subject(capsys, paper_run, tmp_path):
    rows = [[write(tmp_path / f"{n}.nii", brain(n)), subject] for n, subject in ((30, "s0"), (31, "new"))]
    other = write_sheet(tmp_path / "other.csv", rows, ["path", "subject"])
    _, (_, mean), err = cae(capsys, "evaluate", paper_run, other, "--no-pca", "--out", tmp_path / "out")
    expected = np.sqrt(((brain(31) - np.mean([brain(n) for n in range(10)], 0)) ** 2).mean()) / 10
    assert "Leaving out 1" in err and float(mean["test_rmse"]) == pytest.approx(expected, abs=1e-4)


def test_a_scan_listed_twice_counts_once(sheet, paper_run, tmp_path):
    """Ten training rows that lack a scan are not the run's ten."""
    rows = [[sheet.parent / f"${n}$.nii", "test"] for n in (0, 0, *range(2, 10), 12, 12, 13, 14)]
    untidy = write_sheet(tmp_path / "untidy.csv", rows)
    with patch.multiple(evaluate.figures, slices=lambda *_: b"", profiles=lambda *_: b""):
        tidy, other = (
            [row["test_rmse"] for row in evaluate.evaluate([paper_run], tmp_path / s.stem, s, pca=False)]
            for s in (sheet, untidy)
        )
    assert tidy == other


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ({"subject": "'-A1"}, {"subject": "-a1"}),  # `split.csv` guards against formulas
        ({"subject": "7"}, {"subject": "7.0"}),
        (
            {"subject": "", "path": Path("sub-01_ses-1.nii")},
            {"subject": "", "path": Path("sub-01_ses-2.nii")},
        ),
    ],
)
def test_a_training_subject_is_known_again(sheet, paper_run, stored, given):
    known, rows = [seen.scans_of(paper_run)[0]._replace(**stored)], [sheets.read(sheet)[-1]._replace(**given)]
    assert seen.sides_in_run(rows, brain(14)[None], known).tolist() == [""]


def test_no_test_leaves_those_scans_unread(capsys, paper_run, tmp_path):
    with patch.object(scans, "read", wraps=scans.read) as read:
        _, rows, _ = cae(capsys, "evaluate", paper_run, "--no-test", "--no-pca", "--out", tmp_path)
    assert read.call_count == 12 and "val_rmse" in rows[0] and "test_rmse" not in rows[0]


def test_no_file_of_the_users_is_replaced(capsys, paper_run, tmp_path):
    (tmp_path / evaluate.TABLE).write_text("mine")
    status, _, err = cae(capsys, "evaluate", paper_run, "--out", tmp_path)
    assert status == 1 and "--overwrite" in err and (tmp_path / evaluate.TABLE).read_text() == "mine"
    status, _, err = cae(capsys, "train", paper_run / "split.csv", "--out", paper_run, "--overwrite")
    assert status == 1 and "overwrite its input" in err


def test_pca_equals_an_exact_one():
    volumes = np.stack([brain(n) for n in range(6)])
    with patch.object(baselines, "_WARPS", 0):
        pca = baselines.fit_pca(volumes, 4)
    samples = np.concatenate([volumes, volumes[:, ::-1]]).reshape(12, -1).astype(float)
    mean, unseen = samples.mean(0), brain(9)[None]
    axes = np.linalg.svd(samples - mean, full_matrices=False).Vh[:4]
    expected = (unseen.ravel() - mean) @ axes.T @ axes + mean
    np.testing.assert_allclose(pca.decode(pca.encode(unseen)).ravel(), expected, atol=1)


def test_a_strange_scan_is_fitted_no_worse_than_by_the_template(run):
    coder, volumes = trained.Autoencoder(run), np.stack([brain(20), 4 * brain(21), brain(22) * 0])
    volumes[0, :8] = 0
    unfitted = coder.decode(np.zeros((1, coder.code_size))) - volumes
    assert (rmse(coder, volumes) < np.sqrt((unfitted**2).mean((1, 2, 3))) / 10).all()
