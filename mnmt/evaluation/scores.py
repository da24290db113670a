"""Scores every direction of the test sets, as one model translates them or as they are given."""

import dataclasses
import functools
import statistics
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mnmt.data.languages import LanguageIdentifier
from mnmt.data.metrics import CorpusScore, Scorer
from mnmt.data.sources import Bitext
from mnmt.decoding.translator import Translator
from mnmt.evaluation.decoder import Decoder
from mnmt.evaluation.repertoire import Repertoire
from mnmt.evaluation.saved import Translation
from mnmt.evaluation.sets import Task, all_directions, read_tasks, translatable
from mnmt.model.folder import DecodingSettings
from mnmt.support.terminal import progress_bar

AGAINST_REFERENCES = ("bleu", "chrf", "chrfpp")  # these have a signature, and are tested against a baseline
METRICS = (*AGAINST_REFERENCES, "wrong_language")
_VISIBLE = 0.1  # the least difference that a table shows


@dataclasses.dataclass(frozen=True)
class DirectionScore:
    """The scores of one direction. It is `supervised` if the model was trained on it, and otherwise zero-shot."""

    test_set: str
    source: str
    target: str
    supervised: bool
    pivoted: bool
    sentences: int
    blank: int  # lines that are not scored, since only their source or only their reference is blank
    bleu: float
    chrf: float
    chrfpp: float
    wrong_language: float | None  # percent of the output
    wrong_language_in_references: float | None  # the identifier's own error, for comparison
    bleu_signature: str
    chrf_signature: str
    chrfpp_signature: str
    cut_lines: list[int]  # the numbers of the lines whose translation, or its first leg, stopped at the length limit
    text_digest: str  # of the sources and the references
    translations: str | None  # their file
    corpus_scores: Mapping[str, CorpusScore] = dataclasses.field(repr=False, compare=False)  # by metric

    def as_json(self) -> dict[str, Any]:
        """All but the sentences' counts."""
        return {name: value for name, value in vars(self).items() if name != "corpus_scores"}


@dataclasses.dataclass(frozen=True)
class Scores:
    """The scores of every direction, and how the translations were decoded. That is None for given ones."""

    decoding: DecodingSettings | None
    pivot: str | None
    directions: list[DirectionScore]
    precision: str | None = None

    def described(self) -> str:
        """How the translations were decoded: the beam, its length penalty, and whatever else is not the default."""
        if self.decoding is None:
            return "translations read from files"
        settings = self.decoding.in_use()
        if not settings.pop("split_sentences", False):
            settings["whole_lines"] = True
        parts = [(name if value is True else f"{name} {value}").replace("_", " ") for name, value in settings.items()]
        if self.precision and self.precision != "fp32":
            parts.append(self.precision)
        return ", ".join(parts)

    def average(self, metric: str, *, supervised: bool, test_set: str | None = None) -> float | None:
        """The mean over one set's supervised or zero-shot directions; None if none of them has this metric.

        The set is by default the first that has such directions.
        """
        group = [score for score in self.directions if score.supervised == supervised]
        if group and test_set is None:
            test_set = group[0].test_set
        return mean_of([score for score in group if score.test_set == test_set], metric)

    def settings(self) -> dict[str, Any]:
        """Those of the decoding that are in use."""
        return {} if self.decoding is None else self.decoding.in_use()

    def as_json(self) -> dict[str, Any]:
        """The decoding settings, the averages and every direction, as plain values."""
        return {
            **self.settings(),
            "precision": self.precision,
            "pivot": self.pivot,
            **self._averages(None),
            "sets": {name: self._averages(name) for name in dict.fromkeys(each.test_set for each in self.directions)},
            "directions": [score.as_json() for score in self.directions],
        }

    def _averages(self, test_set: str | None) -> dict[str, Any]:
        return {
            key: {metric: self.average(metric, supervised=supervised, test_set=test_set) for metric in METRICS}
            for key, supervised in (("supervised", True), ("zero_shot", False))
        }


def mean_of(scores: Sequence[DirectionScore], metric: str) -> float | None:
    """Over the directions that have a figure."""
    known = [getattr(score, metric) for score in scores if getattr(score, metric) is not None]
    return statistics.fmean(known) if known else None


class _LanguageJudge:
    """Wrong-language shares among some languages, where the test sets' own text shows that they mean something."""

    def __init__(self, languages: Sequence[str], samples: Mapping[str, Sequence[str]]) -> None:
        self.identifier = LanguageIdentifier(languages)
        self._confused = self.identifier.confused({name: samples[name] for name in languages if name in samples})

    def wrong_share(self, lines: list[str], language: str) -> float | None:
        return None if language in self._confused else self.identifier.wrong_share(lines, language)


class _Marker:
    """Scores translations of these tasks. `scorers` has one for each target language."""

    def __init__(self, tasks: Sequence[Task], scorers: Mapping[str, Scorer], repertoire: Repertoire) -> None:
        self._scorers = scorers
        self._repertoire = repertoire
        samples = {repertoire.name(task.source): task.lines for task in tasks}
        samples |= {repertoire.name(task.target): task.references for task in tasks}
        self._judge_among = functools.cache(lambda languages: _LanguageJudge(languages, samples))

    def score(self, task: Task, translation: Translation, pivoted: bool = False) -> DirectionScore:
        scorer = self._scorers[task.target]
        references = task.sentences(task.references)
        output = _in_the_form_of(references, task.sentences(translation.lines))
        bleu = scorer.bleu(output, references)
        chrf, chrfpp = scorer.chrf_and_chrfpp(output, references)
        _warn_of_unicode_forms(task, scorer, output, chrf.score)
        source, target = map(self._repertoire.name, (task.source, task.target))
        # A model can write its own languages, and it can copy a source in any other.
        judge = self._judge_among(tuple(sorted({*self._repertoire.targets, source, target})))
        return DirectionScore(
            test_set=task.test_set,
            source=task.source,
            target=task.target,
            supervised=self._repertoire.is_supervised(task.direction),
            pivoted=pivoted,
            sentences=len(output),
            blank=task.half_blank,
            bleu=bleu.score,
            chrf=chrf.score,
            chrfpp=chrfpp.score,
            wrong_language=judge.wrong_share(output, target),
            wrong_language_in_references=judge.identifier.wrong_share(references, target),
            bleu_signature=bleu.signature,
            chrf_signature=chrf.signature,
            chrfpp_signature=chrfpp.signature,
            cut_lines=translation.cut_lines,
            text_digest=task.digest(),
            translations=str(translation.path) if translation.path else None,
            corpus_scores={"bleu": bleu, "chrf": chrf, "chrfpp": chrfpp},
        )


def score_tasks(
    decoder: Decoder, tasks: Sequence[Task], scorers: Mapping[str, Scorer], pivot: str | None, title: str
) -> Scores:
    """With `pivot`, the zero-shot directions that do not touch that language go through it.

    `scorers` has one for each target language, and `title` labels the progress bar.
    """
    repertoire = Repertoire(decoder.translator.languages, decoder.translator.directions)
    marker = _Marker(tasks, scorers, repertoire)
    scores = []
    with progress_bar() as bar:
        for task in bar.track(tasks, description=title):
            ends = (repertoire.name(task.source), repertoire.name(task.target))
            if pivot and repertoire.name(pivot) not in ends and not repertoire.is_supervised(task.direction):
                scores.append(marker.score(task, _through(pivot, decoder, task), pivoted=True))
            else:
                scores.append(marker.score(task, decoder.translate(task.lines, task.source, task.target)))
    return Scores(decoding=decoder.settings, pivot=pivot, directions=scores, precision=decoder.precision)


def score_given(
    translations: Sequence[Translation], tasks: Sequence[Task], scorers: Mapping[str, Scorer], repertoire: Repertoire
) -> Scores:
    """Of a translation for each task. They are grouped, and their language judged, as those of `repertoire`'s model."""
    marker = _Marker(tasks, scorers, repertoire)
    return Scores(decoding=None, pivot=None, directions=list(map(marker.score, tasks, translations)))


def warn_of_cut_lines(scores: Scores, model: object) -> None:
    """Once for all directions, since a weak model repeats itself up to the limit on many lines."""
    cut = [score for score in scores.directions if score.cut_lines]
    if not cut:
        return
    count = sum(len(score.cut_lines) for score in cut)
    total = sum(score.sentences for score in scores.directions)
    route = f" through {scores.pivot}" if scores.pivot else ""
    warnings.warn(
        f"{model}{route}: {count} of {total} translations stopped at the length limit, such as line "
        f"{cut[0].cut_lines[0]} of {cut[0].source}-{cut[0].target}. --max-output raises the limit as far as the "
        "model's max_length, and --no-repeat-ngram ends repetition",
        stacklevel=3,
    )


def evaluate(translator: Translator, bitexts: Sequence[Bitext], decoding: DecodingSettings) -> Scores:
    """For a report with one score for each direction: all the bitexts are one set. It saves nothing."""
    joined = [dataclasses.replace(bitext, name="all") for bitext in bitexts]
    directions = all_directions(joined)
    tasks = read_tasks(joined, translatable(directions, "the model", translator.languages, tags_source=False))
    scorers = {task.target: Scorer(task.target) for task in tasks}
    return score_tasks(Decoder(translator, decoding), tasks, scorers, pivot=None, title="directions")


def _through(pivot: str, decoder: Decoder, task: Task) -> Translation:
    first_leg = decoder.translate(task.lines, task.source, pivot)
    second_leg = decoder.translate(first_leg.lines, pivot, task.target)
    return dataclasses.replace(second_leg, cut_lines=sorted({*first_leg.cut_lines, *second_leg.cut_lines}))


def _in_the_form_of(references: list[str], output: list[str]) -> list[str]:
    """To sacreBLEU, é is not e with a combining accent. The references stay as they are, so scores compare."""
    text = "\n".join(references)
    for form in ("NFC", "NFD"):
        if unicodedata.is_normalized(form, text):
            return [unicodedata.normalize(form, line) for line in output]
    return output


def _warn_of_unicode_forms(task: Task, scorer: Scorer, output: list[str], chrf: float) -> None:
    """For references that are in no one form, which no output can match."""
    references = task.sentences(task.references)
    text = "\n".join([*output, *references])
    if unicodedata.is_normalized("NFC", text) or unicodedata.is_normalized("NFD", text):
        return
    composed = scorer.chrf(_composed(output), _composed(references)).score
    if composed - chrf >= _VISIBLE:
        warnings.warn(
            f"{task.direction} of {task.test_set}: the references mix Unicode forms, which no output matches. With "
            f"both in NFC, chrF would be {composed:.1f}, not {chrf:.1f}. Save the test set in NFC",
            stacklevel=2,
        )


def _composed(lines: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", line) for line in lines]
