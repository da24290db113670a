"""Turns text into prepared data, a block at a time."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from mnmt import storage
from mnmt.data.corpus import Bitext, DataSettings, Text, find_bitexts, find_texts, require_files, training_files
from mnmt.data.prepared import MANIFEST, Manifest, PreparedData, Shard, TextShard
from mnmt.data.text import changed_texts, digest
from mnmt.data.vocabulary import EOS, Vocabulary
from mnmt.errors import MnmtError
from mnmt.settings import changes
from mnmt.terminal import console, progress_bar

_BLOCK = 40_000  # sentences
_FREE = {"folder", "test"}  # the text may move, and the test sets change, without effect on prepared data
_Split = Literal["train", "valid"]


def held_out(count: int) -> int:
    """How many of `count` examples validate, where no file is given for that."""
    one_per_cent = (count + 99) // 100  # rounded up
    return min(one_per_cent, 1000)


def prepare_data(settings: DataSettings, folder: Path, vocabulary: Vocabulary | None = None) -> None:
    """Prepares `folder`, or checks that it was prepared from these settings and files."""
    if folder.exists():
        _check_unchanged(PreparedData(folder), settings, vocabulary)
        return
    require_files(training_files(settings))
    train = find_bitexts(settings.train, settings.folder)
    valid = find_bitexts(settings.valid, settings.folder)
    texts = find_texts(settings.monolingual, settings.folder)
    languages = _model_languages(train, texts, vocabulary)
    _check_held_out_sets(settings, languages)

    with progress_bar() as bar, storage.replacing(folder) as partial:
        files: list[Bitext | Text] = [*train, *valid, *texts]
        sizes = {each: sum(1 for _ in each) for each in bar.track(files, description="checking files")}
        if vocabulary is None:
            console.print("learning the vocabulary")
            vocabulary = Vocabulary.learn(_sample(train, texts, sizes, settings), languages, settings)
        partial.mkdir()
        vocabulary.save(partial)
        writer = _Writer(partial, vocabulary, settings.max_length)
        shards = []
        text_shards = []
        for i, bitext in enumerate([*train, *valid]):
            pairs = bar.track(iter(bitext), sizes[bitext], description=f"encoding {bitext.first}-{bitext.second}")
            split: _Split = "train" if i < len(train) else "valid"
            shards.append(writer.bitext(i, split, bitext, pairs))
        for i, text in enumerate(texts, len(shards)):
            lines = bar.track(iter(text), sizes[text], description=f"encoding {text.language}")
            text_shards.append(writer.text(i, text, lines))
        decisive = settings.model_dump(mode="json", exclude=_FREE)
        manifest = Manifest(settings=decisive, token_type=writer.token_type, shards=shards, monolingual=text_shards)
        storage.write_json(partial / MANIFEST, "data", manifest.model_dump())


def _model_languages(bitexts: list[Bitext], texts: list[Text], vocabulary: Vocabulary | None) -> list[str]:
    """The languages of the training text, or those of a given vocabulary, which must include them."""
    found = {text.language for text in texts}
    for bitext in bitexts:
        found.update((bitext.first, bitext.second))
    languages = sorted(found)
    if vocabulary is None:
        return languages
    try:
        for language in languages:
            vocabulary.tag(language)
    except MnmtError as error:
        raise MnmtError(f"[data] does not suit initial_model: {error}") from None
    return vocabulary.languages


def _check_held_out_sets(settings: DataSettings, languages: Sequence[str]) -> None:
    """A validation set in an unknown language is an error. A test set that cannot be scored is only a warning."""
    for bitext in find_bitexts(settings.valid, settings.folder):
        if not {bitext.first, bitext.second} <= set(languages):
            raise MnmtError(
                f"data.valid has {bitext.first}-{bitext.second}, but data.train has only {', '.join(languages)}"
            )
    for bitext in find_bitexts(settings.test, settings.folder):
        lacking = [f"there is no {path}" for path in bitext.paths if not path.is_file()]
        lacking += [f"data.train has no {x}" for x in (bitext.first, bitext.second) if x not in languages]
        if lacking:
            console.print(f"warning: data.test cannot be scored as it is: {lacking[0]}")
            break


def _sample(
    bitexts: list[Bitext], texts: list[Text], sizes: dict[Bitext | Text, int], settings: DataSettings
) -> Iterator[str]:
    """At most about `vocab_sentences`, shared among the languages by the sampling temperature."""
    files: list[Bitext | Text] = list(dict.fromkeys([*bitexts, *texts]))  # a file named twice counts once
    lines: collections.Counter[str] = collections.Counter()
    for file in files:
        for language in _languages_of(file):
            lines[language] += sizes[file]
    shares = {language: max(count, 1) ** (1 / settings.temperature) for language, count in lines.items()}
    quota = {language: settings.vocab_sentences * share / sum(shares.values()) for language, share in shares.items()}
    rng = random.Random(0)
    for file in files:
        languages = _languages_of(file)
        rows: Iterable[tuple[str, ...]] = file if isinstance(file, Bitext) else zip(file)
        for row in rows:
            for language, sentence in zip(languages, row, strict=True):
                if sentence.strip() and rng.random() * lines[language] < quota[language]:
                    yield sentence


def _languages_of(file: Bitext | Text) -> tuple[str, ...]:
    if isinstance(file, Bitext):
        return file.first, file.second
    return (file.language,)


@dataclasses.dataclass
class _Dropped:
    """How many pairs, or lone sentences, were left out of a shard."""

    empty: int = 0
    too_long: int = 0


class _Writer:
    """Writes shards into a folder."""

    def __init__(self, folder: Path, vocabulary: Vocabulary, limit: int) -> None:
        self.folder = folder
        self.vocabulary = vocabulary
        self.limit = limit  # the most pieces in a sentence, or in an example
        self.token_type: Literal["<u2", "<u4"] = "<u2" if len(vocabulary) <= 1 << 16 else "<u4"

    def bitext(self, number: int, split: _Split, bitext: Bitext, pairs: Iterable[tuple[str, str]]) -> Shard:
        """Writes the `pairs` of a bitext, and returns their entry for the manifest."""
        pair = f"{bitext.first}-{bitext.second}"
        name = f"{number}.{split}.{pair}"
        dropped = _Dropped()
        sentences = itertools.chain.from_iterable(self._encode(pairs, dropped))
        count = self._write(name, sentences) // 2
        self._report(f"{split} {pair}", bitext.paths, f"{count} pairs kept", dropped, enough=count > 0)
        return Shard(
            name=name,
            split=split,
            first=bitext.first,
            second=bitext.second,
            both_ways=bitext.both_ways,
            pairs=count,
            empty=dropped.empty,
            too_long=dropped.too_long,
            sha256=[digest(path) for path in bitext.paths],
        )

    def text(self, number: int, text: Text, lines: Iterable[str]) -> TextShard:
        """Writes the `lines` of a monolingual file as examples, and returns their entry for the manifest."""
        name = f"{number}.monolingual.{text.language}"
        dropped = _Dropped()
        sentences = (row[0] for row in self._encode(zip(lines), dropped))
        count = self._write(name, self._join(sentences, text.join))
        kept = f"{count} examples"
        if count < 2:
            kept += " (two are needed, one of them to validate)"
        self._report(f"monolingual {text.language}", [text.path], kept, dropped, enough=count > 1)
        return TextShard(
            name=name,
            language=text.language,
            examples=count,
            held_out=held_out(count),
            sha256=digest(text.path),
            empty=dropped.empty,
            too_long=dropped.too_long,
        )

    def _encode(self, rows: Iterable[tuple[str, ...]], dropped: _Dropped) -> Iterator[list[list[int]]]:
        """The pieces of each pair, or lone sentence, that is kept. The others are counted."""
        rows = iter(rows)
        while block := list(itertools.islice(rows, _BLOCK // 2)):
            width = len(block[0])  # sentences in a row
            encoded = self.vocabulary.encode([sentence for row in block for sentence in row])
            for start in range(0, len(encoded), width):
                row = encoded[start : start + width]
                if not all(row):
                    dropped.empty += 1
                elif max(map(len, row)) > self.limit:
                    dropped.too_long += 1
                else:
                    yield row

    def _join(self, sentences: Iterable[list[int]], most: int | None) -> Iterator[list[int]]:
        """Consecutive sentences, as many as fit, with `</s>` between them."""
        example: list[int] = []
        count = 0
        for sentence in sentences:
            if count and (count == most or len(example) + 1 + len(sentence) > self.limit):
                yield example
                count = 0
            example = [*example, EOS, *sentence] if count else sentence
            count += 1
        if count:
            yield example

    def _write(self, name: str, sentences: Iterator[list[int]]) -> int:
        """Writes NAME.tokens and NAME.offsets, and returns the number of sentences."""
        stem = self.folder / name
        count = 0
        end = 0  # tokens written so far
        with Path(f"{stem}.tokens").open("wb") as tokens, Path(f"{stem}.offsets").open("wb") as offsets:
            offsets.write(np.zeros(1, "<i8").tobytes())
            while block := list(itertools.islice(sentences, _BLOCK)):
                lengths = np.fromiter(map(len, block), "<i8")
                tokens.write(np.fromiter(itertools.chain.from_iterable(block), self.token_type).tobytes())
                offsets.write((end + lengths.cumsum()).tobytes())
                count += len(block)
                end += int(lengths.sum())
        return count

    def _report(self, what: str, paths: Sequence[Path], kept: str, dropped: _Dropped, enough: bool) -> None:
        summary = f"{kept}, {dropped.empty} dropped as empty, {dropped.too_long} as too long"
        if not enough:
            raise MnmtError(f"{' and '.join(map(str, paths))}: {summary} (data.max_length = {self.limit})")
        console.print(f"{what}: {summary}")


def _check_unchanged(data: PreparedData, settings: DataSettings, vocabulary: Vocabulary | None) -> None:
    manifest = data.manifest
    digests = [each for shard in manifest.shards for each in shard.sha256]
    digests += [shard.sha256 for shard in manifest.monolingual]
    changed = changes(manifest.settings, settings, data.folder / MANIFEST, path="data", free=_FREE)
    if not changed:
        changed = changed_texts(training_files(settings), digests)
    if vocabulary is not None and vocabulary.pieces != data.vocabulary.pieces:
        changed.append("the vocabulary of initial_model")
    if changed:
        raise MnmtError(
            f"{data.folder.parent} holds another run, with other data or another vocabulary. Changed: "
            f"{'; '.join(dict.fromkeys(changed))}. Choose another output folder."
        )
