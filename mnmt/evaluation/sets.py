"""Test sets: their names, their text in each direction, and the choice among them."""

import dataclasses
import fnmatch
import hashlib
import json
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mnmt.data.sources import Bitext, require_files
from mnmt.evaluation.names import short_names
from mnmt.evaluation.repertoire import Repertoire, among
from mnmt.support.errors import MnmtError

SUPERVISED = "supervised"
ZERO_SHOT = "zero-shot"
GROUPS = (SUPERVISED, ZERO_SHOT)


@dataclasses.dataclass(frozen=True)
class Task:
    """One direction of one test set: the source's lines, and a reference for each."""

    test_set: str
    source: str
    target: str
    lines: list[str]
    references: list[str]
    paths: tuple[Path, ...]

    @property
    def direction(self) -> str:
        """Such as "de-fr"."""
        return f"{self.source}-{self.target}"

    def sentences(self, aligned: Sequence[str]) -> list[str]:
        """Of lines that are aligned with these, the ones to score. A pair with a blank side is none."""
        rows = zip(aligned, self.lines, self.references, strict=True)
        return [text for text, line, reference in rows if line.strip() and reference.strip()]

    @property
    def half_blank(self) -> int:
        """How many pairs are blank on one side. Those that are blank on both only lay the text out."""
        pairs = zip(self.lines, self.references, strict=True)
        return sum(bool(line.strip()) != bool(reference.strip()) for line, reference in pairs)

    def digest(self) -> str:
        """The same for the same sentences, wherever they are and however they were saved."""
        return json_digest([self.sentences(self.lines), self.sentences(self.references)])


def json_digest(value: object) -> str:
    """The SHA-256 of plain values."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def group_of(supervised: bool) -> str:
    """The name of the group of directions that are averaged together."""
    return SUPERVISED if supervised else ZERO_SHOT


def name_sets(bitexts: Sequence[Bitext], default_name: str) -> list[Bitext]:
    """Gives every bitext a name. The unnamed ones are one set, unless other files have one of their directions.

    Then they are named after their files.
    """
    names = _numbered(bitexts, [bitext.name or default_name for bitext in bitexts])
    if any(name != default_name for name, bitext in zip(names, bitexts, strict=True) if bitext.name is None):
        by_file = short_names(_without_languages(bitext) for bitext in bitexts if bitext.name is None)
        names = _numbered(bitexts, [bitext.name or by_file[_without_languages(bitext)] for bitext in bitexts])
    return [dataclasses.replace(bitext, name=name) for bitext, name in zip(bitexts, names, strict=True)]


def choose_sets(bitexts: Sequence[Bitext], names: Sequence[str]) -> list[Bitext]:
    """Those of these names, or all if none is given."""
    known = dict.fromkeys(str(bitext.name) for bitext in bitexts)
    if unknown := [name for name in names if name not in known]:
        raise MnmtError(f"there is no test set {unknown[0]!r}; the sets are {', '.join(known)}")
    return [bitext for bitext in bitexts if not names or bitext.name in names]


def all_directions(bitexts: Sequence[Bitext]) -> list[str]:
    """Each once, sorted."""
    return sorted({direction for bitext in bitexts for direction in _directions(bitext)})


def choose_directions(bitexts: Sequence[Bitext], patterns: Sequence[str], repertoire: Repertoire) -> list[str]:
    """Those that match a pattern, or all. A pattern is a direction, perhaps with a star as in `*-en`, or a group."""
    known = all_directions(bitexts)
    chosen = set()
    for pattern in patterns:
        found = {direction for direction in known if pattern == group_of(repertoire.is_supervised(direction))}
        for name in {bitext.name for bitext in bitexts}:
            found.update(_matching(pattern, [bitext for bitext in bitexts if bitext.name == name]))
        if not found:
            raise MnmtError(f"--directions {pattern} matches none of {', '.join(known)}")
        chosen |= found
    return sorted(chosen) or known


def read_tasks(bitexts: Sequence[Bitext], directions: Collection[str]) -> list[Task]:
    """These directions of each set, in the sets' order. Bitexts of one name are one set. No other file is opened."""
    needed = [bitext for bitext in bitexts if any(each in directions for each in _directions(bitext))]
    require_files([path for bitext in needed for path in bitext.paths])
    parts: dict[tuple[str, str], dict[str, Task]] = {}  # by their digests, so that text listed twice counts once
    for bitext in needed:
        for task in _read(bitext):
            if task.direction in directions:
                parts.setdefault((task.test_set, task.direction), {}).setdefault(task.digest(), task)
    tasks = [_joined(list(each.values())) for each in parts.values()]
    names = [bitext.name for bitext in bitexts]
    return sorted(tasks, key=lambda task: (names.index(task.test_set), task.source, task.target))


def translatable(directions: Sequence[str], model: object, languages: Sequence[str], tags_source: bool) -> list[str]:
    """The directions that a model with these languages' tags can do, with a warning about the others.

    A model that is told only the target language can be given text in any language.
    """

    def lacking(direction: str) -> set[str]:
        source, target = direction.split("-")
        tagged = {source, target} if tags_source else {target}
        return tagged - set(languages)

    left_out = list(filter(lacking, directions))
    if left_out:
        problem = f"{model} has no tag for {', '.join(sorted(set().union(*map(lacking, left_out))))}"
        if len(left_out) == len(directions):
            raise MnmtError(f"{problem}, so no direction can be scored; it has {', '.join(languages)}")
        warnings.warn(f"{problem}, so these are not scored: {', '.join(left_out)}", stacklevel=2)
    return [direction for direction in directions if direction not in left_out]


def _matching(pattern: str, test_set: Sequence[Bitext]) -> list[str]:
    """Each set has its own codes, so `en-de` may be its `eng_Latn-deu_Latn`."""
    languages = dict.fromkeys(language for bitext in test_set for language in bitext.languages)
    own = "-".join(among(code, languages) for code in pattern.split("-"))
    return [direction for direction in all_directions(test_set) if fnmatch.fnmatchcase(direction, own)]


def _numbered(bitexts: Sequence[Bitext], wanted: Sequence[str]) -> list[str]:
    """An unnamed bitext gets a number after its name if other files have that name in one of its directions."""
    files = {(each.name, direction): set(each.paths) for each in bitexts for direction in _directions(each)}
    names = []
    for bitext, stem in zip(bitexts, wanted, strict=True):
        own = set(bitext.paths)
        name = stem
        number = 1
        while bitext.name is None and any(files.get((name, each), own) != own for each in _directions(bitext)):
            number += 1
            name = f"{stem}-{number}"
        files |= {(name, direction): own for direction in _directions(bitext)}
        names.append(name)
    return names


def _directions(bitext: Bitext) -> list[str]:
    forward = f"{bitext.first}-{bitext.second}"
    return [forward, f"{bitext.second}-{bitext.first}"] if bitext.both_ways else [forward]


def _without_languages(bitext: Bitext) -> Path:
    """`wmt/news14.en-de.en.gz` gives `wmt/news14`, so that the pairs of one corpus get one name."""
    code = f"(?:{re.escape(bitext.first)}|{re.escape(bitext.second)})"
    codes = rf"[._-]?(?<![^\W_]){code}{{1,2}}(?![^\W_])|\.(?:gz|bz2|xz)$"
    return Path(*(re.sub(codes, "", part).lstrip("._-") for part in bitext.paths[0].absolute().parts))


def _read(bitext: Bitext) -> Iterator[Task]:
    pairs = list(bitext)
    if not any(first.strip() and second.strip() for first, second in pairs):
        raise MnmtError(f"there is no sentence with its translation in {' and '.join(map(str, bitext.paths))}")
    text = {bitext.first: [pair[0] for pair in pairs], bitext.second: [pair[1] for pair in pairs]}
    for direction in _directions(bitext):
        source, target = direction.split("-")
        yield Task(str(bitext.name), source, target, lines=text[source], references=text[target], paths=bitext.paths)


def _joined(parts: Sequence[Task]) -> Task:
    return dataclasses.replace(
        parts[0],
        lines=[line for part in parts for line in part.lines],
        references=[line for part in parts for line in part.references],
        paths=tuple(path for part in parts for path in part.paths),
    )
