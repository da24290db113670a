"""Turns text into prepared data, a block at a time."""

import collections
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mnmt import storage
from mnmt.data.corpus import Bitext, DataSettings, find_bitexts
from mnmt.data.prepared import MANIFEST, Manifest, PreparedData, Shard
from mnmt.data.text import digest
from mnmt.data.vocabulary import Vocabulary
from mnmt.errors import MnmtError
from mnmt.settings import differences
from mnmt.terminal import console, progress_bar


def prepare_data(settings: DataSettings, folder: Path) -> None:
    """Prepares `folder`, or checks that it was prepared from these settings and files."""
    bitexts = [
        (split, b) for split in ("train", "valid") for b in find_bitexts(getattr(settings, split), settings.folder)
    ]
    if folder.exists():
        _check_unchanged(PreparedData(folder), settings, [bitext for _, bitext in bitexts])
        return
    if missing := [str(path) for _, bitext in bitexts for path in bitext.paths if not path.is_file()]:
        raise MnmtError(
            f"there is no {', '.join(list(dict.fromkeys(missing))[:4])}. Give the text's folder with --data."
        )
    training = [bitext for split, bitext in bitexts if split == "train"]
    languages = sorted({language for bitext in training for language in (bitext.first, bitext.second)})
    for _, bitext in bitexts:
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

    with progress_bar() as bar, storage.replacing(folder) as partial:
        sizes = {bitext: sum(1 for _ in bitext) for _, bitext in bar.track(bitexts, description="checking files")}
        console.print("learning the vocabulary")
        vocabulary = Vocabulary.learn(_sample({b: sizes[b] for b in training}, settings), languages, settings)
        partial.mkdir()
        vocabulary.save(partial)
        token_type: Any = "<u2" if len(vocabulary) <= 1 << 16 else "<u4"
        shards = []
        for i, (split, bitext) in enumerate(bitexts):
            name = f"{i}.{split}.{bitext.first}-{bitext.second}"
            pairs = bar.track(iter(bitext), sizes[bitext], description=f"encoding {name}")
            counts = _encode(iter(pairs), vocabulary, settings.max_length, partial / name, token_type)
            summary = "{pairs} pairs kept, {empty} dropped as empty, {too_long} as too long".format(**counts)
            if not counts["pairs"]:
                raise MnmtError(
                    f"{' and '.join(map(str, bitext.paths))}: {summary} (data.max_length = {settings.max_length})"
                )
            console.print(f"{split} {bitext.first}-{bitext.second}: {summary}")
            about = {"split": split, "first": bitext.first, "second": bitext.second, "both_ways": bitext.both_ways}
            shards.append(
                Shard.model_validate({"name": name, "sha256": list(map(digest, bitext.paths)), **about, **counts})
            )
        manifest = Manifest(settings=_decisive(settings), token_type=token_type, shards=shards)
        storage.write_json(partial / MANIFEST, "data", manifest.model_dump())


def _sample(sizes: dict[Bitext, int], settings: DataSettings) -> Iterator[str]:
    """At most about `vocab_sentences`, shared among the languages by the sampling temperature."""
    lines: collections.Counter[str] = collections.Counter()
    for bitext, size in sizes.items():
        lines.update({bitext.first: size, bitext.second: size})
    shares = {language: max(count, 1) ** (1 / settings.temperature) for language, count in lines.items()}
    quota = {language: settings.vocab_sentences * share / sum(shares.values()) for language, share in shares.items()}
    rng = random.Random(0)
    for bitext in sizes:
        for pair in bitext:
            for language, sentence in zip((bitext.first, bitext.second), pair, strict=True):
                if sentence.strip() and rng.random() * lines[language] < quota[language]:
                    yield sentence


def _encode(
    pairs: Iterator[tuple[str, str]], vocabulary: Vocabulary, limit: int, stem: Path, token_type: str
) -> dict[str, int]:
    counts, end = {"pairs": 0, "empty": 0, "too_long": 0}, 0
    with Path(f"{stem}.tokens").open("wb") as tokens, Path(f"{stem}.offsets").open("wb") as offsets:
        offsets.write(np.zeros(1, "<i8").tobytes())
        while block := list(itertools.islice(pairs, 20_000)):
            encoded, kept = vocabulary.encode([sentence for pair in block for sentence in pair]), []
            for x, y in zip(encoded[::2], encoded[1::2], strict=True):
                verdict = "empty" if not x or not y else "too_long" if max(len(x), len(y)) > limit else "pairs"
                counts[verdict] += 1
                if verdict == "pairs":
                    kept += [x, y]
            lengths = np.fromiter(map(len, kept), "<i8")
            tokens.write(np.fromiter(itertools.chain.from_iterable(kept), token_type).tobytes())
            offsets.write((end + lengths.cumsum()).tobytes())
            end += int(lengths.sum())
    return counts


def _decisive(settings: DataSettings) -> dict[str, Any]:
    """The settings that shape prepared data. The text may move, and the test sets change, without effect on it."""
    return settings.model_dump(mode="json", exclude={"folder", "test"})


def _check_unchanged(data: PreparedData, settings: DataSettings, bitexts: list[Bitext]) -> None:
    changes = differences(data.manifest.settings, _decisive(settings), "data") or [
        f"the text of {path}"
        for bitext, shard in zip(bitexts, data.manifest.shards, strict=True)
        for path, stored in zip(bitext.paths, shard.sha256, strict=True)
        if path.exists() and digest(path) != stored  # training needs only the prepared data
    ]
    if changes:
        raise MnmtError(
            f"{data.folder.parent} holds another run, with other data or another vocabulary. Changed: "
            f"{'; '.join(dict.fromkeys(changes))}. Choose another output folder."
        )
