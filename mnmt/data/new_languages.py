"""Adds languages to a finished vocabulary: their tags, and pieces that are learnt from their text.

Every new piece has a character that the vocabulary lacked, and comes after the old pieces. So other text keeps its
pieces and their rows.
"""

import collections
import itertools
import random
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from mnmt.data import new_pieces
from mnmt.data.cleaning import Judged
from mnmt.data.corpus import NewLanguage
from mnmt.data.merges import learn_merges
from mnmt.data.vocabulary import Vocabulary
from mnmt.data.vocabulary_extras import model_proto
from mnmt.support.errors import MnmtError
from mnmt.support.terminal import console

_SENTENCES = 100_000  # about the most of one language to learn from
_LONGEST_SENTENCE = 500  # characters, of which the rest are not read
_MOST_TO_MERGE = 1_000_000  # pieces of distinct words, which take about 200 bytes each
_RARE = 10  # a piece that occurs less often could not be learnt, so it is made only if `<unk>` is the alternative
_TYPICAL = 10  # a new language's own character is this many times as common in it as in any old language


class _Sample(NamedTuple):
    """Sentences of a new language."""

    lines: list[str]
    is_target: bool  # False: it is only a source, which Marian splits by another model

    def split(self, vocabulary: Vocabulary) -> list[list[str]]:
        """The text of each sentence's pieces."""
        return vocabulary.split(self.lines, target=self.is_target)

    def encode(self, vocabulary: Vocabulary) -> list[list[int]]:
        """Their rows."""
        return vocabulary.encode(self.lines, target=self.is_target)


def with_tags(vocabulary: Vocabulary, languages: Mapping[str, NewLanguage], tagged: Collection[str]) -> Vocabulary:
    """With a tag for each of the new `languages` that is among the `tagged`, and has none yet."""
    tags = []
    for language, settings in sorted(languages.items()):
        table = f"data.new_languages.{language}"
        gets_tag = language in tagged and not vocabulary.names(language)
        if settings.like is not None:
            if not gets_tag:
                reason = "has a tag already" if vocabulary.names(language) else "is only a source, and so gets no tag"
                raise MnmtError(f"{table}.like says how to start its tag, but {language} {reason}. Leave like out.")
            try:
                vocabulary.tag(settings.like)
            except MnmtError as error:
                raise MnmtError(f"{table}.like: {error}") from None
        if gets_tag:
            tag = vocabulary.spell_tag(language)
            if tag in vocabulary.pieces or tag in tags:
                raise MnmtError(f"{table} would get the tag {tag}, which is a piece already. Give it another code.")
            tags.append(tag)
    if not tags:
        return vocabulary
    model = model_proto(vocabulary.serialized)
    for tag in tags:
        model.pieces.add(piece=tag, type="CONTROL")
    return Vocabulary(model.SerializeToString())


def with_pieces(vocabulary: Vocabulary, languages: Mapping[str, NewLanguage], shards: Sequence[Judged]) -> Vocabulary:
    """With the pieces that each of the new `languages` needs in the training text, which `shards` are."""
    samples = _samples(shards)
    letters = {
        language: collections.Counter("".join(vocabulary.normalize(lines))) for language, lines in samples.items()
    }
    old_letters = [counts for language, counts in letters.items() if language not in languages]
    model = model_proto(vocabulary.serialized)
    known = set().union(*(each.piece for each in model.pieces if each.type in (each.NORMAL, each.USER_DEFINED)))
    least = _RARE if model.trainer_spec.byte_fallback else 1

    for language, settings in sorted(languages.items()):
        own = _typical(letters[language], old_letters)
        characters = {
            each: count
            for each, count in own.items()
            if count >= least and new_pieces.may_be_one(each) and each not in known
        }
        sample = _Sample(samples[language], is_target=vocabulary.names(language))
        grown = _with_pieces_for(vocabulary, characters, sample, settings.pieces)
        _report(language, vocabulary, grown, sample)
        vocabulary = grown
    return vocabulary


def _samples(shards: Sequence[Judged]) -> dict[str, list[str]]:
    """Sentences of each language, from all over its text."""
    lines: collections.Counter[str] = collections.Counter()
    for judged in shards:
        lines.update(dict.fromkeys(judged.shard.languages, len(judged)))
    samples: dict[str, list[str]] = {language: [] for language in lines}
    rng = random.Random(0)
    for judged in shards:
        for row in judged:
            for language, sentence in zip(judged.shard.languages, row, strict=True):
                if rng.random() * lines[language] < _SENTENCES:
                    samples[language].append(sentence[:_LONGEST_SENTENCE])
    return samples


def _typical(counts: collections.Counter[str], others: Sequence[collections.Counter[str]]) -> dict[str, int]:
    """The characters that the other languages hardly use, from the most frequent down. A rare digit is not one."""
    typical = dict(counts.most_common())
    total = counts.total()
    for other in others:
        other_total = other.total()
        for character, count in other.items():
            if counts[character] * other_total < _TYPICAL * count * total:
                typical.pop(character, None)
    return typical


def _with_pieces_for(vocabulary: Vocabulary, characters: Mapping[str, int], sample: _Sample, most: int) -> Vocabulary:
    """With at most `most` more pieces: the characters themselves, and then those that the sample makes of them."""
    if not characters or not most:
        return vocabulary
    new = set(characters)
    total = sum(map(len, sample.split(vocabulary)))
    limit = len(vocabulary) + most
    vocabulary = _appended(vocabulary, characters, total, limit)

    # The splitters of Marian and M2M100 may know longer pieces with these characters, which need rows too.
    used = collections.Counter(itertools.chain.from_iterable(sample.split(vocabulary)))
    rowless = {piece: count for piece, count in used.most_common() if not new.isdisjoint(piece)}
    vocabulary = _appended(vocabulary, rowless, total, limit)

    merges = learn_merges(_words(vocabulary, sample, new), new)
    frequent = itertools.takewhile(lambda merge: merge.occurrences >= _RARE, merges)
    return _appended(vocabulary, dict(itertools.islice(frequent, most)), total, limit)


def _appended(vocabulary: Vocabulary, counts: Mapping[str, int], total: int, limit: int) -> Vocabulary:
    """With the first of these pieces that it lacks, up to `limit` pieces in all. They were counted among `total`."""
    present = set(vocabulary.pieces)
    lacking = [piece for piece in counts if piece not in present][: limit - len(vocabulary)]
    return new_pieces.appended(vocabulary, {piece: counts[piece] / total for piece in lacking})


def _words(vocabulary: Vocabulary, sample: _Sample, characters: set[str]) -> dict[tuple[str, ...], int]:
    """The most frequent words that have one of the characters, as their pieces, with their counts."""
    joinable = set(filter(_is_of_letters, vocabulary.pieces))
    counts: collections.Counter[tuple[str, ...]] = collections.Counter()
    for pieces in sample.split(vocabulary):
        counts.update(word for word in _cut_into_words(pieces, joinable) if not characters.isdisjoint("".join(word)))
    words = {}
    room = _MOST_TO_MERGE
    for word, count in counts.most_common():
        room -= len(word)
        if room < 0:
            break
        words[word] = count
    return words


def _is_of_letters(piece: str) -> bool:
    """Or of the marks on letters, as the vowels of Indian scripts are."""
    return all(unicodedata.category(character)[0] in "LM" for character in piece.removeprefix("▁"))


def _cut_into_words(pieces: list[str], joinable: Collection[str]) -> Iterator[tuple[str, ...]]:
    """A word ends at a space, and at a piece that is not `joinable`, which belongs to none."""
    word: list[str] = []
    for piece in pieces:
        if piece.startswith("▁") or piece not in joinable:
            yield tuple(word)
            word = []
        if piece in joinable:
            word.append(piece)
    yield tuple(word)


def _report(language: str, old: Vocabulary, new: Vocabulary, sample: _Sample) -> None:
    before = sum(map(len, sample.encode(old)))
    encoded = sample.encode(new)
    after = sum(map(len, encoded))
    added = len(new) - len(old)
    console.print(
        f"{language}: {added:,} new pieces, which take its mean sentence from {before / len(encoded):.1f} pieces to "
        f"{after / len(encoded):.1f}"
    )
