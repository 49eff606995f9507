"""Results as Markdown tables, padded so that they read well in a terminal too."""

from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from .contender import OURS, PEERS
from .results import (
    HOST,
    THREADS,
    Results,
    Row,
    best_peer,
    is_of_gpu,
    like_for_like,
    read,
    seconds,
    speedup,
    two_threads,
)


def load(path: Path) -> Results:
    """Stored results. A file counts as damaged if its report cannot be written."""
    results = read(path)
    try:
        report(results).encode()
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks the key {error}") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return results


def load_of_cpu(path: Path) -> Results:
    results = load(path)
    if is_of_gpu(results):
        raise ValueError(f"{path} has the results of a GPU, not of a CPU")
    return results


def report(results: Results) -> str:
    first = results["allocators"][0]
    tables = _gpu_tables(results) if is_of_gpu(results) else _cpu_tables(results, first)
    parts = [f"{title}\n\n{text}" for title, text in tables.items() if text]
    return "\n\n".join([setting(results), *parts])


def _gpu_tables(results: Results) -> dict[str, str]:
    return {
        "Microseconds on the device (and error)": peers(results, "default"),
        "Microseconds on the host": peers(results, HOST),
        "Without a time": failures(results),
        "On the device": summary(results, "default"),
    }


def _cpu_tables(results: Results, first: str) -> dict[str, str]:
    tables = {
        f"Microseconds (and error), with the {first} allocator": peers(results, first),
        "Without a time": failures(results),
    }
    for allocator in results["allocators"]:
        tables[f"With the {allocator} allocator"] = summary(results, allocator)
    tables["Scaling"] = scaling(results)
    return tables


def setting(results: Results) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    if is_of_gpu(results):
        hardware = f"{machine['gpu']}, hosted by {machine['cpu']}"
    else:
        vectors = f"{machine['target']}, {machine['vector_bits']}-bit vectors"
        hardware = f"{machine['cpu']} ({vectors}), {results['threads']} thread(s)"
    lines = [
        f"{hardware}, {results['rounds']} round(s), {results['date']}.",
        f"Versions: {versions}.",
    ]
    if variables := results.get("environment"):
        lines.append(f"Environment: {' '.join(f'{k}={v}' for k, v in variables.items())}")
    if results["absent"]:
        lines.append(f"Not found: {', '.join(results['absent'])}.")
    return "\n".join(lines)


def summary(results: Results, allocator: str) -> str:
    """A table of anynorm's time in each case, against the fastest peer's and the baseline's."""
    on_gpu = is_of_gpu(results)
    baseline = "copy" if on_gpu else "limit"

    def cells(row: Row) -> list[str]:
        ours, peer = seconds(row, "anynorm", allocator), best_peer(row, allocator)
        return [
            f"{row['set']}, {row['size']}",
            row["case"],
            _micro(ours),
            _number(ours and row["bytes"] / ours / 1e9, ".1f"),
            peer or "",
            _micro(seconds(row, peer or "", allocator)),
            _number(speedup(row, allocator), ".2f"),
            _number(speedup(row, allocator, "eager"), ".2f"),
            _number(speedup(row, allocator, baseline), ".0%"),
            _number(row["contenders"].get("anynorm", {}).get("error"), ".0e"),
            _number(
                speedup(row, allocator, "compile") if on_gpu else like_for_like(row, allocator),
                ".2f",
            ),
        ]

    heads = ["Set", "Case", "µs:", "GB/s:", "Best peer", "Its µs:", "Lead:", "Over eager:"]
    heads += [f"Of {baseline}:", "Error:", "Over compile:" if on_gpu else "Like for like:"]
    text = table(heads, list(map(cells, results["rows"])))
    means = [
        f"{name} rows {lead:.2f}x the best peer"
        + _number(mean_speedup(results, name, allocator, "eager"), ".2f", " and {}x eager")
        for name in ("plain", "fused")
        if (lead := mean_speedup(results, name, allocator))
    ]
    if means:
        text += f"\n\nGeometric means without the tiny rows: {'; '.join(means)}."
    return text


def mean_speedup(
    results: Results, set: str, allocator: str, over: str | None = None
) -> float | None:
    rows = [row for row in results["rows"] if row["set"] == set and row["size"] != "tiny"]
    figures = [figure for row in rows if (figure := speedup(row, allocator, over))]
    return geometric_mean(figures) if figures else None


def peers(results: Results, key: str) -> str:
    """Every contender's time under `key`, which is an allocator or `HOST`."""
    entered = {name for row in results["rows"] for name in row["contenders"]}
    names = [name for name in (*OURS, *PEERS, "limit", "copy") if name in entered]

    def cell(row: Row, name: str) -> str:
        found = row["contenders"].get(name, {})
        if not found:
            return ""
        missing = "wrong" if found.get("failure", "").startswith("wrong") else "-"
        time = _micro(seconds(row, name, key)) or missing
        return time if key == HOST else time + _number(found.get("error"), ".0e", " ({})")

    rows = [[row["case"], *(cell(row, name) for name in names)] for row in results["rows"]]
    return table(["Case", *(f"{name}:" for name in names)], rows)


def failures(results: Results) -> str:
    cases = defaultdict(list)
    for row in results["rows"]:
        checks = {key: row.get(key, {}) for key in (*THREADS.values(), "tenfold")}
        for name, found in (row["contenders"] | checks).items():
            if "failure" in found:
                cases[name, found["failure"]].append(row["case"])
    return "\n".join(
        f"- {name}, {each[0] if len(each) == 1 else f'{len(each)} cases'}: {reason}"
        for (name, reason), each in sorted(cases.items())
    )


def scaling(results: Results) -> str:
    threads, tenfold = [], []
    for row in results["rows"]:
        if pair := two_threads(row, "anynorm"):
            pairs = pair, two_threads(row, "direct")
            ratios = (_number(each and each[0] / each[1], ".2f") for each in pairs)
            threads.append([row["case"], *map(_micro, pair), *ratios])
        if "seconds" in row.get("tenfold", {}):
            (small, large), scratch = row["tenfold"]["seconds"], row["tenfold"]["scratch"]
            times = [_micro(small), _micro(large), f"{large / small:.1f}"]
            tenfold.append([row["case"], *times, *(f"{each / 1e3:,.0f}" for each in scratch)])
    tables = [
        table(["Case", "One thread, µs:", "Two, µs:", "Ratio:", "Direct:"], threads),
        table(["Case", "µs:", "Tenfold, µs:", "Ratio:", "Scratch, kB:", "Tenfold, kB:"], tenfold),
    ]
    return "\n\n".join(filter(None, tables))


def table(heads: list[str], rows: list[list[str]]) -> str:
    """A Markdown table. A heading that ends in a colon aligns its column to the right."""
    if not rows:
        return ""
    right = [head.endswith(":") for head in heads]
    lines = [[head.removesuffix(":") for head in heads], *rows]
    widths = [max(2, *map(len, column)) for column in zip(*lines, strict=True)]
    rules = [(":" if r else "-").rjust(w, "-") for w, r in zip(widths, right, strict=True)]
    lines.insert(1, rules)

    def line(cells: list[str]) -> str:
        columns = zip(cells, widths, right, strict=True)
        return f"| {' | '.join(c.rjust(w) if r else c.ljust(w) for c, w, r in columns)} |"

    return "\n".join(map(line, lines))


def _micro(time: float | None) -> str:
    return _number(time and time * 1e6, ",.1f" if time and time < 1e-4 else ",.0f")


def _number(value: float | None, spec: str, template: str = "{}") -> str:
    return "" if value is None else template.format(format(value, spec))
