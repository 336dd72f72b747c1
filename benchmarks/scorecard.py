"""Turns the figures of one comparison into a table of ratios and a chart.

`python benchmarks/scorecard.py RESULTS.json CHART.svg` prints and draws a saved comparison again.
"""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from rich import box
from rich.table import Column, Table

from server.terminal import console

OURS, LLAMA, PEFT, LIMIT, BOUND = "lora-cache", "llama.cpp", "PEFT", "limit", "bound"

# This is the format of llama.cpp that each value of --quantize is compared with.
LLAMA_FORMATS = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}

# The figures hold every run's value, keyed by row and then by who was measured.
Figures = dict[str, dict[str, list[float]]]


class Ratio(NamedTuple):
    label: str
    row: str  # The row that holds this server's figure.
    divisor: tuple[str, str] | None  # The row and the column to divide by. None leaves the figure as it is.
    unit: str


RATIOS = (
    Ratio("distinct, against llama.cpp", "distinct", ("distinct", LLAMA), "x"),
    Ratio("distinct, against PEFT", "distinct", ("distinct", PEFT), "x"),
    Ratio("distinct, against the limit", "distinct", ("distinct", LIMIT), "%"),
    Ratio("distinct, against our own base", "distinct", ("base", OURS), "%"),
    Ratio("single, against llama.cpp", "single", ("single", LLAMA), "x"),
    Ratio("base, against llama.cpp", "base", ("base", LLAMA), "x"),
    Ratio("identical, against llama.cpp", "identical", ("identical", LLAMA), "x"),
    Ratio("Zipf, many adapters against few", "zipf-many", ("zipf-few", OURS), "%"),
    Ratio("long prefill, against llama.cpp", "long-prefill", ("long-prefill", LLAMA), "x"),
    Ratio("decode after it, against llama.cpp", "long-decode", ("long-decode", LLAMA), "x"),
    Ratio("first start", "first-start", None, " s"),
    Ratio("later start", "later-start", None, " s"),
    Ratio("peak memory, against its bound", "memory", ("memory", BOUND), "%"),
    Ratio("the same with full tiers (Zipf)", "zipf-memory", ("zipf-memory", BOUND), "%"),
)


def ratios(figures: Figures) -> dict[str, float]:
    """Returns each ratio whose figures were all measured, by its label."""
    medians = {(row, who): median(values) for row, measured in figures.items() for who, values in measured.items()}
    return {
        ratio.label: medians[ratio.row, OURS] / (medians[ratio.divisor] if ratio.divisor else 1)
        for ratio in RATIOS
        if (ratio.row, OURS) in medians and (ratio.divisor is None or ratio.divisor in medians)
    }


def print_ratios(figures: Figures) -> None:
    table, values = Table("", Column("Measured", justify="right"), box=box.SIMPLE_HEAD), ratios(figures)
    for ratio in RATIOS:
        table.add_row(ratio.label, _written(values.get(ratio.label), ratio.unit))
    console().print(table)


def draw_chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figures, users = results["figures"], results["load"]["users"]
    titles = {
        "distinct": f"{users} requests\n{users} adapters",
        "identical": f"{users} requests\n1 adapter",
        "base": f"{users} requests\nno adapter",
        "single": "1 request\n1 adapter",
        "single-base": "1 request\nno adapter",
    }
    rows = [row for row in titles if row in figures]
    colours = {OURS: "#2563eb", LLAMA: "#f59e0b", PEFT: "#9ca3af"}
    figure = Figure(figsize=(8.4, 4.0), layout="constrained", facecolor="white")
    axes, width, handles = figure.subplots(), 0.27, {}
    for place, row in enumerate(rows):
        present = [who for who in colours if who in figures[row]]
        for index, who in enumerate(present):
            centre = place + (index - (len(present) - 1) / 2) * width
            handles[who] = axes.bar(centre, median(figures[row][who]), 0.92 * width, color=colours[who])
            behind = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
            weight = "bold" if who == OURS else "normal"
            axes.bar_label(handles[who], fmt="{:,.0f}", padding=2, fontsize=9, fontweight=weight, bbox=behind)
        if LIMIT in figures[row]:
            ends = (place - 1.5 * width, place + 1.5 * width)
            handles[LIMIT] = axes.hlines(figures[row][LIMIT][0], *ends, colors="#6b7280", linestyles="dotted")
    quantize = results["options"]["quantize"]
    formats = {OURS: quantize or "bfloat16", LLAMA: LLAMA_FORMATS[quantize], PEFT: "float32"}
    names = {**{who: f"{who}, {formats[who]}" for who in colours}, LIMIT: "the hardware's limit"}
    shown = [who for who in names if who in handles]
    axes.legend([handles[who] for who in shown], [names[who] for who in shown], frameon=False, loc="upper right")
    axes.set_xticks(range(len(rows)), [titles[row] for row in rows])
    axes.tick_params(axis="x", length=0)
    axes.set_ylabel("Output tokens a second")
    axes.margins(y=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{Path(results['model']).name} on {results['hardware']['cores']} CPU cores", loc="left", pad=10)
    # A fixed salt and no date make the same figures give the same file.
    with rc_context({"svg.hashsalt": OURS}):
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)


def _written(value: float | None, unit: str) -> str:
    if value is None:
        return "not measured"
    return f"{100 * value:.3g}%" if unit == "%" else f"{value:.3g}{unit}"


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    print_ratios(saved["figures"])
    draw_chart(saved, Path(sys.argv[2]))
