"""A vocabulary as a tokenizer of transformers that splits text alike."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mnmt.conversion.tokenizers_in import marian_pieces, possible_merges
from mnmt.data.vocabulary import PAD, Vocabulary
from mnmt.data.vocabulary_extras import Style, as_published, model_proto

_NAMED = ("<s>", "<pad>", "<mask>")  # the control symbols that have an argument of their own


class Arguments(NamedTuple):
    """What makes one of their tokenizers."""

    keywords: dict[str, Any]
    rows: list[int]  # our row for each of its ids


def arguments(vocabulary: Vocabulary, style: Style, scratch: Path) -> Arguments:
    """For the tokenizer of that style. The files that they name are written into the folder `scratch`."""
    return _WRITERS[style](vocabulary.for_export(), scratch)


def _mbart(vocabulary: Vocabulary, scratch: Path) -> Arguments:
    model = model_proto(vocabulary.serialized)
    keywords = {
        "vocab": [(as_published(each.piece), each.score) for each in model.pieces],
        "additional_special_tokens": _other_controls(vocabulary),
        "_spm_precompiled_charsmap": model.normalizer_spec.precompiled_charsmap or None,
    }
    return Arguments(keywords, vocabulary.their_order())


def _nllb(vocabulary: Vocabulary, scratch: Path) -> Arguments:
    model = model_proto(vocabulary.serialized)
    best_first = sorted((each for each in model.pieces if each.type == each.NORMAL), key=lambda each: -each.score)
    keywords = {
        "vocab": _numbered(vocabulary.pieces),
        "merges": possible_merges([each.piece for each in best_first]),
        "extra_special_tokens": _other_controls(vocabulary),
        "src_lang": vocabulary.pieces[vocabulary.tag("en" if vocabulary.knows("en") else vocabulary.languages[0])],
        "mask_token": "<mask>" if vocabulary.mask != vocabulary.unk else None,
        "_spm_precompiled_charsmap": model.normalizer_spec.precompiled_charsmap or None,
    }
    return Arguments(keywords, vocabulary.their_order())


def _m2m100(vocabulary: Vocabulary, scratch: Path) -> Arguments:
    """Its list of languages is fixed, and their tags must follow vocab.json. So pieces added since go before them."""
    from transformers import AddedToken
    from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

    assert vocabulary.splitters is not None
    lists = FAIRSEQ_LANGUAGE_CODES
    language_codes = next(name for name, codes in lists.items() if all(map(vocabulary.names, codes)))
    first_tag = vocabulary.tag(lists[language_codes][0])
    last = [row for row in _special(vocabulary) if row >= first_tag]
    first = sorted(set(range(len(vocabulary))).difference(last))

    pieces = vocabulary.pieces
    added = {place: AddedToken(pieces[row], special=True) for place, row in enumerate(last, len(first))}
    keywords = {
        "vocab_file": _write_json(scratch / "vocab.json", [pieces[row] for row in first]),
        "spm_file": _write(scratch / "sentencepiece.bpe.model", vocabulary.splitters.source),
        "language_codes": language_codes,
        "added_tokens_decoder": added,
        "additional_special_tokens": _other_controls(vocabulary),
    }
    return Arguments(keywords, first + last)


def _marian(vocabulary: Vocabulary, scratch: Path) -> Arguments:
    splitters = vocabulary.splitters
    pieces = marian_pieces(vocabulary)
    rows = vocabulary.their_order()
    keywords = {
        "source_spm": _write(scratch / "source.spm", splitters.source if splitters else vocabulary.serialized),
        "target_spm": _write(scratch / "target.spm", splitters.target if splitters else vocabulary.serialized),
        "vocab": _write_json(scratch / "vocab.json", [pieces[row] for row in rows]),
        "target_lang": vocabulary.notes.untagged,
        "additional_special_tokens": [pieces[row] for row in _special(vocabulary) if row != PAD],
    }
    return Arguments(keywords, rows)


_WRITERS: dict[Style, Callable[[Vocabulary, Path], Arguments]] = {
    "mbart": _mbart,
    "nllb": _nllb,
    "m2m100": _m2m100,
    "marian": _marian,
}


def _special(vocabulary: Vocabulary) -> list[int]:
    """Our control symbols, but for those that are ordinary pieces to them."""
    return [row for row in vocabulary.controls if "\0" not in as_published(vocabulary.pieces[row])]


def _numbered(pieces: list[str]) -> dict[str, int]:
    return {as_published(piece): place for place, piece in enumerate(pieces)}


def _other_controls(vocabulary: Vocabulary) -> list[str]:
    return [vocabulary.pieces[row] for row in _special(vocabulary) if vocabulary.pieces[row] not in _NAMED]


def _write(path: Path, content: bytes) -> str:
    path.write_bytes(content)
    return str(path)


def _write_json(path: Path, pieces: list[str]) -> str:
    return _write(path, json.dumps(_numbered(pieces)).encode())
