"""A text to the sentences that a model can take, and their translations back to one text."""

import itertools
from collections.abc import Callable, Iterable

import regex
import sentencex

_MAY_END_INSIDE = regex.compile(r"[\p{Sentence_Terminal};…]\W*\w")  # Greek asks with a semicolon
# sentencex never cuts within these, and a model would translate only the first sentence of a long quotation.
_QUOTES = regex.compile(r"""[\p{Ps}\p{Pe}\p{Pi}\p{Pf}"']""")
# What still belongs to a sentence after its full stop. French puts a space before its closing quotation mark.
_CLOSERS = regex.compile(r"""(?:[\p{Pe}\p{Pf}]|[\p{Pi}"'](?!\w)|\s»(?!\w))*""")
_BEFORE_A_NAME = regex.compile(r"(?<!\w)(?:(?!I)\p{Lu}|Dr|Mrs?|Ms|Prof|St)\.$")  # in any language, as in M. Dupont
_GERMAN_ORDINAL = regex.compile(  # im 19. Jahrhundert
    r"(?i)\b(?:[aiu]m|[aiu]ns|vom|zu[mr]|beim|d(?:e[mnrs]|ie|as)|(?:[dkms]?ein|ihr|unser|eur|jed|dies)(?:e[mnrs]?)?"
    r"|\d+\.(?: (?:bis|und|oder))?) \d{1,3}\.$"
)
# In German, Czech, Danish and Finnish, sentencex never cuts before a digit, even after what is clearly a whole word.
_DIGIT_AFTER_A_WORD = regex.compile(r"(?<=(?:\p{L}{4}\.|\b\p{Ll}{3}\.|[!?])\s{1,4})\d")
_BEFORE_A_NUMBER = regex.compile(r"(?i)(?:\b(?:approx|vol|est|(?:in|ex)[ck]l|zzgl|max|mind?|odst|klo)|str)\.$")
_LOWER_CASE_START = regex.compile(r"\W*\p{Ll}")
_MAY_HAVE_AN_ADDRESS = regex.compile(r"(?i)[@/]|www\.")
_ADDRESS = regex.compile(  # without the punctuation that follows it. Chinese and Japanese go on without a space
    r"(?i)(?:\b(?:[a-z][a-z0-9+.-]{1,15}://|www\.|(?:[a-z0-9-]{2,63}\.){1,4}(?-i:[a-z]{2,6})/)"
    r"(?:(?<=[/=])[\p{Han}\p{Hiragana}\p{Katakana}]+|[^\s\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef])+"
    r"|[\w.+-]{1,64}@[\w-]{1,63}\.[\w.-]+)(?<=[\w/])"
)
_BREAKS = [regex.compile(pattern) for pattern in (r"[;:]\s|[；：]", r"[,–—]\s|[，、،]", r"\s", r"\X")]
# The marks after which Chinese and Japanese put no space.
_NEEDS_NO_SPACE = tuple("。！？」』），、；：")


def has_words(text: str) -> bool:
    """Whether there is anything to translate: a letter that is not part of a web or mail address."""
    return any(map(str.isalpha, _masked(text)))


def _masked(text: str) -> str:
    """With as many digits in place of each address."""
    return _ADDRESS.sub(lambda address: "0" * len(address[0]), text) if _MAY_HAVE_AN_ADDRESS.search(text) else text


def split(line: str, language_of: Callable[[str], str | None]) -> list[str]:
    """By sentencex's rules for the line's language, or else for English. Most lines are never asked their language."""
    if not _MAY_END_INSIDE.search(line):
        return [line]
    language = language_of(line) or "en"
    is_cased = not line.islower()
    masked = _DIGIT_AFTER_A_WORD.sub("X", _masked(line))
    cuts = [0]
    for segment in sentencex.get_sentence_boundaries(language, _QUOTES.sub(" ", masked))[:-1]:
        start, sentence = segment["start_index"], segment["text"].rstrip()
        cut = _CLOSERS.match(line, start + len(sentence)).end()
        ending = sentence[-32:]
        is_false = _BEFORE_A_NAME.search(ending) or (language == "de" and _GERMAN_ORDINAL.search(ending))
        is_false = is_false or (_BEFORE_A_NUMBER.search(ending) and line[cut : cut + 8].lstrip()[:1].isdigit())
        if sentence and not is_false and not (is_cased and _LOWER_CASE_START.match(masked, cut)):
            cuts.append(cut)
    sentences = (line[start:end].strip() for start, end in itertools.pairwise([*cuts, len(line)]))
    return [sentence for sentence in sentences if sentence] or [line]


def halves(sentence: str) -> list[str]:
    """Of one with 4 characters or more. It is cut near its middle, after a clause if one ends there."""
    middle = len(sentence) // 2
    for pattern in _BREAKS:
        ends = [match.end() for match in pattern.finditer(sentence, middle // 2, middle + middle // 2)]
        if cut := min(ends, key=lambda end: abs(end - middle), default=0):
            return [sentence[:cut], sentence[cut:]]
    raise AssertionError("a character ends somewhere")


def join(sentences: Iterable[str]) -> str:
    """With a space between each two, where their script has one."""
    parts: list[str] = []
    for sentence in filter(None, sentences):
        if parts and not parts[-1].endswith(_NEEDS_NO_SPACE):
            parts.append(" ")
        parts.append(sentence)
    return "".join(parts)
