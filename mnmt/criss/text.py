"""The run's own copy of its text: no sentence twice, and nothing in training that is in a validation or test set."""

import collections
import hashlib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mnmt import storage
from mnmt.data.corpus import Bitext, Corpus, DataSettings, Monolingual, Text, find_bitexts, find_texts, require_files
from mnmt.data.text import changed_texts, digest, write_lines
from mnmt.data.vocabulary import tidy
from mnmt.errors import MnmtError
from mnmt.settings import changes
from mnmt.terminal import console

FOLDER, MANIFEST = "text", "text.json"
_SPLITS = ("train", "valid", "test")
_IGNORED = dict.fromkeys(code for code in range(1 << 16) if unicodedata.category(chr(code))[0] in "PZC")


def fingerprint(sentence: str) -> bytes:
    """Equal for sentences that differ only in case, spacing, punctuation or Unicode form. Empty if nothing is left."""
    letters = unicodedata.normalize("NFKC", sentence).casefold().translate(_IGNORED)
    return hashlib.blake2b(letters.encode(), digest_size=16).digest() if letters else b""


def sentences_file(out: Path, language: str) -> Path:
    return out / FOLDER / f"{language}.txt"


def cleaned(settings: DataSettings, out: Path) -> DataSettings:
    """The same data, as `write_text` leaves it in `out`."""
    moved: dict[str, Any] = {"folder": out}
    for split in _SPLITS:
        moved[split] = [
            Corpus(pairs=corpus.all_pairs, tsv=f"{FOLDER}/{split}{i}.{{pair}}.tsv", both_ways=corpus.both_ways)
            for i, corpus in enumerate(getattr(settings, split), 1)
        ]
    moved["monolingual"] = [
        Monolingual(languages=[language], files=f"{FOLDER}/{language}.txt", join=texts[0].join)
        for language, texts in _by_language(settings).items()
    ]
    return settings.model_copy(update=moved)


def write_text(settings: DataSettings, out: Path, in_use: bool) -> None:
    """Writes `out`/text, or checks that it came from these files. Once it is there, they may be gone.

    Until it is `in_use` by a model, other files replace it.
    """
    folder, copies = out / FOLDER, cleaned(settings, out)
    bitexts = [
        (split, source, copy.paths[0].name)
        for split in _SPLITS
        for source, copy in zip(
            *(find_bitexts(getattr(each, split), each.folder) for each in (settings, copies)), strict=True
        )
    ]
    paths = [path for _, bitext, _ in bitexts for path in bitext.paths]
    paths = list(dict.fromkeys(paths + [text.path for text in find_texts(settings.monolingual, settings.folder)]))
    names = settings.model_dump(mode="json", include={*_SPLITS, "monolingual"})
    if folder.exists():
        stored = storage.read_json(folder / MANIFEST, "text")
        corpora = DataSettings.model_validate(names)
        changed = changes(stored["settings"], corpora, folder / MANIFEST, path="data")
        changed = changed or changed_texts(paths, stored["sha256"])
        if not changed:
            return
        if in_use:
            raise MnmtError(f"{out} holds another run. Changed: {'; '.join(changed)}. Choose another output folder.")

    require_files(paths)
    for stale in (out / "data", folder):
        storage.remove(stale)
    held_out = {fingerprint(x) for split, bitext, _ in bitexts if split != "train" for pair in bitext for x in pair}
    with storage.replacing(folder) as partial:
        for split, bitext, name in bitexts:
            pairs = list(_seed_pairs(bitext, held_out) if split == "train" else bitext)
            if not any(x.strip() and y.strip() for x, y in pairs):
                unused = ", but for any that validation or test sets have" * (split == "train")
                raise MnmtError(f"there is no pair of sentences in {' and '.join(map(str, bitext.paths))}{unused}")
            write_lines(partial / name, (f"{tidy(x)}\t{tidy(y)}" for x, y in pairs), "utf-8")
        for language, texts in _by_language(settings).items():
            write_lines(partial / f"{language}.txt", _sentences(texts, held_out), "utf-8")
        storage.write_json(partial / MANIFEST, "text", {"settings": names, "sha256": list(map(digest, paths))})


def _by_language(settings: DataSettings) -> dict[str, list[Text]]:
    texts = collections.defaultdict(list)
    for text in find_texts(settings.monolingual, settings.folder):
        texts[text.language].append(text)
        if text.join != texts[text.language][0].join:
            raise MnmtError(
                f"data.monolingual gives {text.language} two values of join, and CRISS keeps one file of it"
            )
    return texts


def _seed_pairs(bitext: Bitext, held_out: set[bytes]) -> Iterator[tuple[str, str]]:
    seen, dropped = set[tuple[bytes, ...]](), 0
    for pair in bitext:
        if all(key := tuple(map(fingerprint, pair))):
            if held_out.isdisjoint(key) and key[0] != key[1] and key not in seen:
                seen.add(key)
                yield pair
            else:
                dropped += 1
    if dropped:
        languages = f"{bitext.first}-{bitext.second}"
        console.print(f"seed {languages}: left out {dropped:,} repeats, copies, or pairs with validation or test text")


def _sentences(texts: list[Text], held_out: set[bytes]) -> Iterator[str]:
    seen: set[bytes] = set()
    repeated = leaked = 0
    for text in texts:
        for line in text:
            if key := fingerprint(line):
                if key in held_out:
                    leaked += 1
                elif key in seen:
                    repeated += 1
                else:
                    seen.add(key)
                    yield tidy(line)
    summary = f"{len(seen):,} sentences; left out {repeated:,} repeats and {leaked:,} of the validation or test sets"
    if len(seen) < 2:
        raise MnmtError(f"{' and '.join(str(text.path) for text in texts)}: {summary}. That is too few to mine.")
    console.print(f"{texts[0].language}: {summary}")
