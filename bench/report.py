"""Turns pytest-benchmark's JSON into one Markdown page and one plot."""

import collections
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from measure import OURS
from mnmt.support.tables import Table

Result = dict[str, Any]


def write(runs: list[dict[str, Any]], page: Path) -> None:
    machine = runs[0]["machine_info"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    tables = collections.defaultdict(list)
    for run in runs:
        for benchmark in run["benchmarks"]:
            result = benchmark["extra_info"] | {"rounds": benchmark["stats"]["rounds"]}
            tables[", ".join(filter(None, (result["table"], result["allocator"])))].append(result)

    timed = {title: [result for result in results if "seconds" in result] for title, results in tables.items()}
    timed = {title: results for title, results in timed.items() if results}

    lines = [
        f"# {machine['hardware']}",
        "",
        f"Written by `bench/run.py`, with Python {machine['python_version']} and {versions}. A loss is timed forward "
        "and backward. A ratio is that contender's time over mnmt's, and the spread is the range of mnmt's "
        "times over their median.",
    ]
    if timed:
        picture = page.with_suffix(".png")
        _plot(timed, f"{machine['hardware']}; {versions}").savefig(picture, dpi=90)
        lines += ["", f"![The times of the tables below]({picture.name})"]
    for title, results in tables.items():
        lines += ["", f"## {title}"]
        if title in timed:
            rounds = timed[title][0]["rounds"]
            statistic = timed[title][0].get("statistic", "Median")
            lines += ["", f"{f'{statistic} of {rounds} interleaved rounds' if rounds > 1 else 'One run'}, in ms:", ""]
            lines += _table([_times(result) for result in timed[title]])
        if "peaks" in results[0]:
            what = results[0].get("peak_of", "above the inputs, results included")
            lines += ["", f"Peak memory {what}, in MiB:", ""]
            lines += _table([_peaks(result) for result in results])
        if "counts" in results[0]:
            rows = [{"Case": result["case"]} | result["counts"] for result in results]
            lines += ["", *_table([{name: str(value) for name, value in row.items()} for row in rows])]
    page.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _times(result: Result) -> dict[str, str]:
    ours = result["seconds"][OURS]
    row = {"Case": result["case"], OURS: _ms(ours)}
    if "spread" in result and result["rounds"] > 1:
        row["Spread"] = f"{result['spread']:.0%}"
    if "tokens" in result:
        row["Target tokens a second"] = f"{result['tokens'] / ours:,.0f}"
    if "bytes_moved" in result:
        row["GB/s"] = f"{result['bytes_moved'] / ours / 1e9:.0f}"
    row |= {name: f"{_ms(t)} ({t / ours:.2f}×)" for name, t in result["seconds"].items() if name != OURS}
    return row | result.get("notes", {})


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 3}f}"


def _peaks(result: Result) -> dict[str, str]:
    sizes = result.get("sizes", {}) | result["peaks"]
    return {"Case": result["case"]} | {name: f"{n / 2**20:.0f}" for name, n in sizes.items() if n is not None}


def _table(rows: list[dict[str, str]]) -> list[str]:
    return Table.from_dicts("", rows, missing="–").markdown().splitlines()


def _plot(tables: dict[str, list[Result]], title: str) -> Figure:
    figure = Figure(figsize=(12, 3.4 * len(tables)), layout="constrained")
    figure.suptitle(title)
    colours: dict[str, str] = {}
    for axes, (name, results) in zip(figure.subplots(len(tables), squeeze=False)[:, 0], tables.items(), strict=True):
        names = list(dict.fromkeys(name for result in results for name in result["seconds"]))
        width = 0.85 / len(names)
        for i, contender in enumerate(names):
            heights = [result["seconds"].get(contender, float("nan")) * 1e3 for result in results]
            places = [x + (i - (len(names) - 1) / 2) * width for x in range(len(results))]
            axes.bar(places, heights, width, label=contender, color=colours.setdefault(contender, f"C{len(colours)}"))
        axes.set_xticks(range(len(results)), [result["case"].replace(", ", "\n") for result in results])
        axes.set(title=name, ylabel="ms, log scale", yscale="log")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure
