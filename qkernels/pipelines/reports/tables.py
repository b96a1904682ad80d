"""The rows that the commands report, and their CSV and Markdown forms."""

import statistics
from collections.abc import Sequence
from io import StringIO
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..published import paper
from ..storage import sheets

Row = dict[str, Any]


def run_rows(metrics: dict[str, Any]) -> list[Row]:
    """One row for each scored split of a run."""
    rows = []
    for split in ("val", "test"):
        if scores := metrics.get(split):
            low, high = scores["auc_interval"]
            others = {key: scores[key] for key in ("accuracy", "balanced_accuracy", "majority_accuracy")}
            rows.append({"split": split, "auc": scores["auc"], "auc_low": low, "auc_high": high, **others})
    return rows


def comparison_row(
    dataset: str, model: str, size: int, split: str, runs: Sequence[dict[str, Any]], peak_bytes: int
) -> Row:
    """Means and sample deviations over the runs' metrics, beside the paper's."""
    row: Row = {"dataset": dataset, "size": size, "model": model, "split": split, "runs": len(runs)}
    samples = {key: [run[split][key] for run in runs] for key in ("accuracy", "auc", "balanced_accuracy")}
    for key, values in (samples | {"seconds": [run["train_seconds"] for run in runs]}).items():
        row[key] = statistics.fmean(values)
        row[f"{key}_sd"] = statistics.stdev(values) if len(values) > 1 else None
    row["majority_accuracy"] = runs[0][split]["majority_accuracy"]
    row["parameters"], row["peak_mib"] = runs[0]["parameters"], peak_bytes / 2**20
    published = paper.published(dataset, model, size)
    return row | {f"paper_{key}": published and getattr(published, key) for key in paper.Published._fields}


def as_csv(rows: Sequence[Row]) -> str:
    cells = ([round(v, 4) if isinstance(v, float) else v for v in row.values()] for row in rows)
    return sheets.as_csv(list(rows[0]), cells)


def _spread(row: Row, key: str, digits: int, scale: int = 1) -> str:
    values = (row[key], row[f"{key}_sd"])
    return " ± ".join(f"{scale * value:.{digits}f}" for value in values if value is not None)


def _cells(row: Row, with_paper: bool) -> dict[str, str]:
    cells = {
        "Data set": row["dataset"],
        "Model": row["model"],
        "Runs": str(row["runs"]),
        "Accuracy (%)": _spread(row, "accuracy", 2, 100),
        "AUC": _spread(row, "auc", 3),
        "Time (s)": _spread(row, "seconds", 1),
        "Parameters": f"{row['parameters']:,}",
        "Peak memory (MiB)": f"{row['peak_mib']:,.0f}",
    }
    if with_paper:
        cells["Paper's accuracy (%)"] = _spread(row, "paper_accuracy", 2, 100)
        cells["Paper's time (s, A100)"] = _spread(row, "paper_seconds", 0)
    return cells


def as_markdown(rows: Sequence[Row], caption: str) -> str:
    with_paper = any(row["paper_accuracy"] for row in rows)
    table = Table(*_cells(rows[0], with_paper), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*_cells(row, with_paper).values())
    text = StringIO()
    Console(file=text, width=400, color_system=None, markup=False, force_jupyter=False).print(table)
    return f"{caption}\n\n{text.getvalue().strip()}\n"
