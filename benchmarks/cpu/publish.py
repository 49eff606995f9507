"""Make the README's chart and the tables of docs/performance.md from `anynorm bench`'s results.

    python -m benchmarks.cpu.publish AVX512.json AVX2.json [--docs DIR]

Each file is a run for one instruction set. The chart is speed.svg, with a column for each. A table
replaces what stands between `<!-- bench: NAME -->` and the next `<!-- /bench -->`, where NAME is
`setting`, `means` or `losses`.
"""

import argparse
import re
from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from anynorm._bench import report
from anynorm._bench.contender import OURS
from anynorm._bench.results import best_peer, like_for_like, speedup

MARKED = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- /bench -->)", re.DOTALL)
INSTRUCTION_SETS = {512: "AVX-512", 256: "AVX2", 128: "NEON"}  # By the bits in a vector.
PEERS = {
    "eager": "PyTorch",
    "compile": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "jax": "JAX",
    "onednn": "oneDNN",
    "openvino": "OpenVINO",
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


def load(paths):
    """The results of each run, by the name of its instruction set."""
    runs = {}
    for path in paths:
        results = report.load_of_cpu(path)
        bits = results["machine"]["vector_bits"]
        name = INSTRUCTION_SETS.get(bits, f"{bits}-bit")
        if name in runs:
            raise ValueError(f"{path} is a second run for {name}")
        for row in results["rows"]:
            # Such a row would silently drop out of the means and the losses.
            if any("failure" in row["contenders"].get(each, {}) for each in OURS):
                raise ValueError(f"in {path}, anynorm failed on {row['case']}")
        if not leads(results):
            raise ValueError(f"{path} has no case that both anynorm and a peer ran")
        runs[name] = results
    return runs


def leads(results):
    """The rows that have a lead with the run's first allocator, by case, each with that lead."""
    allocator = results["allocators"][0]
    return {
        row["case"]: (row, lead) for row in results["rows"] if (lead := speedup(row, allocator))
    }


def setting(runs):
    return "\n".join(
        f"- **{name}:** {' '.join(report.setting(results).splitlines())}"
        for name, results in runs.items()
    )


def means(runs):
    """Geometric means of the lead over the fastest peer of each case, and over eager PyTorch."""
    rows = []
    for name, results in runs.items():
        for allocator in results["allocators"]:
            figures = [
                report.mean_speedup(results, rows_set, allocator, over)
                for over in (None, "eager")
                for rows_set in TITLES
            ]
            rows.append([name, allocator, *map(ratio, figures)])
    heads = [
        f"{title}, over {over}:" for over in ("best peer", "eager") for title in TITLES.values()
    ]
    return report.table(["Instruction set", "Allocator", *heads], rows)


def losses(runs):
    """Each case in which some peer is faster, with the allocator under which it loses most."""
    rows = []
    for name, results in runs.items():
        lost = []
        for row in results["rows"]:
            found = {each: lead for each in results["allocators"] if (lead := speedup(row, each))}
            alike = {each: like_for_like(row, each) for each in found}
            least = {each: min(lead, alike[each] or lead) for each, lead in found.items()}
            worst = min(least, key=least.get, default=None)
            if worst and least[worst] < 1:
                peer = PEERS[best_peer(row, worst)]
                cells = [name, label(row), worst, peer, ratio(found[worst]), ratio(alike[worst])]
                lost.append((found[worst], cells))
        rows += [cells for _, cells in sorted(lost)]
    heads = ["Instruction set", "Case", "Allocator", "Best peer", "Lead:", "Like for like:"]
    return report.table(heads, rows) or "No peer is faster in any case."


TABLES = {"setting": setting, "means": means, "losses": losses}


def fill(page, runs):
    names = [found[2] for found in MARKED.finditer(page)]
    if not names or not set(names) <= TABLES.keys():
        raise ValueError(
            f"the page's markers are {', '.join(names) or 'missing'}, "
            f"but must be some of {', '.join(TABLES)}"
        )
    return MARKED.sub(lambda found: f"{found[1]}{TABLES[found[2]](runs)}\n{found[3]}", page)


def chart(runs):
    """A panel for each set and run. A case has the same line in every run's panel."""
    by_run = {name: leads(results) for name, results in runs.items()}
    # The first run that has a case decides its place.
    cases = {case: each for found in reversed(by_run.values()) for case, each in found.items()}
    ordered = [row for row, _ in sorted(cases.values(), key=lambda each: each[1])]
    sets = {name: rows for name in TITLES if (rows := [r for r in ordered if r["set"] == name])}
    size = 4.6 + 2.7 * len(runs), 1.2 + 0.4 * len(sets) + 0.165 * len(ordered)
    figure = Figure(size, layout="constrained")
    heights = [len(rows) for rows in sets.values()]
    panels = figure.subplots(
        len(sets), len(runs), sharex=True, sharey="row", squeeze=False, height_ratios=heights
    )
    for column, (name, results) in zip(panels.T, runs.items(), strict=True):
        allocator = results["allocators"][0]
        for axes, (rows_set, rows) in zip(column, sets.items(), strict=True):
            draw_bars(axes, rows, by_run[name], allocator)
            mean = report.mean_speedup(results, rows_set, allocator)
            ending = f": {mean:.1f}x" if mean else ""
            axes.set_title(f"{TITLES[rows_set]}, {name}{ending}", loc="left", weight="bold", size=9)
        machine = f"{results['machine']['cpu']}, {results['threads']} threads"
        column[-1].set_xlabel(f"{machine}, {allocator} allocator", color=FAINT)
    figures = [lead for found in by_run.values() for _, lead in found.values()]
    least, most = min(*figures, 1), max(*figures, 2)
    shared = panels[-1, 0]
    shared.set_xlim(least / 1.1, most * (most / least) ** 0.6)  # With room for the last label.
    shared.xaxis.set(major_locator=ticker.LogLocator(2), minor_locator=ticker.NullLocator())
    shared.xaxis.set_major_formatter("{x:g}x")
    meaning = "Speed over the fastest peer of each case. Titles: geometric means without tiny rows."
    figure.supxlabel(meaning, color=FAINT, size=8)
    return figure


def draw_bars(axes, rows, found, allocator):
    """A bar for each of `rows` that is among a run's `leads`, with the name of its fastest peer."""
    for place, case in enumerate(each["case"] for each in rows):
        if case in found:
            row, lead = found[case]
            axes.barh(place, lead - 1, 0.72, left=1, color=WIN if lead >= 1 else LOSS)
            text = f"{ratio(lead)} {PEERS[best_peer(row, allocator)]}"
            offset = {"xytext": (4, 0), "textcoords": "offset points"}
            axes.annotate(text, (max(lead, 1), place), va="center", **offset)
    axes.set_yticks(range(len(rows)), map(label, rows))
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set(xscale="log", ylim=(-0.7, len(rows) - 0.3), axisbelow=True)
    axes.grid(axis="x", color="#e6e8eb")
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)


def ratio(figure):
    return f"{figure:.2f}x" if figure else ""


def label(row):
    text = re.sub(r" groups=\d+| no_affine", "", row["case"])
    for long, short in SHORT.items():
        text = text.replace(long, short)
    return f"{text} (tiny)" if row["size"] == "tiny" else text


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="one file for each instruction set")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    arguments = parser.parse_args(argv)
    page = arguments.docs / "performance.md"
    try:
        runs = load(arguments.results)
        page.write_text(fill(page.read_text(), runs))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    # Text stays text, and the same results give the same file.
    with rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "anynorm"}):
        chart(runs).savefig(arguments.docs / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
