import numpy as np
import pytest

from qkernels.pipelines.cae import clusters, columns
from qkernels.pipelines.errors import PipelineError

from .phantoms import cae


def test_separate_groups_are_found_and_numbered_by_size():
    sizes = [10, 30, 20]
    codes = np.random.default_rng(0).normal(size=(60, 8)) + 20 * np.repeat(np.eye(3, 8), sizes, axis=0)
    labels, silhouette = clusters._clustered(codes, None, seed=0)
    assert labels.tolist() == np.repeat([3, 1, 2], sizes).tolist() and silhouette > 0.8
    with pytest.raises(PipelineError, match="2 to 59"):
        clusters._clustered(codes, 60, seed=0)
    with pytest.raises(PipelineError, match="3 different scans"):
        clusters._clustered(codes[[0, 1, 1, 0]], None, seed=0)


def test_the_map_takes_any_column(archive, tmp_path, capsys):
    pictures = set()
    for colour in ([], ["--colour", " Age"], ["--color", "sex"]):
        options = ["--picture", tmp_path / "map.png", "--clusters", 3, "--overwrite", *colour]
        status, rows, _ = cae(capsys, "map", archive, *options)
        assert status == 0 and list(rows[0]) == ["path", "cluster", "x", "y", "split", "age", "sex"]
        pictures.add((tmp_path / "map.png").read_bytes())
    assert len(pictures) == 3 and len(rows) == 24 and {row["cluster"] for row in rows} == {"1", "2", "3"}
    ages, *axes = ([float(row[name]) for row in rows] for name in ("age", "x", "y"))
    assert max(abs(np.corrcoef(ages, axis)[0, 1]) for axis in axes) > 0.7
    with pytest.raises(PipelineError, match="no column 'height': choose from split, age, sex, cluster"):
        clusters.code_map(archive, colour="height")


def test_numbers_and_categories():
    ages = columns.values("age", ["38,5", "", "NA", "7", "1e2", "-"])
    np.testing.assert_equal(ages, [38.5, np.nan, np.nan, 7, 100, np.nan])
    for cells in (["1", "2", "", "1"], ["1", "2", "3", "III"], ["+", "-", "none"], ["1_1", "1_2", "2_1"]):
        assert columns.values("kind", cells) == cells
    assert columns.values("sex", ["F", "n/a", "M", "NaN", "f"]) == ["F", "", "M", "", "F"]


def test_a_comma_that_may_mark_thousands_is_refused():
    with pytest.raises(PipelineError, match=r"'1,204' in the column 'ml'.*thousands"):
        columns.values("ml", ["987", "1,204", "1,350"])
    assert columns.values("litres", ["0,987", "1,204", "1,35"]).tolist() == [0.987, 1.204, 1.35]


def test_a_stray_word_leaves_a_column_of_numbers(capsys):
    ages = columns.values("age", ["61", "90+", "62", "70", "88", "89", "90+"])
    np.testing.assert_equal(ages, [61, np.nan, 62, 70, 88, 89, np.nan])
    assert "'90+' count as missing" in capsys.readouterr().err
