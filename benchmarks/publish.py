"""Make the README's chart and the tables of docs/performance.md from `anynorm bench`'s results.

    python benchmarks/publish.py RESULTS.json [--docs DIR]

The chart is speed.svg. A table replaces what stands between `<!-- bench: NAME -->` and the next
`<!-- /bench -->`, where NAME is a key of `tables`.
"""

import argparse
import re
from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from anynorm._bench import report
from anynorm._bench.results import best_peer, read, speedup

MARKED = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- /bench -->)", re.DOTALL)
PEERS = {
    "eager": "PyTorch",
    "compile": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "jax": "JAX",
    "onednn": "oneDNN",
}
TITLES = {"plain": "Norms alone", "fused": "With fusions"}
SHORT = {
    " contiguous": "",
    "channels_last": "ch.-last",
    "last axis strided": "transposed",
    "bfloat16": "bf16",
    "float": "f",
    " forward": "",
    " both": ", +grad",
}
WIN, LOSS, INK, FAINT = "#2a78b5", "#d1603d", "#24292f", "#6e7781"


def tables(results):
    found = {name: report.summary(results, name) for name in results["allocators"]}
    parts = (
        report.setting,
        report.targets,
        report.alike,
        report.peers,
        report.failures,
        report.scaling,
    )
    return found | {part.__name__: part(results) for part in parts}


def fill(page, results):
    made = tables(results)
    return MARKED.sub(lambda found: f"{found[1]}{made[found[2]]}\n{found[3]}", page)


def chart(results):
    """A bar for each row: its lead over its fastest peer, which is named."""
    allocator = results["allocators"][0]
    timed = [row for row in results["rows"] if speedup(row, allocator)]
    timed.sort(key=lambda row: speedup(row, allocator))
    sets = {name: rows for name in TITLES if (rows := [r for r in timed if r["set"] == name])}
    figure = Figure((8.6, 1.2 + 0.4 * len(sets) + 0.165 * len(timed)), layout="constrained")
    heights = [len(rows) for rows in sets.values()]
    panels = figure.subplots(len(sets), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, rows) in zip(panels, sets.items(), strict=True):
        leads = [speedup(row, allocator) for row in rows]
        colours = [WIN if lead >= 1 else LOSS for lead in leads]
        axes.barh(range(len(rows)), [lead - 1 for lead in leads], 0.72, left=1, color=colours)
        for place, (row, lead) in enumerate(zip(rows, leads, strict=True)):
            text = f"{lead:.2f}x {PEERS[best_peer(row, allocator)]}"
            offset = {"xytext": (4, 0), "textcoords": "offset points"}
            axes.annotate(text, (max(lead, 1), place), va="center", **offset)
        axes.set_yticks(range(len(rows)), map(label, rows))
        mean = report.mean_speedup(results, name, allocator)
        ending = f": {mean:.1f}x in the geometric mean" if mean else ""
        axes.set_title(TITLES[name] + ending, loc="left", weight="bold", size=9.5)
        axes.axvline(1, color=INK, linewidth=0.8)
        axes.set(xscale="log", ylim=(-0.7, len(rows) - 0.3), axisbelow=True)
        axes.grid(axis="x", color="#e6e8eb")
        axes.tick_params(which="both", length=0)
        axes.spines[:].set_visible(False)
    least, most = min(speedup(timed[0], allocator), 1), max(speedup(timed[-1], allocator), 2)
    axes.set_xlim(least / 1.1, most * (most / least) ** 0.45)  # With room for the last label.
    axes.xaxis.set(major_locator=ticker.LogLocator(2), minor_locator=ticker.NullLocator())
    axes.xaxis.set_major_formatter("{x:g}x")
    setting = f"{results['machine']['cpu']}, {results['threads']} threads, {allocator} allocator"
    meaning = "Speed over the fastest peer of each case; the means leave out tiny rows"
    axes.set_xlabel(f"{meaning}\n{setting}", color=FAINT)
    return figure


def label(row):
    text = re.sub(r" groups=\d+| no_affine", "", row["case"])
    for long, short in SHORT.items():
        text = text.replace(long, short)
    return text + " (tiny)" * (row["size"] == "tiny")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    arguments = parser.parse_args(argv)
    results, page = read(arguments.results), arguments.docs / "performance.md"
    if not MARKED.search(text := page.read_text()):
        parser.error(f"{page} has no markers")
    page.write_text(fill(text, results))
    # Text stays text, and the same results give the same file.
    with rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "anynorm"}):
        chart(results).savefig(arguments.docs / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
