"""How good each round's model is, and the table and the plot of all rounds."""

import functools
import importlib.util
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mnmt import storage
from mnmt.criss.record import Record, Scored
from mnmt.criss.text import sentences_file
from mnmt.criss.whitening import whitened
from mnmt.data.corpus import find_bitexts
from mnmt.data.text import read_lines
from mnmt.decoding.translator import Translator
from mnmt.embedding.encoders import Encoder, load_encoder
from mnmt.embedding.similarity import accuracies
from mnmt.evaluation.scores import evaluate
from mnmt.terminal import console
from mnmt.training.recipe import Criss, Recipe

TABLE, PLOT = "report.md", "report.png"
_SPLITS = {"valid": "validation", "test": "test"}


def score(model: Path, recipe: Recipe, criss: Criss, device: torch.device) -> dict[str, Scored]:
    """Retrieval is by the cosine of its embeddings, pooled and whitened as for mining."""
    translator = Translator.load(model, device=device)
    loaded, result = load_encoder(str(model), device, criss.training.precision, criss.pooling, None), {}

    @functools.cache
    def encoder(language: str) -> Encoder:
        own, path = loaded.of(language), sentences_file(recipe.data.folder, language)
        return whitened(own, list(read_lines(path))) if criss.whiten and path.exists() else own

    for split in _SPLITS:
        if bitexts := find_bitexts(getattr(recipe.data, split), recipe.data.folder):
            directions, retrieval = evaluate(translator, bitexts, recipe.decoding).directions, dict[str, float]()
            for languages in dict.fromkeys((bitext.first, bitext.second) for bitext in bitexts):
                rows = [row for b in bitexts if (b.first, b.second) == languages for row in b if all(row)]
                texts, embeddings = {x: [row[i] for row in rows] for i, x in enumerate(languages)}, {}
                for language, lines in texts.items():
                    embeddings[language] = encoder(language).embed(lines, language)
                retrieval |= {"-".join(way): x for way, x in accuracies(texts, embeddings, device).items()}
            result[split] = Scored(bleu={f"{s.source}-{s.target}": s.bleu for s in directions}, retrieval=retrieval)
    return result


def write_report(out: Path, records: Sequence[Record]) -> str:
    """`records` starts with round 0. Gives the tables, as Markdown."""
    text = "\n".join(_tables(records))
    with storage.replacing(out / TABLE) as partial:
        partial.write_text(f"# CRISS\n\n{text}\n![The same, with the scores' histograms]({PLOT})\n", encoding="utf-8")
    if importlib.util.find_spec("matplotlib"):
        _draw(out / PLOT, records)
    else:
        console.print(f'warning: {PLOT} needs the "plots" extra. Install it, and the same command draws it.')
    return text


def _tables(records: Sequence[Record]) -> list[str]:
    mining = [
        {"Round": str(number), "Languages": pair, "Pairs": f"{m.pairs:,}", "Lowest score": f"{m.lowest:.3f}"}
        | {
            name.capitalize(): f"{x:.1f}"
            for name in ("precision", "recall", "f1")
            if (x := getattr(m, name)) is not None
        }
        for number, record in enumerate(records)
        for pair, m in (record.mined or {}).items()
    ]
    outside = records[1].settings["encoder"] if len(records) > 1 else None
    title = "Pairs mined, with the model of the round before" + (f" (round 1: with {outside})" if outside else "")
    tables = [_table(title, mining)] if mining else []
    for split, name in _SPLITS.items():
        for metric, title in (("retrieval", "Retrieval accuracy in per cent"), ("bleu", "BLEU")):
            rows = [
                {"Model": f"round {number}" if number else "start"}
                | {way.replace("-", "→"): f"{x:.1f}" for way, x in sorted(values.items())}
                | {"Mean": f"{statistics.fmean(values.values()):.1f}"}
                for number, values in _series(records, split, metric).items()
            ]
            tables += [_table(f"{title}, on the {name} sets", rows)] if rows else []
    return tables


def _series(records: Sequence[Record], split: str, metric: str) -> dict[int, dict[str, float]]:
    return {n: getattr(r.scores[split], metric) for n, r in enumerate(records) if r.scores and split in r.scores}


def _table(title: str, rows: list[dict[str, str]]) -> str:
    widths = {name: max(len(name), *(len(each.get(name, "")) for each in rows)) for row in rows for name in row}
    head = [{name: name for name in widths}, {name: "-" * (width - 1) + ":" for name, width in widths.items()}]
    lines = (" | ".join(row.get(name, "").rjust(width) for name, width in widths.items()) for row in head + rows)
    return f"{title}:\n\n" + "".join(f"| {line} |\n" for line in lines)


def _draw(path: Path, records: Sequence[Record]) -> None:
    from matplotlib.figure import Figure

    mined = {number: record.mined for number, record in enumerate(records) if record.mined}
    split = "test" if _series(records, "test", "bleu") else "valid"
    curves = {
        "Pairs mined": {n: {pair: float(m.pairs) for pair, m in each.items()} for n, each in mined.items()},
        "Mining F1": {n: {pair: m.f1 for pair, m in each.items() if m.f1 is not None} for n, each in mined.items()},
        f"Retrieval accuracy, % ({_SPLITS[split]})": _series(records, split, "retrieval"),
        f"BLEU ({_SPLITS[split]})": _series(records, split, "bleu"),
    }
    curves = {title: series for title, series in curves.items() if any(series.values())}
    pairs = list(dict.fromkeys(pair for each in mined.values() for pair in each))
    rows = max(1, -(-(len(curves) + len(pairs)) // 3))
    figure = Figure(figsize=(12, 3.4 * rows), layout="constrained")
    panels: Any = (figure.add_subplot(rows, 3, place) for place in range(1, 3 * rows + 1))
    for pair, axes in zip(pairs, panels, strict=False):
        for number, each in mined.items():
            if m := each.get(pair):
                steps = axes.stairs(m.histogram.counts, m.histogram.edges, label=f"round {number}")
                axes.axvline(m.lowest, color=steps.get_edgecolor(), linestyle=":")
        axes.set(title=f"{pair} candidates (dotted: the last one kept)", xlabel="margin score")
        axes.legend(frameon=False)
    for (title, series), axes in zip(curves.items(), panels, strict=False):
        names = sorted({name for values in series.values() for name in values})
        for name in names:
            points = {number: values[name] for number, values in series.items() if name in values}
            axes.plot(list(points), list(points.values()), marker="o", label=name)
        axes.set(title=title, xlabel="round", xticks=list(series), ylim=(0, None))
        if len(names) <= 10:  # there are no more colours
            axes.legend(frameon=False, ncols=2)
    with storage.replacing(path) as partial:
        figure.savefig(partial, dpi=80)
