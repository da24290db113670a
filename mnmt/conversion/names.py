"""Short names for a checkpoint's languages, so that a recipe can say de where NLLB says deu_Latn."""

import collections
import re
from collections.abc import Iterable

from mnmt.data.codes import closest
from mnmt.data.languages import standard_code

_LANGUAGE = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_NAMES = {"tgl": "tl"}  # langcodes takes Tagalog for Filipino


def short_names(codes: Iterable[str]) -> dict[str, str]:
    """The name of each code. Of several codes for one language, the most usual gets the name. The rest stay."""
    rivals = collections.defaultdict(list)
    for code in codes:
        rivals[_language(code)].append(code)
    names: dict[str, str] = {}
    for language, group in rivals.items():
        names |= {code: code.replace("-", "_") for code in group}
        usual = language if language in group else closest(language, group) or min(group, key=len)
        names[usual] = language
    return names


def source_languages(source_lang: str | None) -> list[str]:
    """From the key of Marian's tokenizer, which is one code, or several with + between them."""
    codes = [code for code in str(source_lang or "").split("+") if _LANGUAGE.fullmatch(code)]
    return list(short_names(codes).values())


def is_language(code: object) -> bool:
    """Whether a recipe could name it."""
    return isinstance(code, str) and _LANGUAGE.fullmatch(code) is not None


def _language(code: str) -> str:
    """Without the script or the region, and in two letters if there are such."""
    first = re.split("[_-]", code)[0]
    if len(first) != 3:
        return first
    return _NAMES.get(first) or standard_code(first) or first
