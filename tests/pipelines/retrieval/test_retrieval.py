import numpy as np
import pytest

from qkernels.pipelines.cae.retrieval import likeness, measure
from qkernels.pipelines.errors import PipelineError

from .phantoms import cae


def test_scores_worked_out_on_paper():
    codes = {"line": np.array([[0.0], [1], [10], [11], [0.1], [0.2], [10.4], [5]])}
    gallery, queries = np.arange(5), np.arange(5, 8)
    ages = likeness("age", np.array([20, 30, 60, 80, np.nan, 22, 50, np.nan]), codes, gallery, queries, 2)
    assert [(s.measure, s.method, s.value, s.queries) for s in ages] == [
        ("age error", "line", ((2 + 8) / 2 + (10 + 30) / 2) / 2, 2),
        ("age error", "random", ((2 + 8 + 38 + 58) / 4 + (30 + 20 + 10 + 30) / 4) / 2, 2),
    ]
    sexes = likeness("sex", ["F", "F", "M", "F", "", "F", "M", ""], codes, gallery, queries, 2)
    assert [(s.measure, s.value) for s in sexes] == [("sex agreement", 0.75), ("sex agreement", 0.5)]


def test_neighbours_beat_chance_where_the_scans_show_age_and_sex(run, sheet, capsys):
    status, rows, _ = cae(capsys, "retrieval", run, sheet, "-k", 2)
    assert status == 0 and len(rows) == 12 and {row["queries"] for row in rows} == {"6"}
    value = {(row["measure"], row["method"]): float(row["value"]) for row in rows}
    for method in ("autoencoder", "PCA"):
        assert value["age error", method] < value["age error", "random"] / 2
        assert value["sex agreement", method] > 0.8
        assert value["noisy copy found", method] > 3 * value["noisy copy found", "random"]


def test_an_untidy_sheet_gives_the_same_scores(run, sheet, tmp_path):
    def scores(change, repeated):
        header, *lines = sheet.read_text().splitlines()
        lines = [f"{sheet.parent}/{line}" for line in lines]
        lines = [change(number, *line.rsplit(",", 2)) for number, line in enumerate(lines)]
        (tmp_path / "scans.csv").write_text("\n".join([header, *map(",".join, lines + lines[repeated])]))
        return measure(run, tmp_path / "scans.csv", count=2)

    tidy = scores(lambda n, start, age, sex: (start, age, sex) if n % 5 else (start, "", ""), slice(0))
    untidy = scores(
        lambda n, start, age, sex: (
            (start, age, sex if n % 3 else sex.lower()) if n % 5 else (start, ">89", "n/a")
        ),
        slice(14, 22),
    )
    assert untidy == tidy and tidy[0].measure == "age error"


def test_an_index_s_model_does_not_know_its_training_scans(archive, sheet):
    with pytest.raises(PipelineError, match=r"no split\.csv.*cae train"):
        measure(archive / "model", sheet)


def test_training_scans_are_never_queries(run, sheet, tmp_path):
    relabelled = tmp_path / "scans.csv"
    relabelled.write_text("path,split\n" + "".join(f"{sheet.parent}/scans/{n}.nii,test\n" for n in range(16)))
    with pytest.raises(PipelineError, match="16 of the run's training scans and 0 test scans"):
        measure(run, relabelled)
