"""The run's own copy of its text: no sentence twice, and nothing in training that is in a validation or test set."""

import collections
import hashlib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mnmt import storage
from mnmt.data.corpus import Bitext, Corpus, DataSettings, Monolingual, Text, find_bitexts, find_texts, require_files
from mnmt.data.text import changed_texts, digest, write_lines
from mnmt.data.vocabulary import tidy
from mnmt.errors import MnmtError
from mnmt.settings import changes
from mnmt.terminal import console

FOLDER = "text"
MANIFEST = "text.json"
_SPLITS = ("train", "valid", "test")
# For str.translate: deletes punctuation (P), spaces (Z) and control characters (C).
_IGNORED = dict.fromkeys(code for code in range(1 << 16) if unicodedata.category(chr(code))[0] in "PZC")


class _Copy(NamedTuple):
    """One of the user's bitexts, and the name of the run's copy of it."""

    split: str
    source: Bitext
    name: str


def fingerprint(sentence: str) -> bytes:
    """Equal for sentences that differ only in case, spacing, punctuation or Unicode form. Empty if nothing is left."""
    letters = unicodedata.normalize("NFKC", sentence).casefold().translate(_IGNORED)
    return hashlib.blake2b(letters.encode(), digest_size=16).digest() if letters else b""


def sentences_file(out: Path, language: str) -> Path:
    """The run's monolingual text in one language, a sentence a line."""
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
    folder = out / FOLDER
    copies = _copies(settings, out)
    paths = [path for copy in copies for path in copy.source.paths]
    paths += [text.path for text in find_texts(settings.monolingual, settings.folder)]
    paths = list(dict.fromkeys(paths))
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
    held_out = _held_out(copies)
    with storage.replacing(folder) as partial:
        for copy in copies:
            _write_bitext(copy, partial, held_out)
        for language, texts in _by_language(settings).items():
            write_lines(partial / f"{language}.txt", _sentences(texts, held_out), "utf-8")
        storage.write_json(partial / MANIFEST, "text", {"settings": names, "sha256": list(map(digest, paths))})


def _copies(settings: DataSettings, out: Path) -> list[_Copy]:
    own = cleaned(settings, out)
    copies = []
    for split in _SPLITS:
        sources = find_bitexts(getattr(settings, split), settings.folder)
        targets = find_bitexts(getattr(own, split), own.folder)
        for source, target in zip(sources, targets, strict=True):
            copies.append(_Copy(split, source, target.paths[0].name))
    return copies


def _held_out(copies: list[_Copy]) -> set[bytes]:
    """The fingerprint of every sentence in a validation or test set."""
    keys: set[bytes] = set()
    for copy in copies:
        if copy.split != "train":
            keys.update(fingerprint(sentence) for pair in copy.source for sentence in pair)
    return keys


def _write_bitext(copy: _Copy, folder: Path, held_out: set[bytes]) -> None:
    is_seed = copy.split == "train"
    pairs = list(_seed_pairs(copy.source, held_out) if is_seed else copy.source)
    if not any(x.strip() and y.strip() for x, y in pairs):
        files = " and ".join(map(str, copy.source.paths))
        unused = ", but for any that validation or test sets have" if is_seed else ""
        raise MnmtError(f"there is no pair of sentences in {files}{unused}")
    write_lines(folder / copy.name, (f"{tidy(x)}\t{tidy(y)}" for x, y in pairs), "utf-8")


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
    seen: set[tuple[bytes, ...]] = set()
    dropped = 0
    for pair in bitext:
        key = tuple(map(fingerprint, pair))
        if not all(key):  # a side is blank
            continue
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
    repeated = 0
    leaked = 0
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
