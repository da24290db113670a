"""Which tokenizer BLEU counts words with."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import regex
from sacrebleu.metrics import BLEU

from mnmt.data.languages import standard_code
from mnmt.support.errors import MnmtError

MOSES = "moses"
_USUAL = "13a"
# The scripts that 13a cannot cut into words. Korean and Japanese come first, since both also use Han characters.
# Line_Break=SA is Unicode's class for Thai, Lao, Khmer, Myanmar and the Tai scripts, which have no spaces.
_SCRIPTS = {
    "ko-mecab": r"\p{Hangul}",
    "ja-mecab": r"[\p{Hiragana}\p{Katakana}]",
    "zh": r"\p{Han}",
    "char": r"[\p{Line_Break=SA}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}\p{Buginese}]",
}
# Low, since a Han character stands for several Latin letters; but far above what quoted names come to.
_LEAST_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Tokenizers:
    """The user's choices. `every` is for each language that `by_language` lacks; None leaves it to the script."""

    every: str | None
    by_language: Mapping[str, str]

    @classmethod
    def parse(cls, choices: Sequence[str], targets: Collection[str]) -> "Tokenizers":
        """Each choice is `NAME` or `LANGUAGE=NAME`, for one of the `targets`."""
        names = [*BLEU.TOKENIZERS, MOSES]
        by_language = {}
        for choice in choices:
            language, _, name = choice.rpartition("=")
            if name not in names:
                raise MnmtError(f"--tokenize {choice}: the tokenizers are {', '.join(names)}")
            if language and language not in targets:
                raise MnmtError(f"--tokenize {choice}: the target languages are {', '.join(sorted(targets))}")
            if language in by_language:
                raise MnmtError(f"--tokenize is given twice for {language or 'every language'}")
            by_language[language] = name
        return cls(every=by_language.pop("", None), by_language=by_language)

    def of(self, language: str) -> str | None:
        """The tokenizer that the user chose for this language, if any."""
        return self.by_language.get(language, self.every)


def tokenizer_for(language: str, references: Sequence[str], moses: bool) -> str:
    """By the script that the references are written in. `moses` replaces only sacreBLEU's usual tokenizer."""
    text = "".join(references)
    letters = _count(r"[\p{Letter}\p{Mark}]", text)
    for name, script in _SCRIPTS.items():
        if _count(script, text) > _LEAST_SHARE * letters:
            if name == "zh" and standard_code(language) == "ja":  # headlines can do without kana
                return "ja-mecab"
            return name
    return MOSES if moses else _USUAL


def _count(character_class: str, text: str) -> int:
    return sum(map(len, regex.findall(f"{character_class}+", text)))
