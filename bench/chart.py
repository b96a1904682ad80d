"""`python -m bench.chart` draws the README's chart from the first table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"Eager": "#7fb2d9", "Eager and compiled": "#1f5f99"}


def main():
    summary = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n## ")[0]
    rows = re.findall(r"^\| (.+) \| (.+) \| ([\d.]+)× \|$", summary, re.MULTILINE)
    rows.sort(key=lambda row: float(row[2]))
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for rivals, colour in COLOURS.items():
        places, ratios = zip(
            *[(n, float(row[2])) for n, row in enumerate(rows) if row[1] == rivals], strict=True
        )
        axes.bar_label(axes.barh(places, ratios, color=colour, label=rivals), fmt="%.1f×", padding=3)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Speed-up over the fastest stock form, on a CPU", xmargin=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Rivals", loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qkernels"}):
        figure.savefig(DOCS / "speed-ups.svg", metadata={"Date": None})
    return figure


if __name__ == "__main__":
    main()
