"""BLEU, chrF and the share of lines in the wrong language, each from its usual library."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from py3langid import langid
from sacrebleu.metrics import BLEU, CHRF

from mnmt.errors import import_extra

_OWN_TOKENIZER = {"zh": "zh", "ja": "ja-mecab"}  # these scripts put no spaces between words
_TWO_LETTERS = {"zho": "zh", "cmn": "zh", "jpn": "ja"}


def base_code(language: str) -> str:
    """zh_Hans → zh."""
    code = language.partition("_")[0].lower()
    return _TWO_LETTERS.get(code, code)


class SignedScore(NamedTuple):
    """A score, with sacreBLEU's record of how it was computed."""

    score: float
    signature: str


class Scorer:
    """For one target language. With `moses`, BLEU is over Moses-tokenised text, as it is reported for PC32."""

    def __init__(self, language: str, moses: bool) -> None:
        code = base_code(language)
        if code == "ja":
            import_extra("MeCab", "ja")
        self._moses: Any = None
        if moses and code not in _OWN_TOKENIZER:
            self._moses = import_extra("sacremoses", "moses").MosesTokenizer(code)
        tokenizer = "none" if self._moses else _OWN_TOKENIZER.get(code, "13a")
        self._bleu = BLEU(tokenize=tokenizer, force=True)
        self._chrf = CHRF()

    def bleu(self, hypotheses: list[str], references: list[str]) -> SignedScore:
        """Corpus BLEU, with one reference for each hypothesis."""
        if self._moses:
            hypotheses = self._moses_tokenize(hypotheses)
            references = self._moses_tokenize(references)
        score = self._bleu.corpus_score(hypotheses, [references]).score
        signature = str(self._bleu.get_signature())
        if self._moses:
            signature += "|pretok:sacremoses"
        return SignedScore(score, signature)

    def chrf(self, hypotheses: list[str], references: list[str]) -> SignedScore:
        """Corpus chrF, with one reference for each hypothesis."""
        score = self._chrf.corpus_score(hypotheses, [references]).score
        return SignedScore(score, str(self._chrf.get_signature()))

    def _moses_tokenize(self, lines: list[str]) -> list[str]:
        return [self._moses.tokenize(line, return_str=True, escape=False) for line in lines]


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
        detected = [self._identifier.classify(line)[0] for line in lines]
        wrong = len(lines) - detected.count(code)
        return 100 * wrong / len(lines)
