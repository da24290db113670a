"""Language codes as people write them, and which of a model's languages a line is in."""

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

#: The identifier cannot tell a language if it misjudges more than this percentage of a sample of real text.
MOST_MISJUDGED = 25
_CLEAR_LEAD = 10  # in nats: a short line's own language is often second by less


@functools.cache
def standard_code(language: str) -> str | None:
    """The shortest code of the language itself, without script or region; None if this is no language code.

    `de`, `DE`, `de-AT`, `de_DE`, `deu_Latn` and `ger` all give "de". `cmn_Hans` gives "zh", and `iw` gives "he".
    """
    import langcodes

    first_part = language.strip().replace("-", "_").partition("_")[0]
    if not langcodes.tag_is_valid(first_part):
        return None
    return langcodes.Language.get(first_part).prefer_macrolanguage().language


def is_identifiable(language: str) -> bool:
    """Whether py3langid has a model of the language."""
    return _label(language) is not None


def is_clearly_not(line: str, language: str) -> bool:
    """Whether any other language that py3langid knows fits the line far better. False where there is no telling."""
    label = _label(language)
    if label is None or not any(map(str.isalpha, line)):
        return False
    scores = dict(_full_identifier().rank(line))
    return max(scores.values()) - scores[label] > _CLEAR_LEAD


def look_swapped(pairs: Sequence[tuple[str, str]], first: str, second: str) -> bool:
    """Whether most first sentences are in the second language, and most second sentences in the first."""
    identifier = LanguageIdentifier([first, second])
    shares = [
        identifier.wrong_share((sentence for sentence, _ in pairs), first),
        identifier.wrong_share((sentence for _, sentence in pairs), second),
    ]
    return all(share is not None and share > 100 - MOST_MISJUDGED for share in shares)


class LanguageIdentifier:
    """py3langid, choosing among the given languages only, which judges short lines far better."""

    def __init__(self, languages: Iterable[str]) -> None:
        self._labels = {language: _label(language) for language in languages}
        self._identifier = copy.copy(_full_identifier())  # the copies share the model's arrays
        known = {label for label in self._labels.values() if label is not None}
        if len(known) > 1:  # one alone would be the answer for every line
            self._identifier.set_languages(sorted(known))

    def wrong_share(self, lines: Iterable[str], language: str) -> float | None:
        """The percentage of lines in another language, among those that have letters to judge by.

        It is None if there is no such line, if the language is unknown, or if another of the given languages has the
        same model, as pt_BR and pt_PT have.
        """
        label = self._labels.get(language)
        if label is None or list(self._labels.values()).count(label) > 1:
            return None
        found = self._identify_all(lines)
        if not found:
            return None
        return 100 * (len(found) - found.count(label)) / len(found)

    def confused(self, samples: Mapping[str, Sequence[str]]) -> set[str]:
        """The languages whose wrong share means nothing, going by real text in each language of `samples`.

        Too many of such a language's lines are taken for other languages, or too many of another's are taken for it.
        """
        confused = set()
        for written_in, lines in samples.items():
            found = self._identify_all(lines)
            for language, label in self._labels.items():
                misjudged = found.count(label)
                if language == written_in:
                    misjudged = len(found) - misjudged
                if 100 * misjudged > MOST_MISJUDGED * len(found):
                    confused.add(language)
        return confused

    def language_of(self, line: str) -> str | None:
        """The standard code of the likeliest language, or None where there is no telling."""
        label = self._identify(line)
        return None if label is None else standard_code(label)

    def _identify_all(self, lines: Iterable[str]) -> list[str | None]:
        return [label for label in map(self._identify, lines) if label is not None]

    def _identify(self, line: str) -> str | None:
        from py3langid import langid

        if not any(map(str.isalpha, line)):
            return None
        label, score = self._identifier.classify(line)
        return label if score > langid.RAW_FLOOR else None  # at the floor, it has only named its first language


@functools.cache
def _label(language: str) -> str | None:
    """py3langid's name for the language, or else for its macrolanguage: it knows `nb` as `no`."""
    from langcodes.data_dicts import MACROLANGUAGES

    code = standard_code(language)
    if code is None:
        return None
    labels = {standard_code(label): label for label in _full_identifier().labels}
    if code not in labels and code in MACROLANGUAGES:
        code = MACROLANGUAGES[code]
    return labels.get(code)


@functools.cache
def _full_identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)
