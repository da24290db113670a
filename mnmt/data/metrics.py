"""BLEU, chrF and chrF++, from sacreBLEU."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from mnmt.data.bleu_tokenizers import MOSES, tokenizer_for
from mnmt.data.languages import standard_code
from mnmt.support.errors import MnmtError, import_extra

_EXTRAS = {"ja-mecab": ("MeCab", "ja"), "ko-mecab": ("mecab_ko", "ko")}  # a tokenizer's module, and the extra with it


@dataclasses.dataclass(frozen=True, eq=False)
class CorpusScore:
    """A score, sacreBLEU's record of how it was computed, and the counts that it came from."""

    metric: Any
    signature: str
    counts: np.ndarray  # [sentences, counts]: each sentence's lengths and matching n-grams

    @property
    def score(self) -> float:
        """From 0 to 100."""
        return self.of_sums(self.counts.sum(axis=0))

    def of_sums(self, sums: np.ndarray) -> float:
        """The score of a corpus whose sentences' counts add up to these."""
        return self.metric._compute_score_from_stats(sums.tolist()).score


class Scorer:
    """For one target language, with one reference for each hypothesis.

    Unless `tokenizer` names one, BLEU's tokenizer follows from the references' script. With `moses`, BLEU is over
    Moses-tokenised text in the scripts that have spaces, as it is reported for PC32. With `lowercase`, BLEU ignores
    case.
    """

    def __init__(
        self, language: str, moses: bool = False, tokenizer: str | None = None, lowercase: bool = False
    ) -> None:
        self._language = language
        self._moses = moses
        self._tokenizer = tokenizer
        self._lowercase = lowercase

    def bleu(self, hypotheses: Sequence[str], references: Sequence[str]) -> CorpusScore:
        """Corpus BLEU."""
        tokenizer = self._tokenizer_for(references)
        if tokenizer != MOSES:
            return _corpus_score(_bleu(tokenizer, self._lowercase), hypotheses, references)
        metric = _bleu("none", self._lowercase)
        score = _corpus_score(metric, self._moses_tokenize(hypotheses), self._moses_tokenize(references))
        return dataclasses.replace(score, signature=f"{score.signature}|pretok:sacremoses")

    def chrf(self, hypotheses: Sequence[str], references: Sequence[str]) -> CorpusScore:
        """Corpus chrF."""
        return _corpus_score(CHRF(), hypotheses, references)

    def chrf_and_chrfpp(self, hypotheses: Sequence[str], references: Sequence[str]) -> tuple[CorpusScore, CorpusScore]:
        """Both for the time of one, since the counts of chrF++ are those of chrF and then those of the words."""
        plus = _corpus_score(CHRF(word_order=2), hypotheses, references)
        plain = self.chrf(hypotheses[:1], references[:1])
        return dataclasses.replace(plain, counts=plus.counts[:, : plain.counts.shape[1]]), plus

    def check(self, references: Sequence[str]) -> None:
        """Raises now what `bleu` would raise after long decoding: that its tokenizer is not to be had."""
        tokenizer = self._tokenizer_for(references)
        if tokenizer == MOSES:
            self._moses_tokenize([])
        else:
            _bleu(tokenizer, self._lowercase)

    def _tokenizer_for(self, references: Sequence[str]) -> str:
        return self._tokenizer or tokenizer_for(self._language, references, self._moses)

    def _moses_tokenize(self, lines: Sequence[str]) -> list[str]:
        moses = import_extra("sacremoses", "moses").MosesTokenizer(standard_code(self._language) or self._language)
        if self._lowercase:  # first, as in Multi30k's own files: case decides whether Moses splits off a full stop
            lines = [line.lower() for line in lines]
        return [moses.tokenize(line, return_str=True, escape=False) for line in lines]


def _corpus_score(metric: Any, hypotheses: Sequence[str], references: Sequence[str]) -> CorpusScore:
    # The two steps of sacreBLEU's `corpus_score`, which has no public way to keep the counts that a bootstrap needs.
    counts = metric._extract_corpus_statistics(hypotheses, [references])
    return CorpusScore(metric=metric, signature=str(metric.get_signature()), counts=np.array(counts, np.int64))


@functools.cache
def _bleu(tokenizer: str, lowercase: bool) -> Any:
    if tokenizer in _EXTRAS:
        try:
            import_extra(*_EXTRAS[tokenizer])
        except MnmtError as error:
            raise MnmtError(f"BLEU with the {tokenizer} tokenizer: {error}") from None
    return BLEU(tokenize=tokenizer, lowercase=lowercase, force=True)
