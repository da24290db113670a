"""The run's own copy of its text: no sentence twice, and nothing in training that is in a validation or test set."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mnmt.data import cleaning, spaces
from mnmt.data.corpus import CleanSettings, Corpus, DataSettings, Monolingual, find_bitexts, find_texts
from mnmt.data.formats.layout import Row
from mnmt.data.sources import Bitext, Text, name_files, require_files
from mnmt.data.text import changed_texts, digest, write_lines
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import changes
from mnmt.support.terminal import console

FOLDER = "text"
MANIFEST = "text.json"
_SPLITS = ("train", "valid", "test")
#: Whatever data.clean says. A repeat would lower its sentence's margin, and a test sentence would be mined.
_ALWAYS = {"duplicates": True, "copies": True, "overlap": True}


class _Copy(NamedTuple):
    """One of the user's bitexts, and the name of the run's copy of it."""

    split: str
    source: Bitext
    name: str


def sentences_file(out: Path, language: str) -> Path:
    """The run's monolingual text in one language, a sentence a line."""
    return out / FOLDER / f"{language}.txt"


def own_corpus(pairs: list[str], pattern: str) -> Corpus:
    """TSV files that a run writes itself, which have no header and no quoting."""
    return Corpus(pairs=pairs, tsv=pattern, columns=[1, 2], quoting="none")


def cleaned(settings: DataSettings, out: Path) -> DataSettings:
    """The same data, as `write_text` leaves it in `out`."""
    moved: dict[str, Any] = {"folder": out}
    for split in _SPLITS:
        moved[split] = []
        for number, corpus in enumerate(getattr(settings, split), 1):
            pattern = f"{FOLDER}/{split}{number}.{{pair}}.tsv"
            own = own_corpus(corpus.all_pairs, pattern)
            moved[split].append(own.model_copy(update=corpus.model_dump(include={"both_ways", "name", "weight"})))
    moved["monolingual"] = [
        Monolingual(languages=[language], files=f"{FOLDER}/{language}.txt", **_shared_keys(texts[0]))
        for language, texts in _by_language(settings).items()
    ]
    return settings.model_copy(update=moved)


def write_text(settings: DataSettings, out: Path, *, in_use: bool, other_inputs: Sequence[Path]) -> None:
    """Writes `out`/text, or checks that it came from these files. Once it is there, they may be gone.

    Until it is `in_use` by a model, other files replace it. That never costs one of them, or of the `other_inputs`.
    """
    folder = out / FOLDER
    copies = _copies(settings, out)
    paths = [path for copy in copies for path in copy.source.paths]
    paths += [path for text in find_texts(settings.monolingual, settings.folder) for path in text.paths]
    paths = list(dict.fromkeys(paths))
    names = settings.model_dump(mode="json", include={*_SPLITS, "monolingual", "clean"})
    if (folder / MANIFEST).exists():
        stored = storage.read_json(folder / MANIFEST, "text")
        changed = changes(
            stored["settings"],
            DataSettings.model_validate(names),
            folder / MANIFEST,
            path="data",
            free={"clean": set(_ALWAYS)},
        )
        changed = changed or changed_texts(paths, stored["sha256"])
        if not changed:
            return
        if in_use:
            raise MnmtError(f"{out} holds another run. Changed: {'; '.join(changed)}. Choose another output folder.")
    else:
        storage.refuse_to_overwrite(folder)

    require_files(paths)
    stale = (out / "data", folder)
    _refuse_to_remove([*paths, *other_inputs], stale)
    for each in stale:
        storage.remove(each)
    with storage.replacing(folder) as partial:
        partial.mkdir()
        writer = _Writer(
            folder=partial,
            rules=settings.clean.model_copy(update=_ALWAYS),
            held_out=cleaning.fingerprints(copy.source for copy in copies if copy.split != "train"),
        )
        for copy in copies:
            writer.bitext(copy)
        for language, texts in _by_language(settings).items():
            writer.language(language, texts)
        manifest = {"settings": names, "sha256": list(map(digest, paths))}
        storage.write_json(partial / MANIFEST, "text", manifest)


@dataclasses.dataclass(frozen=True)
class _Writer:
    """Cleans the user's corpora into `folder`."""

    folder: Path
    rules: CleanSettings
    held_out: set[bytes]  # the fingerprint of every sentence in a validation or test set

    def bitext(self, copy: _Copy) -> None:
        """A seed is cleaned. A validation or test set keeps every pair."""
        is_seed = copy.split == "train"
        pairs = list(self._kept([copy.source]) if is_seed else copy.source)
        if not any(x.strip() and y.strip() for x, y in pairs):
            unused = ", but for any that are left out" if is_seed else ""
            raise MnmtError(f"there is no pair of sentences in {name_files(copy.source.paths)}{unused}")
        write_lines(self.folder / copy.name, ("\t".join(map(spaces.one_line, pair)) for pair in pairs), "utf-8")

    def language(self, language: str, texts: list[Text]) -> None:
        """All its monolingual texts become one file."""
        sentences = (spaces.one_line(sentence) for (sentence,) in self._kept(texts))
        count = write_lines(self.folder / f"{language}.txt", sentences, "utf-8")
        if count < 2:
            files = name_files([path for text in texts for path in text.paths])
            raise MnmtError(f"{files}: {count} sentences are left. That is too few to mine.")
        console.print(f"{language}: {count:,} sentences")

    def _kept(self, sources: Sequence[Bitext | Text]) -> Iterator[Row]:
        """The rows that cleaning keeps, but for those with a side that is only spaces and punctuation."""
        with cleaning.judge(sources, self.rules, self.held_out, scratch=self.folder) as judged:
            for shard in itertools.chain.from_iterable(judged):
                cleaning.report(shard, shard.left_out())
                yield from (row for row in shard if all(map(cleaning.fingerprint, row)))


def _copies(settings: DataSettings, out: Path) -> list[_Copy]:
    own = cleaned(settings, out)
    copies = []
    for split in _SPLITS:
        sources = find_bitexts(getattr(settings, split), settings.folder)
        targets = find_bitexts(getattr(own, split), own.folder)
        for source, target in zip(sources, targets, strict=True):
            copies.append(_Copy(split, source, target.paths[0].name))
    return copies


def _refuse_to_remove(inputs: Sequence[Path], folders: Sequence[Path]) -> None:
    for path in inputs:
        for folder in folders:
            if path.resolve().is_relative_to(folder.resolve()):
                raise MnmtError(f"{path} is in {folder}, which the run writes itself; move the text out of it")


def _by_language(settings: DataSettings) -> dict[str, list[Text]]:
    texts = collections.defaultdict(list)
    for text in find_texts(settings.monolingual, settings.folder):
        texts[text.language].append(text)
        first = _shared_keys(texts[text.language][0])
        for key, value in _shared_keys(text).items():
            if value != first[key]:
                raise MnmtError(
                    f"data.monolingual gives {text.language} two values of {key}, and CRISS keeps one file of it"
                )
    return texts


def _shared_keys(text: Text) -> dict[str, Any]:
    """The settings that the one file of a language takes over from its texts."""
    return {"join": text.join, "name": text.name, "weight": text.weight}
