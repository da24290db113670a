"""One call's work: lines to batches of tokens, those through an engine, and the results back to text."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from mnmt.data.batching import cut_by_tokens
from mnmt.data.languages import LanguageIdentifier, standard_code
from mnmt.data.spaces import one_line
from mnmt.data.vocabulary import EOS
from mnmt.decoding import pieces, sentences
from mnmt.decoding.results import Hypothesis, PairScore
from mnmt.decoding.sampling import Sampling
from mnmt.model.folder import DecodingSettings, Model
from mnmt.model.tags import decoder_prefix, tagged_source, tags_source
from mnmt.support.errors import MnmtError
from mnmt_kernels.decode import problem
from mnmt_kernels.decode.problem import Batch, Found, Rules

_LARGEST_BATCH = 2**31  # tokens. No memory holds more, and numpy takes no number past 64 bits
_LINE_BREAK = re.compile(r"(\r?\n)")


class Engine(Protocol):
    """A network that is ready to decode."""

    def search(self, batch: Batch, rules: Rules, limits: list[int], keys: list[int]) -> list[Found]:
        """Each source's best hypotheses, of 1 to `limits[i]` tokens. With sampling, `keys[i]` decides its draws."""

    def score(self, batch: Batch, targets: list[list[int]]) -> list[list[float]]:
        """The log p of each token of each target. The targets end with `</s>`."""


class Note(NamedTuple):
    """Something that the user must be told about a line."""

    line: int
    message: str
    is_of_output: bool  # its translation was cut short, and not the line itself


class _Sentence(NamedTuple):
    """A whole line, or one of the sentences that it was split into."""

    line: int  # its number
    part: int  # its place in the line, from 0
    text: str


class _Search(NamedTuple):
    """One search of a sentence. There are several only when several samples are wanted."""

    sentence: int  # its index in the list of sentences
    pieces: list[int]
    key: int


@dataclasses.dataclass
class Job:
    """Lines that go from the language `source` to the language `to`. `source` is None if it was not given."""

    model: Model
    engine: Engine
    dtype: torch.dtype  # the engine's, for an error's message
    banned: list[int]
    source: str | None
    to: str
    settings: DecodingSettings
    batch_tokens: int
    sample: Sampling | None = None  # in place of a search
    pivot: str | None = None  # a language to go through
    name: str = "line"  # what a note calls a line
    first_line: int = 1
    advance: Callable[[int], None] = lambda _: None  # is told how many more lines are done
    notes: list[Note] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._target_tag = self.model.vocabulary.tag(self.to)
        self._source_tag = self._find_source_tag()
        self._pivot_tag = self.model.vocabulary.tag(self.to if self.pivot is None else self.pivot)
        if self.batch_tokens < 1:
            raise MnmtError(f"batch_tokens must be at least 1, got {self.batch_tokens}")

    def _find_source_tag(self) -> int:
        """A model that is told only the target's language takes any source, so only a misspelt one is refused."""
        needs_tag = tags_source(self.model.network.settings.tags)
        if needs_tag and self.source is None:
            raise MnmtError("this model tags its sources, so it must be told their language: give --from, or source=")
        source = self.source or self.to
        if self.model.knows_source(source) or (not needs_tag and standard_code(source)):
            return self.model.vocabulary.source_tag(source)
        return self.model.vocabulary.tag(source)  # it raises

    def translate(self, lines: Sequence[str]) -> list[str]:
        """The best translation of each line, or one sample. Line breaks within a string stay where they are."""
        parts: list[_Sentence] = []
        layouts = []  # for each line, how many sentences each of its paragraphs has, and the break that ends it
        for number, line in enumerate(lines, self.first_line):
            fields = _LINE_BREAK.split(line)
            paragraphs = list(map(self._sentences, fields[::2]))
            parts += [_Sentence(number, *part) for part in enumerate(itertools.chain.from_iterable(paragraphs))]
            layouts.append(zip(map(len, paragraphs), [*fields[1::2], ""], strict=True))

        texts = (hypotheses[0].text for hypotheses in self._through_pivot(parts, count=1))
        return ["".join(sentences.join(itertools.islice(texts, n)) + end for n, end in layout) for layout in layouts]

    def hypotheses(self, lines: Sequence[str], count: int) -> list[list[Hypothesis]]:
        """The `count` best translations of each line, or that many samples. The best is first."""
        whole = [_Sentence(number, 0, line) for number, line in enumerate(lines, self.first_line)]
        return self._through_pivot(whole, count)

    def score(self, sources: Sequence[str], targets: Sequence[str]) -> list[PairScore]:
        """The score of each pair."""
        numbers = range(self.first_line, self.first_line + len(sources))
        source_pieces = self._encode(sources, numbers, name=f"source {self.name}", verb="read")
        target_pieces = self._encode(targets, numbers, name=f"target {self.name}", verb="scored", target=True)
        lengths = [max(map(len, pair)) for pair in zip(source_pieces, target_pieces, strict=True)]

        results: dict[int, PairScore] = {}
        for places in self._batches(lengths):
            ended = [[*target_pieces[i], EOS] for i in places]
            with self._explaining_memory():
                found = self.engine.score(self._batch([source_pieces[i] for i in places]), ended)
            for place, tokens, log_probs in zip(places, ended, found, strict=True):
                log_prob = sum(log_probs)
                if not math.isfinite(log_prob):
                    raise self._not_finite()
                results[place] = PairScore(
                    score=log_prob / len(tokens) ** self.settings.length_penalty,
                    log_prob=log_prob,
                    tokens=tuple(self.model.vocabulary.pieces[token] for token in tokens),
                    token_log_probs=tuple(log_probs),
                )
            self.advance(len(places))
        return [results[place] for place in range(len(sources))]

    def give_warnings(self) -> None:
        """One for each note so far, in the order of the lines. They point at the caller's caller."""
        for note in sorted(dict.fromkeys(self.notes), key=lambda note: note.line):
            warnings.warn(note.message, stacklevel=3)
        self.notes.clear()

    def _sentences(self, paragraph: str) -> list[str]:
        if not self.settings.split_sentences:
            return [paragraph]
        return [part for each in sentences.split(paragraph, self._language_of) for part in self._fitting(each)]

    def _fitting(self, sentence: str) -> list[str]:
        """The sentence, or its parts if the model cannot take it whole."""
        longest = self.model.network.max_length
        is_short = sentence.isascii() and len(sentence) < longest  # no piece is shorter than a character
        if is_short or len(sentence) < 4 or not sentences.has_words(sentence):
            return [sentence]
        (encoded,) = pieces.encode(self.model.vocabulary, [sentence], longest)
        if not encoded.excess:
            return [sentence]
        return [part for half in sentences.halves(sentence) for part in self._fitting(half)]

    def _language_of(self, text: str) -> str | None:
        return standard_code(self.source) if self.source else self._identifier.language_of(text)

    @functools.cached_property
    def _identifier(self) -> LanguageIdentifier:
        sources = [direction.partition("-")[0] for direction in self.model.card.directions]
        return LanguageIdentifier({*self.model.vocabulary.languages, *sources})

    def _through_pivot(self, parts: list[_Sentence], count: int) -> list[list[Hypothesis]]:
        """`_search`, of the sentences' translations into the pivot if that is a third language."""
        if self.pivot is None or self._pivot_tag in (self._source_tag, self._target_tag):
            return self._search(parts, count)
        # Both legs add to this job's notes.
        first = dataclasses.replace(self, to=self.pivot, advance=lambda _: None)
        second = dataclasses.replace(self, source=self.pivot, name=f"the {self.pivot} translation of {self.name}")
        between = first._search(parts, count=1)
        translated = [part._replace(text=found[0].text) for part, found in zip(parts, between, strict=True)]
        return second._search(translated, count)

    def _search(self, parts: list[_Sentence], count: int) -> list[list[Hypothesis]]:
        """Each sentence's `count` hypotheses. One with nothing to translate is not searched, and is its only one."""
        texts = [sentence.text if sentences.has_words(sentence.text) else "" for sentence in parts]
        encoded = self._encode(texts, [sentence.line for sentence in parts], name=self.name, verb="translated")
        samples = count if self.sample else 1
        searches = [
            _Search(i, encoded[i], self._key(sentence, sample))
            for i, sentence in enumerate(parts)
            for sample in range(samples)
            if encoded[i]
        ]
        waiting = collections.Counter(parts[search.sentence].line for search in searches)  # searches, by line
        self.advance(len({sentence.line for sentence in parts}) - len(waiting))

        rules = self._rules(count)
        results: list[list[Hypothesis]] = [[] for _ in parts]
        for places in self._batches([len(search.pieces) for search in searches]):
            some = [searches[i] for i in places]
            batch = self._batch([search.pieces for search in some])
            limits = [self._limit(len(search.pieces)) for search in some]
            with self._explaining_memory():
                found = self.engine.search(batch, rules, limits, [search.key for search in some])

            lines = [parts[search.sentence].line for search in some]
            for search, line, limit, one in zip(some, lines, limits, found, strict=True):
                results[search.sentence] += self._as_text(one, line, limit)
            waiting.subtract(lines)
            self.advance(sum(1 for line in set(lines) if waiting[line] == 0))
        return [
            sorted(found, key=lambda hypothesis: -hypothesis.score) or [Hypothesis(one_line(sentence.text), 0.0, 0.0)]
            for sentence, found in zip(parts, results, strict=True)
        ]

    def _as_text(self, found: Found, line: int, limit: int) -> list[Hypothesis]:
        """The hypotheses of one search, which had this limit. If that cut it short, there is a note."""
        if not found.hypotheses:
            raise self._not_finite()
        if found.is_cut:
            longest = self.model.network.max_length
            advice = "That is the model's max_length; try --no-repeat-ngram if it repeats itself"
            if limit < longest:
                advice = f"--max-output, or max_output=, raises it, up to {longest}"
            message = f"translating {self.name} {line} stopped at the limit of {limit} pieces. {advice}"
            self.notes.append(Note(line, message, is_of_output=True))

        vocabulary = self.model.vocabulary
        hypotheses = []
        for each in found.hypotheses:
            tokens = pieces.whole_characters(vocabulary, each.tokens) if len(each.tokens) == limit else each.tokens
            hypotheses.append(Hypothesis(vocabulary.decode(tokens), score=each.score, log_prob=each.log_prob))
        return hypotheses

    def _encode(
        self, texts: Sequence[str], numbers: Sequence[int], *, name: str, verb: str, target: bool = False
    ) -> list[list[int]]:
        """The pieces of each text, as many as the model takes. There is a note for each that has more."""
        encoded = pieces.encode(self.model.vocabulary, texts, self.model.network.max_length, target=target)
        for number, each in zip(numbers, encoded, strict=True):
            if each.excess:
                message = f"{name} {number} {each.excess}; only the first {len(each.pieces)} are {verb}"
                self.notes.append(Note(number, message, is_of_output=False))
        return [each.pieces for each in encoded]

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Indices into `lengths`. Sentences of like length are decoded together."""
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        tokens = np.array([lengths[i] + 2 for i in order], np.int64)  # with the tag and </s>
        return (order[run] for run in cut_by_tokens(tokens, min(self.batch_tokens, _LARGEST_BATCH)))

    def _batch(self, sources: list[list[int]]) -> Batch:
        scheme = self.model.network.settings.tags
        tagged = [tagged_source(scheme, source, self._source_tag, self._target_tag).tolist() for source in sources]
        return Batch(tagged, prefix=decoder_prefix(scheme, self._target_tag), banned=self.banned)

    def _rules(self, count: int) -> Rules:
        settings = self.settings
        rules = Rules(
            end=EOS,
            beam=settings.beam,
            keep=count,
            length_penalty=settings.length_penalty,
            no_repeat=settings.no_repeat_ngram,
        )
        if (sample := self.sample) is None:
            return rules
        top_k = min(int(sample.top_k or 0), len(self.model.vocabulary))
        sampling = problem.Sampling(float(sample.temperature), top_k, float(sample.top_p))
        return rules._replace(beam=1, keep=1, sampling=sampling)

    def _limit(self, source_length: int) -> int:
        """The most pieces in a translation."""
        return min(self.settings.max_output or 3 * source_length + 10, self.model.network.max_length)

    def _key(self, sentence: _Sentence, sample: int) -> int:
        """32 bits that decide one sample's draws."""
        if self.sample is None:
            return 0
        identity = f"{int(self.sample.seed)} {sentence.line} {sentence.part} {sample} {self._target_tag}"
        return int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=4).digest(), "little")

    def _not_finite(self) -> MnmtError:
        return MnmtError(f"the model's scores are not finite in {self.dtype}; if that is half precision, use fp32")

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise MnmtError(f"out of memory with batch_tokens = {self.batch_tokens}; lower it. ({error})") from None
