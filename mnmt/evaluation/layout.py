"""Arranges results as tables: matrices of directions for one model, and a row for each system of a comparison."""

import itertools
from collections.abc import Iterator, Sequence

from mnmt.evaluation import significance
from mnmt.evaluation.extras import Extra
from mnmt.evaluation.results import Comparison, Figure, Result, Scored
from mnmt.evaluation.scores import AGAINST_REFERENCES, METRICS, Scores
from mnmt.evaluation.sets import SUPERVISED, ZERO_SHOT
from mnmt.support.tables import Cell, Table

TITLES = {"bleu": "BLEU", "chrf": "chrF", "chrfpp": "chrF++", "wrong_language": "Wrong language, %"}
_MOST_COLUMNS = 12  # with more directions than this, the directions are the rows


def tables(comparison: Comparison) -> Iterator[Table]:
    """Each test set has tables of its own. A comparison of several models begins with every set's averages."""
    names = dict.fromkeys(result.test_set for result in comparison.results)
    by_suffix = {  # a title's suffix names the set
        f" ({name})" if len(names) > 1 else "": [result for result in comparison.results if result.test_set == name]
        for name in names
    }
    if comparison.is_one_model:
        for suffix, results in by_suffix.items():
            yield from (_matrix(TITLES[metric] + suffix, results, metric) for metric in METRICS)
            yield _group_averages(f"Averages{suffix}", results)
            if extras := comparison.extras_of(results[0].test_set):
                yield _extras_alone(f"Other figures{suffix}", extras, comparison.systems)
        return
    for suffix, results in by_suffix.items():
        yield _summary(f"Averages{suffix}", results, comparison.systems, comparison.extras_of(results[0].test_set))
    for suffix, results in by_suffix.items():
        for metric, group in itertools.product(METRICS, (ZERO_SHOT, SUPERVISED)):
            if directions := [result for result in results if result.group == group and result.direction != group]:
                yield _by_direction(f"{TITLES[metric]}, {group}{suffix}", directions, comparison.systems, metric)


def notes(comparison: Comparison) -> Iterator[str]:
    """What the marks mean, and all that a reader needs to repeat the measurement."""
    first = comparison.systems[0].seeds[0]
    if not comparison.is_one_model:
        yield from _comparison_notes(comparison.systems, comparison.baseline)
    elif any(result.group == ZERO_SHOT for result in comparison.results):
        yield f"* zero-shot, through {first.pivot}" if first.pivot else "* zero-shot"
    if any(result.wrong_language.mean is None for result in comparison.results):
        yield "A dash stands where the language identifier cannot tell. Averages leave those directions out."
    yield from dict.fromkeys(extra.note for extra in comparison.extras if extra.note)
    yield from _blank_notes(first)
    yield from _decoding_notes(comparison.systems)
    yield from _signatures(first)


def written(value: float | None) -> str:
    """To one decimal, as papers give it."""
    return "-" if value is None else f"{value:.1f}"


def _comparison_notes(systems: Sequence[Scored], baseline: str | None) -> Iterator[str]:
    if baseline is not None:
        yield (
            f"† differs from {baseline} with p < {significance.LEVEL}, by paired bootstrap over the sentences "
            f"({significance.RESAMPLES} resamples, seed {significance.SEED})."
        )
    if seeded := [f"{len(seeds)} of {system.name}" for system, seeds in systems if len(seeds) > 1]:
        yield f"Mean ± standard deviation over seeds: {', '.join(seeded)}."
    first = min(systems, key=lambda each: each.system.is_given)  # the first model
    grouping = [score.supervised for score in first.seeds[0].directions]
    for system, seeds in systems:
        if system.pivot is not None:
            yield f"The zero-shot directions of {system.name} are translated into {system.pivot} first."
        if any([score.supervised for score in scores.directions] != grouping for scores in seeds):
            yield f"The groups are those of {first.system.name}; {system.name} was trained on other directions."


def _blank_notes(scores: Scores) -> Iterator[str]:
    """sacreBLEU alone would keep those lines, and so give other scores."""
    for name in dict.fromkeys(score.test_set for score in scores.directions if score.blank):
        counts = [
            f"{score.blank:,} of {score.blank + score.sentences:,} in {score.source}→{score.target}"
            for score in scores.directions
            if score.blank and score.test_set == name
        ]
        yield f"Lines of {name} whose source or reference is blank are not scored: {', '.join(counts)}."


def _decoding_notes(systems: Sequence[Scored]) -> Iterator[str]:
    users: dict[str, list[str]] = {}
    for system, seeds in systems:
        for description in dict.fromkeys(scores.described() for scores in seeds):
            users.setdefault(description, []).append(system.name)
    for description, names in users.items():
        yield description if len(users) == 1 else f"{description}: {', '.join(names)}"


def _signatures(scores: Scores) -> Iterator[str]:
    for metric in AGAINST_REFERENCES:
        targets: dict[str, set[str]] = {}
        for score in scores.directions:
            targets.setdefault(score.corpus_scores[metric].signature, set()).add(score.target)
        for signature, languages in targets.items():
            yield f"{TITLES[metric]} into {', '.join(sorted(languages))}: {signature}"


def _matrix(title: str, results: Sequence[Result], metric: str) -> Table:
    cells = {}
    for result in results:
        if result.direction != result.group:
            source, target = result.direction.split("-")
            mark = "*" if result.group == ZERO_SHOT else ""
            cells[source, target] = Cell(written(getattr(result, metric).mean), mark=mark)
    sources = sorted({source for source, _ in cells})
    targets = sorted({target for _, target in cells})
    rows: list[list[str | Cell]] = [
        [source, *(cells.get((source, target), "") for target in targets)] for source in sources
    ]
    return Table(title, ["from \\ to", *targets], rows)


def _group_averages(title: str, results: Sequence[Result]) -> Table:
    rows = [
        [result.group, *(written(getattr(result, metric).mean) for metric in METRICS)]
        for result in results
        if result.direction == result.group
    ]
    return Table(title, ["Directions", *TITLES.values()], rows)


def _summary(title: str, results: Sequence[Result], systems: Sequence[Scored], extras: Sequence[Extra]) -> Table:
    headings = []
    columns = []
    for group in dict.fromkeys(result.group for result in results):
        averages = [result for result in results if result.direction == group]
        for metric in METRICS if group == ZERO_SHOT else AGAINST_REFERENCES:
            headings.append(f"{group.capitalize()} BLEU" if metric == "bleu" else TITLES[metric])
            columns.append(_column(averages, systems, metric))
    headings += [extra.title for extra in extras]
    columns += map(_extra_column, extras)
    return Table(title, ["Model", *headings], _rows(systems, columns))


def _extras_alone(title: str, extras: Sequence[Extra], systems: Sequence[Scored]) -> Table:
    columns = list(map(_extra_column, extras))
    return Table(title, ["Model", *(extra.title for extra in extras)], _rows(systems, columns))


def _extra_column(extra: Extra) -> dict[str, Cell]:
    return {name: Cell(value if isinstance(value, str) else written(value)) for name, value in extra.cells.items()}


def _by_direction(title: str, results: Sequence[Result], systems: Sequence[Scored], metric: str) -> Table:
    columns = {}
    for direction in dict.fromkeys(result.direction for result in results):
        own = [result for result in results if result.direction == direction]
        columns[direction.replace("-", "→")] = _column(own, systems, metric)
    if len(columns) <= _MOST_COLUMNS:
        return Table(title, ["Model", *columns], _rows(systems, list(columns.values())))
    names = _names(systems, list(columns.values()))
    rows: list[list[str | Cell]] = [
        [direction, *(column.get(name, "") for name in names)] for direction, column in columns.items()
    ]
    return Table(title, ["Direction", *names], rows)


def _rows(systems: Sequence[Scored], columns: Sequence[dict[str, Cell]]) -> list[list[str | Cell]]:
    return [[name, *(column.get(name, "") for column in columns)] for name in _names(systems, columns)]


def _names(systems: Sequence[Scored], columns: Sequence[dict[str, Cell]]) -> list[str]:
    """Of the systems that have any cell."""
    return [system.name for system, _ in systems if any(system.name in column for column in columns)]


def _column(results: Sequence[Result], systems: Sequence[Scored], metric: str) -> dict[str, Cell]:
    """Cells by system, from a result for each. The best is bold; a pivot, which decodes twice, is no fair rival."""
    direct = {system.models: system.name for system, _ in systems if system.pivot is None}
    figures: dict[str, Figure] = {result.system: getattr(result, metric) for result in results}
    if results[0].group == SUPERVISED:  # a pivot changes nothing there, so the same models' figures stand once
        for system, _ in systems:
            twin = direct.get(system.models)
            if system.pivot and twin and figures[twin].mean == figures[system.name].mean:
                del figures[system.name]

    rivals = list(direct.values()) or list(figures)
    best = []
    if metric != "wrong_language" and len(rivals) > 1:
        highest = written(max(figures[name].mean or 0 for name in rivals))
        best = [name for name in rivals if written(figures[name].mean) == highest]
    return {name: _cell(figure, bold=name in best) for name, figure in figures.items()}


def _cell(figure: Figure, bold: bool) -> Cell:
    text = written(figure.mean)
    if figure.sd is not None:
        text += f" ± {written(figure.sd)}"
    significant = figure.p_value is not None and figure.p_value < significance.LEVEL
    return Cell(text, mark="†" if significant else "", bold=bold)
