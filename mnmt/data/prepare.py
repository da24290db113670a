"""Turns text into prepared data, a block at a time."""

import collections
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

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


def held_out(count: int) -> int:
    """How many of `count` examples validate, where no file is given for that."""
    return min(-(-count // 100), 1000)


def prepare_data(settings: DataSettings, folder: Path, vocabulary: Vocabulary | None = None) -> None:
    """Prepares `folder`, or checks that it was prepared from these settings and files."""
    if folder.exists():
        _check_unchanged(PreparedData(folder), settings, vocabulary)
        return
    require_files(training_files(settings))
    train, valid = (find_bitexts(corpora, settings.folder) for corpora in (settings.train, settings.valid))
    texts = find_texts(settings.monolingual, settings.folder)
    languages = sorted({x for bitext in train for x in (bitext.first, bitext.second)} | {t.language for t in texts})
    if vocabulary is not None:
        try:
            list(map(vocabulary.tag, languages))
        except MnmtError as error:
            raise MnmtError(f"[data] does not suit initial_model: {error}") from None
        languages = vocabulary.languages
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
        shards, text_shards = [], []
        for i, bitext in enumerate([*train, *valid]):
            pairs = bar.track(iter(bitext), sizes[bitext], description=f"encoding {bitext.first}-{bitext.second}")
            shards.append(writer.bitext(i, "train" if i < len(train) else "valid", bitext, pairs))
        for i, text in enumerate(texts, len(shards)):
            lines = bar.track(iter(text), sizes[text], description=f"encoding {text.language}")
            text_shards.append(writer.text(i, text, lines))
        decisive = settings.model_dump(mode="json", exclude=_FREE)
        manifest = Manifest(settings=decisive, token_type=writer.token_type, shards=shards, monolingual=text_shards)
        storage.write_json(partial / MANIFEST, "data", manifest.model_dump())


def _check_held_out_sets(settings: DataSettings, languages: Sequence[str]) -> None:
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
    files: dict[Bitext | Text, tuple[tuple[str, ...], Iterable[tuple[str, ...]]]]
    files = {bitext: ((bitext.first, bitext.second), bitext) for bitext in bitexts}
    files |= {text: ((text.language,), zip(text)) for text in texts}
    lines: collections.Counter[str] = collections.Counter()
    for file, (languages, _) in files.items():
        lines.update(dict.fromkeys(languages, sizes[file]))
    shares = {language: max(count, 1) ** (1 / settings.temperature) for language, count in lines.items()}
    quota = {language: settings.vocab_sentences * share / sum(shares.values()) for language, share in shares.items()}
    rng = random.Random(0)
    for languages, rows in files.values():
        for row in rows:
            for language, sentence in zip(languages, row, strict=True):
                if sentence.strip() and rng.random() * lines[language] < quota[language]:
                    yield sentence


class _Writer:
    """Writes shards into a folder."""

    def __init__(self, folder: Path, vocabulary: Vocabulary, limit: int) -> None:
        self.folder, self.vocabulary, self.limit = folder, vocabulary, limit
        self.token_type: Any = "<u2" if len(vocabulary) <= 1 << 16 else "<u4"

    def bitext(self, number: int, split: str, bitext: Bitext, pairs: Iterable[tuple[str, str]]) -> Shard:
        pair, dropped = f"{bitext.first}-{bitext.second}", {"empty": 0, "too_long": 0}
        name = f"{number}.{split}.{pair}"
        count = self._write(name, itertools.chain.from_iterable(self._encode(pairs, dropped))) // 2
        self._report(f"{split} {pair}", bitext.paths, f"{count} pairs kept", dropped, count > 0)
        about = {"split": split, "first": bitext.first, "second": bitext.second, "both_ways": bitext.both_ways}
        digests = list(map(digest, bitext.paths))
        return Shard.model_validate({"name": name, "pairs": count, "sha256": digests, **about, **dropped})

    def text(self, number: int, text: Text, lines: Iterable[str]) -> TextShard:
        name, dropped = f"{number}.monolingual.{text.language}", {"empty": 0, "too_long": 0}
        count = self._write(name, self._join((row[0] for row in self._encode(zip(lines), dropped)), text.join))
        kept = f"{count} examples" + " (two are needed, one of them to validate)" * (count < 2)
        self._report(f"monolingual {text.language}", [text.path], kept, dropped, count > 1)
        return TextShard(
            name=name,
            language=text.language,
            examples=count,
            held_out=held_out(count),
            sha256=digest(text.path),
            **dropped,
        )

    def _encode(self, rows: Iterable[tuple[str, ...]], dropped: dict[str, int]) -> Iterator[list[list[int]]]:
        """The pieces of each pair, or lone sentence, that is kept. The others are counted."""
        rows = iter(rows)
        while block := list(itertools.islice(rows, _BLOCK // 2)):
            encoded, width = self.vocabulary.encode([sentence for row in block for sentence in row]), len(block[0])
            for start in range(0, len(encoded), width):
                row = encoded[start : start + width]
                if all(row) and max(map(len, row)) <= self.limit:
                    yield row
                else:
                    dropped["too_long" if all(row) else "empty"] += 1

    def _join(self, sentences: Iterable[list[int]], most: int | None) -> Iterator[list[int]]:
        """Consecutive sentences, as many as fit, with `</s>` between them."""
        example: list[int] = []
        count = 0
        for sentence in sentences:
            if count and (count == most or len(example) + 1 + len(sentence) > self.limit):
                yield example
                count = 0
            example, count = [*example, EOS, *sentence] if count else sentence, count + 1
        if count:
            yield example

    def _write(self, name: str, sentences: Iterator[list[int]]) -> int:
        count, end, stem = 0, 0, self.folder / name
        with Path(f"{stem}.tokens").open("wb") as tokens, Path(f"{stem}.offsets").open("wb") as offsets:
            offsets.write(np.zeros(1, "<i8").tobytes())
            while block := list(itertools.islice(sentences, _BLOCK)):
                lengths = np.fromiter(map(len, block), "<i8")
                tokens.write(np.fromiter(itertools.chain.from_iterable(block), self.token_type).tobytes())
                offsets.write((end + lengths.cumsum()).tobytes())
                count, end = count + len(block), end + int(lengths.sum())
        return count

    def _report(self, what: str, paths: Sequence[Path], kept: str, dropped: dict[str, int], enough: bool) -> None:
        summary = "{}, {empty} dropped as empty, {too_long} as too long".format(kept, **dropped)
        if not enough:
            raise MnmtError(f"{' and '.join(map(str, paths))}: {summary} (data.max_length = {self.limit})")
        console.print(f"{what}: {summary}")


def _check_unchanged(data: PreparedData, settings: DataSettings, vocabulary: Vocabulary | None) -> None:
    manifest = data.manifest
    digests = [*(each for shard in manifest.shards for each in shard.sha256), *(s.sha256 for s in manifest.monolingual)]
    changed = changes(manifest.settings, settings, data.folder / MANIFEST, path="data", free=_FREE)
    changed = changed or changed_texts(training_files(settings), digests)
    if vocabulary is not None and vocabulary.pieces != data.vocabulary.pieces:
        changed.append("the vocabulary of initial_model")
    if changed:
        raise MnmtError(
            f"{data.folder.parent} holds another run, with other data or another vocabulary. Changed: "
            f"{'; '.join(dict.fromkeys(changed))}. Choose another output folder."
        )
