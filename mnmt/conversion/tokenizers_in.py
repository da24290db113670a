"""A tokenizer of transformers as a vocabulary that splits text alike, and has a piece for each row of the embedding."""

import base64
import collections
import json
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from mnmt.conversion import names
from mnmt.conversion.checkpoints import Checkpoint
from mnmt.data.vocabulary import TAG_SPELLINGS, Vocabulary, code_of_tag
from mnmt.data.vocabulary_extras import Extras, Notes, Style, model_proto, storable
from mnmt.support.errors import MnmtError

_FAIRSEQ_FIRST = ["<s>", "<pad>", "</s>", "<unk>"]
_OUR_FIRST = ["<pad>", "<unk>", "</s>"]
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
_USUAL_CODE = re.compile("[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")
_MORE_LANGUAGES = 27  # in mBART-50's vocabulary than in mBART-25's


class _Table(NamedTuple):
    """Their pieces, in their order."""

    pieces: list[str]
    controls: set[str]  # those that no text is split into


def read_vocabulary(theirs: Checkpoint) -> Vocabulary:
    """Its pieces have their numbers, but for Marian's `<pad>`, `<unk>` and `</s>`, which come first."""
    try:
        vocabulary = _READERS[theirs.family.style](theirs)
    except RuntimeError as error:
        raise MnmtError(f"the pieces of {theirs.name} make no sentencepiece model: {error}") from None
    if not vocabulary.languages:
        raise MnmtError(f"{theirs.name} has no language's tag among the {len(vocabulary):,} rows of its embedding")
    return vocabulary


def _mbart(theirs: Checkpoint) -> Vocabulary:
    spare_rows = theirs.config.vocab_size - len(theirs.tokenizer)
    if theirs.family.name == "mBART-25" and spare_rows == _MORE_LANGUAGES:
        raise MnmtError(
            f'{theirs.name} has the rows of mBART-50; set "tokenizer_class": "MBart50Tokenizer" in its config.json'
        )
    backend = json.loads(theirs.tokenizer.backend_tokenizer.to_str())
    scores = dict(backend["model"]["vocab"])
    tags = theirs.tokenizer.lang_code_to_id  # not all tokenizer_config.json files leave them marked as special
    table = _fairseq_table(theirs, theirs.tokenizer.get_vocab(), scores, controls=tags)
    model = _model_of(table, scores)
    model.normalizer_spec.precompiled_charsmap = _character_map(backend)
    return Vocabulary(model.SerializeToString())


def _nllb(theirs: Checkpoint) -> Vocabulary:
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    backend = json.loads(theirs.tokenizer.backend_tokenizer.to_str())
    learnt = backend["model"]["vocab"]
    ids = theirs.tokenizer.get_vocab()
    if not theirs.numbers_added_tokens():
        # transformers then drops the tags, or puts `<mask>` before them, which would give each the next one's row.
        others = sorted(ids.keys() - learnt.keys(), key=ids.__getitem__)
        added = dict.fromkeys([*FAIRSEQ_LANGUAGE_CODES, "<mask>", *others])
        ids = learnt | {piece: row for row, piece in enumerate(added, len(learnt))}
    table = _fairseq_table(theirs, ids, learnt, controls=FAIRSEQ_LANGUAGE_CODES)
    model = _model_of(table, _scores_of_merges(backend["model"]["merges"], table, theirs.name))
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.normalizer_spec.precompiled_charsmap = _character_map(backend)
    notes = Notes(style="nllb", names=names.short_names(_codes(table, "nllb")))
    return Vocabulary(Extras(notes).written_into(model.SerializeToString()))


def _m2m100(theirs: Checkpoint) -> Vocabulary:
    tokenizer = theirs.tokenizer
    ids = tokenizer.encoder | tokenizer.lang_token_to_id | tokenizer.added_tokens_encoder
    table = _fairseq_table(theirs, ids, tokenizer.encoder, controls=tokenizer.lang_token_to_id)
    splitter = tokenizer.sp_model.serialized_model_proto()
    return _with_splitters(theirs, table, Extras(Notes(style="m2m100", imported=len(table.pieces)), splitter))


def _marian(theirs: Checkpoint) -> Vocabulary:
    tokenizer = theirs.tokenizer
    source = tokenizer.spm_source.serialized_model_proto()
    target = tokenizer.spm_target.serialized_model_proto()
    splitter = model_proto(source).pieces
    controls = [each.piece for each in splitter if each.type == each.CONTROL] + tokenizer.supported_language_codes
    table = _table(theirs, tokenizer.get_vocab(), tokenizer.encoder, controls)
    if [tokenizer.pad_token, tokenizer.unk_token, tokenizer.eos_token] != _OUR_FIRST:
        raise MnmtError(f"{theirs.name} needs {', '.join(_OUR_FIRST)} as its pad_token, unk_token and eos_token")
    if lacking := [piece for piece in _OUR_FIRST if piece not in table.pieces]:
        raise MnmtError(f"{theirs.name} has no row for {lacking[0]}; its vocab_size is {len(table.pieces):,}")
    if source == target and [each.piece for each in splitter[:3]] == _OUR_FIRST:
        own = Vocabulary(source)
        if marian_pieces(own) == table.pieces:  # it is an export of one of ours
            return own

    codes = _codes(table, "marian")
    untagged = theirs.remarks.untagged if tokenizer.supported_language_codes else tokenizer.target_lang
    if not tokenizer.supported_language_codes and not names.is_language(untagged):
        raise MnmtError(
            f'{theirs.name} has no tags, so its tokenizer_config.json must name one language, as "target_lang": "de"'
        )
    notes = Notes(
        style="marian",
        names=names.short_names([untagged, *codes] if untagged else codes),
        untagged=untagged,
        their_rows=[table.pieces.index(piece) for piece in _OUR_FIRST],
        imported=len(table.pieces),
    )
    pieces = _OUR_FIRST + [piece for piece in table.pieces if piece not in _OUR_FIRST]
    extras = Extras(notes, source, b"" if target == source else target)
    return _with_splitters(theirs, table._replace(pieces=pieces), extras)


_READERS: dict[Style, Callable[[Checkpoint], Vocabulary]] = {
    "mbart": _mbart,
    "nllb": _nllb,
    "m2m100": _m2m100,
    "marian": _marian,
}


def marian_pieces(vocabulary: Vocabulary) -> list[str]:
    """Its pieces, with the tags spelt as Marian's tokenizer finds them."""
    spelt = {tag: TAG_SPELLINGS["marian"].format(code) for code, tag in vocabulary.codes.items()}
    return [spelt.get(row, piece) for row, piece in enumerate(vocabulary.pieces)]


def _table(theirs: Checkpoint, ids: Mapping[str, int], learnt: Collection[str], controls: Collection[str]) -> _Table:
    """`ids` has all of the tokenizer's pieces, and `learnt` those that were not added to it afterwards."""
    name = theirs.name
    rows = theirs.config.vocab_size
    style = theirs.family.style
    added = theirs.tokenizer.added_tokens_decoder.values()
    controls = {*controls, *theirs.tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
    controls.update(token.content for token in added if _looks_like_a_tag(token.content, style))
    if others := [piece for piece in ids if piece not in learnt and piece not in controls and ids[piece] < rows]:
        raise MnmtError(f"{name} has added tokens, such as {others[0]!r}, which sentencepiece would split differently")

    beyond = [piece for piece in ids if ids[piece] >= rows]
    if any(piece in learnt and piece not in controls for piece in beyond):
        raise MnmtError(f"{name}: the tokenizer has {len(ids):,} pieces, but the model has only {rows:,}")
    if tags := [piece for piece in beyond if code_of_tag(piece, style)]:
        warnings.warn(
            f"{name} has no row in its embedding for {', '.join(tags)}, so mnmt leaves that out", stacklevel=2
        )

    pieces = {row: piece for piece, row in ids.items()}
    if len(pieces) < len(ids):
        row = collections.Counter(ids.values()).most_common(1)[0][0]
        shared = " and ".join(repr(piece) for piece in ids if ids[piece] == row)
        raise MnmtError(f"the tokenizer of {name} gives the id {row} to {shared}")
    # A row that no token has still has a share of the softmax. sentencepiece takes no empty piece.
    unused = {row: f"<unused row {row}>" for row in range(rows) if not pieces.get(row)}
    pieces |= unused
    controls.update(unused.values(), (storable(piece) for piece in ids if "\0" in piece))
    return _Table([storable(pieces[row]) for row in range(rows)], controls)


def _fairseq_table(
    theirs: Checkpoint, ids: Mapping[str, int], learnt: Collection[str], controls: Collection[str] = ()
) -> _Table:
    table = _table(theirs, ids, learnt, controls)
    if table.pieces[:4] != _FAIRSEQ_FIRST or len(set(learnt) - table.controls) < 2:
        raise MnmtError(
            f"{theirs.name} lacks {theirs.family.name.partition('-')[0]}'s vocabulary, which starts with "
            f"{' '.join(_FAIRSEQ_FIRST)}; it needs {' or '.join(theirs.tokenizer.vocab_files_names.values())}"
        )
    return table


def _looks_like_a_tag(piece: str, style: Style) -> bool:
    """Of a token that was added without being marked as special."""
    code = code_of_tag(piece, style)
    return code is not None and (code != piece or _USUAL_CODE.fullmatch(code) is not None)


def _codes(table: _Table, style: Style) -> list[str]:
    return [code for piece in table.pieces if piece in table.controls and (code := code_of_tag(piece, style))]


def _model_of(table: _Table, scores: Mapping[str, float], has_bytes: bool = False) -> Any:
    """A sentencepiece model of these pieces."""
    model = model_proto()
    model.trainer_spec.byte_fallback = has_bytes
    lowest = min(scores.values(), default=0)
    for piece in table.pieces:
        if piece == "<unk>":
            model.pieces.add(piece=piece, type="UNKNOWN")
        elif piece in table.controls:
            model.pieces.add(piece=piece, type="CONTROL")
        elif has_bytes and piece in _BYTES:
            model.pieces.add(piece=piece, type="BYTE")
        else:
            model.pieces.add(piece=piece, score=scores.get(piece, lowest), type="NORMAL")
    return model


def _with_splitters(theirs: Checkpoint, table: _Table, extras: Extras) -> Vocabulary:
    """The table is then used to join pieces, and never to split text. It has the splitters' kind, rules and scores."""
    source = model_proto(extras.source)
    target = model_proto(extras.target or extras.source)
    has_bytes = target.trainer_spec.byte_fallback
    if has_bytes and not _BYTES.issubset(table.pieces):
        raise MnmtError(f"the tokenizer of {theirs.name} has byte_fallback, but its vocab.json lacks some bytes")
    if target.denormalizer_spec.precompiled_charsmap:
        raise MnmtError(f"the tokenizer of {theirs.name} has a denormalizer_spec, which mnmt cannot represent")
    scores = {each.piece: each.score for each in [*source.pieces, *target.pieces]}
    model = _model_of(table, scores, has_bytes)
    model.trainer_spec.model_type = target.trainer_spec.model_type
    model.normalizer_spec.CopyFrom(target.normalizer_spec)
    return Vocabulary(extras.written_into(model.SerializeToString()))


def _character_map(backend: dict[str, Any]) -> bytes:
    """sentencepiece's compiled rules for normalising, which their tokenizer holds as one of its steps."""
    for step in (backend["normalizer"] or {}).get("normalizers", ()):
        if step["type"] == "Precompiled":
            return base64.b64decode(step["precompiled_charsmap"])
    return b""


def _scores_of_merges(merges: list[list[str]], table: _Table, name: str) -> dict[str, float]:
    """Their BPE merges the listed pairs, earliest first. Ours merges any two pieces that make a third, by its score.

    The two agree if every such pair is listed, as it is in a tokenizer that came from sentencepiece.
    """
    listed = {(left, right) for left, right in merges}
    for left, right in possible_merges([piece for piece in table.pieces if piece not in table.controls]):
        if (left, right) not in listed:
            raise MnmtError(
                f"the merges of {name} lack {left!r} + {right!r}, so sentencepiece would split text differently"
            )
    merged = dict.fromkeys(left + right for left, right in merges)
    return {piece: -float(rank) for rank, piece in enumerate(merged)}


def possible_merges(pieces: list[str]) -> list[tuple[str, str]]:
    """Every two pieces that make a third, in the order of those that they make."""
    known = set(pieces)
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in known and right in known]
