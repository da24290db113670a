"""Which of a model's language codes a user means: `zh` is `cmn_Hans`, `zh-TW` is `zho_Hant`, and `no` is `nob_Latn`."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from mnmt.data.languages import standard_code

_CODE = re.compile("([a-z]{2,3})(?:[_-]([a-z]{4}))?(?:[_-]([a-z]{2}|[0-9]{3}))?", re.IGNORECASE | re.ASCII)
#: The codes of OPUS-MT and M2M100 that no standard has.
_HOMEMADE = {"pob": "pt_BR", "jap": "ja", "ns": "nso"}
#: Published models have these varieties for the whole language, and langcodes does not say so.
_STANDS_FOR = {"nb": "no", "pbt": "ps", "fuv": "ff", "quy": "qu", "zlm": "ms"}


class _Meaning(NamedTuple):
    """What a code says."""

    language: str  # its standard code
    variety: str  # in three letters, which tell Twi from Akan where the standard code does not
    is_plain: bool  # whether the code begins with the standard one
    script: str | None  # the usual one, unless the code or its region says otherwise
    region: str | None
    is_narrowed: bool  # whether the code has or implies a script or a region
    is_idiomatic: bool  # whether it names a script just if the language has several


def closest(wanted: str, codes: Iterable[str]) -> str | None:
    """The code that means the wanted language best, and of equals the first.

    Another script or another region than the wanted code asks for is never close enough.
    """
    meaning = _meaning(wanted)
    if meaning is None:
        return None
    fitting = {code: other for code in codes if (other := _meaning(code)) and _fits(other, meaning)}
    return min(fitting, key=lambda code: _distance(fitting[code], meaning), default=None)


def _fits(code: _Meaning, wanted: _Meaning) -> bool:
    languages = {_STANDS_FOR.get(each.language, each.language) for each in (code, wanted)}
    regions = {code.region, wanted.region} - {None}
    return len(languages) == 1 and len(regions) < 2 and (code.script == wanted.script or not wanted.is_narrowed)


def _distance(code: _Meaning, wanted: _Meaning) -> tuple[bool, ...]:
    """OPUS-MT has `cmn` only for the few lines whose script could not be told, so `cmn_Hans` is closer to `zh`."""
    return (
        code.script != wanted.script,
        code.language != wanted.language,
        code.region != wanted.region,
        not code.is_idiomatic,
        code.variety != wanted.variety and not wanted.is_plain,
    )


@functools.cache
def _meaning(code: str) -> _Meaning | None:
    import langcodes

    match = _CODE.fullmatch(_HOMEMADE.get(code, code).removesuffix("_XX"))  # mBART's way to name no region
    language = match and standard_code(match[1])
    if not match or not language:
        return None
    first = match[1].lower()
    implied = langcodes.Language.get(first)  # prs is fa-AF, and hbs is sr-Latn
    script = match[2].title() if match[2] else implied.script
    region = match[3].upper() if match[3] else implied.territory
    usual = langcodes.Language.make(language=language, territory=region).maximize().script
    only_script = langcodes.Language.make(language=language).assume_script().script
    written = script or usual
    try:
        variety = langcodes.Language.get(first, normalize=False).to_alpha3()
    except LookupError:
        variety = first
    return _Meaning(
        language=language,
        variety=variety,
        is_plain=first == language,
        script="Hang" if written == "Kore" else written,  # the models call Korean's usual script Hangul
        region=region,
        is_narrowed=bool(script or region),
        is_idiomatic=bool(match[2]) == (only_script in (None, "Kore")),
    )
