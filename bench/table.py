"""Results as a Markdown table."""

from statistics import geometric_mean


def markdown(rows):
    """`rows` are dicts; a column that a row lacks stays blank."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, ["---"] * len(columns), *([str(row.get(key, "")) for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _times(ratio):
    return f"{ratio:.2f}×" if ratio else ""


def speed_table(groups):
    """`groups` maps a title to its `Result`s. Each group ends with its geometric mean."""
    rows = []
    for title, results in groups.items():
        rows += [
            {
                "Call": r.name,
                "Ours, ms": f"{r.times['ours'] * 1e3:.3f}",
                "Stock, ms": f"{r.times[r.rival] * 1e3:.3f}",
                "Fastest stock form": r.rival,
                "Ratio": _times(r.ratio),
                "Channels-last": _times(r.channels_last_ratio),
                "GFLOP/s": f"{r.flops / r.times['ours'] / 1e9:,.0f}" if r.flops else "",
                **r.notes,
            }
            for r in results
        ]
        last = [r.channels_last_ratio for r in results if r.channels_last_ratio]
        if len(results) > 1:
            mean, mean_last = geometric_mean(r.ratio for r in results), last and geometric_mean(last)
            rows.append(
                {"Call": f"**{title}**", "Ratio": f"**{_times(mean)}**", "Channels-last": _times(mean_last)}
            )
    return markdown(rows)
