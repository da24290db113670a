"""BLEU, chrF and the share of lines in the wrong language, each from its usual library."""

from collections.abc import Sequence
from typing import Any

from py3langid import langid
from sacrebleu.metrics import BLEU, CHRF

from mnmt.errors import import_extra

_OWN_TOKENIZER = {"zh": "zh", "ja": "ja-mecab"}  # these scripts put no spaces between words
_TWO_LETTERS = {"zho": "zh", "cmn": "zh", "jpn": "ja"}


def base_code(language: str) -> str:
    """zh_Hans → zh."""
    code = language.partition("_")[0].lower()
    return _TWO_LETTERS.get(code, code)


class Scorer:
    """For one target language. With `moses`, BLEU is over Moses-tokenised text, as it is reported for PC32."""

    def __init__(self, language: str, moses: bool) -> None:
        code = base_code(language)
        if code == "ja":
            import_extra("MeCab", "ja")
        self._moses: Any = None
        if moses and code not in _OWN_TOKENIZER:
            self._moses = import_extra("sacremoses", "moses").MosesTokenizer(code)
        self._bleu = BLEU(tokenize="none" if self._moses else _OWN_TOKENIZER.get(code, "13a"), force=True)
        self._chrf = CHRF()

    def bleu(self, hypotheses: list[str], references: list[str]) -> tuple[float, str]:
        """The score and its signature."""
        if self._moses:
            hypotheses, references = (
                [self._moses.tokenize(line, return_str=True, escape=False) for line in lines]
                for lines in (hypotheses, references)
            )
        score = self._bleu.corpus_score(hypotheses, [references]).score
        return score, str(self._bleu.get_signature()) + ("|pretok:sacremoses" if self._moses else "")

    def chrf(self, hypotheses: list[str], references: list[str]) -> tuple[float, str]:
        return self._chrf.corpus_score(hypotheses, [references]).score, str(self._chrf.get_signature())


class LanguageJudge:
    """Chooses among the model's languages only: it can write no other, and short lines are then judged far better."""

    def __init__(self, languages: Sequence[str]) -> None:
        self._identifier = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)
        self._known = {base_code(language) for language in languages} & set(self._identifier.labels)
        if len(self._known) > 1:
            self._identifier.set_languages(sorted(self._known))

    def wrong_share(self, lines: list[str], language: str) -> float | None:
        """In percent; None for a language that the identifier does not know."""
        code = base_code(language)
        if code not in self._known:
            return None
        return 100 * sum(self._identifier.classify(line)[0] != code for line in lines) / len(lines)
