"""Which of a file's labels (column names, JSON keys, `xml:lang` values) belongs to a language."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from mnmt.data.formats.layout import Column
from mnmt.data.languages import standard_code
from mnmt.support.errors import MnmtError

#: Words of a label that say nothing about its language, as in `text_en` or `German translation`.
_FILLERS = {"sentence", "sentences", "source", "src", "target", "text", "tgt", "translation", "trg"}
_CODE = re.compile(r"[a-z]{2,3}( [a-z]{4})?( [a-z]{2}| [0-9]{3})?")  # with its script and region
_LONGEST = 40  # characters in a label


def find_labels(
    labels: Sequence[str], languages: Sequence[str], columns: Sequence[Column] | None, path: Path
) -> list[int | None]:
    """The place in `labels` of each language, or of its column if `columns` is given. None where there is none."""
    if columns is not None:
        return [_find_column(labels, column) for column in columns]
    places = []
    for language in languages:
        found = _find_language(labels, language)
        if len(found) > 1:
            raise ambiguous(path, [labels[place] for place in found], language)
        places.append(found[0] if found else None)
    if len(places) == 2 and places[0] == places[1]:  # one pt for both pt_BR and pt_PT
        places[1] = None
    return places


def refuse_counters(labels: Sequence[str], places: Sequence[int], path: Path) -> None:
    """`id` and `no` are Indonesian and Norwegian only where no other label could be, as among other codes."""
    unread = [label for place, label in enumerate(labels) if place not in places and label.strip()]
    rivals = [label for label in unread if not is_code(label.removeprefix("ref:"))]
    for place in places:
        if rivals and labels[place].strip().casefold() in ("id", "no"):
            raise MnmtError(
                f"{path}: {labels[place]!r} may only number the rows, with the sentences in {rivals[0]!r} or "
                "elsewhere. Choose with the corpus's `columns`."
            )


def is_code(label: str) -> bool:
    """Whether the label is the code of some language, as `fr` and `pt-BR` are."""
    words = words_of(label)
    return bool(_CODE.fullmatch(" ".join(words)) and standard_code(words[0]))


def words_of(label: str) -> list[str]:
    """In lower case, without the punctuation that joins them."""
    return re.findall(r"[^\W_]+", label.casefold())


def ambiguous(path: Path, labels: Sequence[str], language: str) -> MnmtError:
    """The error for a file in which several labels fit one language."""
    names = " and ".join(map(repr, labels))
    return MnmtError(f"{path}: {names} could each be {language}. Choose with the corpus's `columns`.")


def not_found(path: Path, labels: Sequence[str], wanted: Sequence[Column]) -> MnmtError:
    """The error for a file that lacks these languages, or these columns."""
    present = ", ".join(repr(label[:_LONGEST]) for label in labels[:30]) or "nothing"
    lacking = " with ".join(str(each) or "text" for each in wanted)
    return MnmtError(f"{path} has no {lacking}; it has {present}. Say which to read with the corpus's `columns`.")


def _find_column(labels: Sequence[str], column: Column) -> int | None:
    if isinstance(column, int):
        return column - 1 if column <= len(labels) else None
    names = [label.strip().casefold() for label in labels]
    return names.index(column.casefold()) if column.casefold() in names else None


def _find_language(labels: Sequence[str], language: str) -> list[int]:
    """The labels that mean the language. One that spells it as the recipe does beats others' scripts and regions."""
    own = words_of(language)
    candidates = {}
    for place, label in enumerate(labels):
        is_sentence = len(label) > _LONGEST or label.rstrip().endswith((".", "!", "?"))
        words = [word for word in words_of(label) if word not in _FILLERS]
        if words and not is_sentence:
            candidates[place] = words
    exact = [place for place, words in candidates.items() if words == own]
    same = [place for place, words in candidates.items() if own and words != own and _means_the_same(words, own)]
    if exact and len(own) > 1:
        return exact
    if exact:  # `id` beside `Indonesian` may be either
        same = [place for place in same if len(candidates[place]) == 1 or not is_code(" ".join(candidates[place]))]
    return sorted(exact + same)


def _means_the_same(label: list[str], language: list[str]) -> bool:
    """`de-DE`, `deu_Latn` and `German` all mean de, but `pt-PT` does not mean pt_BR."""
    code = standard_code(language[0])
    if code is None:
        return False
    text = " ".join(label)
    if not _CODE.fullmatch(text):
        return text in _english_names().get(code, ())
    # Two subtags of one length are two scripts, or two regions.
    clash = any(len(ours) == len(theirs) and ours != theirs for ours in language[1:] for theirs in label[1:])
    return standard_code(label[0]) == code and not clash


@functools.cache
def _english_names() -> dict[str, list[str]]:
    """By language code, from IANA's registry. Its "Modern Greek (1453-)" is "greek" here."""
    from langcodes.registry_parser import parse_registry

    names = {}
    for entry in parse_registry():
        if entry.get("Type") == "language":
            plain = [re.sub(r"^Modern | \(.*", "", name) for name in entry["Description"]]
            names[entry["Subtag"]] = [" ".join(words_of(name)) for name in plain]
    return names
