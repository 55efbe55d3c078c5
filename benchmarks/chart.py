"""Draws the manual's chart from the kernels suite's JSON: `python -m benchmarks.chart rows.json chart.svg`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.workloads.attention import KERNELS

PASSES = {"forward": "Forward", "both": "Forward and backward"}
COLOURS = {"sparsa": "#1f6feb", "FlashAttention-4": "#2da44e", "cuDNN": "#a0a7b0", "FlexAttention": "#e8912d"}
_BAR_HEIGHT = 0.21


def best_times(row: dict[str, Any]) -> dict[str, float]:
    """The quickest time of each series that ran."""
    times = {"sparsa": row["ours"]}
    for name, time in row["peers"].items():
        series = "FlexAttention" if name.startswith("flex") else name
        times[series] = min(time, times.get(series, time))
    return times


def draw_pass(axes: Axes, cases: list[str], rows: list[dict[str, Any] | None]) -> None:
    for place, row in enumerate(rows):
        if row is None:
            continue
        times = best_times(row)
        best_peer = min((time for name, time in times.items() if name != "sparsa"), default=row["ours"])
        for offset, (series, colour) in enumerate(COLOURS.items()):
            if series in times:
                speed = best_peer / times[series]
                bars = axes.barh(place + (offset - 1.5) * _BAR_HEIGHT, speed, _BAR_HEIGHT, color=colour, label=series)
                label = f"{times[series]:.3g} ms" + (f" ({speed:.2f}x)" if series == "sparsa" else "")
                axes.bar_label(bars, [label], padding=2, fontsize=7)
    axes.set_yticks(range(len(cases)), cases)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xlabel("Speed against the best peer")
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="+", help="files written by --json; later rows replace earlier ones"
    )
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    results = [json.loads(path.read_text()) for path in arguments.results]
    rows = {row["case"]: row for result in results for row in result["rows"] if row["suite"] == "kernels"}
    cases = [case for case in KERNELS if case.startswith(("window", "documents", "blocks"))]
    cases = [case for case in cases if any(f"{case}/{name}" in rows for name in PASSES)]
    if not cases:
        parser.error("the results hold none of the kernels suite's main rows")

    figure = Figure(figsize=(10, 1.6 + 0.62 * len(cases)), layout="constrained")
    legend = {}
    for axes, (name, title) in zip(figure.subplots(1, 2, sharey=True), PASSES.items(), strict=True):
        draw_pass(axes, cases, [rows.get(f"{case}/{name}") for case in cases])
        axes.set_title(title)
        legend.update((label, handle) for handle, label in zip(*axes.get_legend_handles_labels(), strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(f"Attention on {results[-1]['machine']['device']}")
    # A fixed salt and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "sparsa", "svg.fonttype": "none"}):
        figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
