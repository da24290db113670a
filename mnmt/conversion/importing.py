"""A checkpoint of transformers as a model of ours. What our network or our search cannot reproduce is refused."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from mnmt.conversion import checkpoints, tokenizers_in, weights
from mnmt.conversion.checkpoints import Checkpoint
from mnmt.conversion.descriptions import CONFIG_KEYS
from mnmt.conversion.names import source_languages
from mnmt.data.trimming import trim
from mnmt.data.vocabulary import EOS, PAD, Vocabulary
from mnmt.model.folder import Card, DecodingSettings, Model
from mnmt.model.positions import FAIRSEQ_FIRST_POSITION, sinusoids
from mnmt.model.tags import ADDED_TOKENS, Scheme, decoder_prefix, tags_source
from mnmt.model.transformer import ModelSettings
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import validate

#: Our decoding settings, and the keys of generation_config.json that give them.
_TAKEN = {"beam": "num_beams", "length_penalty": "length_penalty", "no_repeat_ngram": "no_repeat_ngram_size"}
#: Its other keys that tune their search, with the value at which each does nothing.
_PREFERENCES = {
    "do_sample": False,
    "min_length": 0,
    "min_new_tokens": 0,
    "encoder_no_repeat_ngram_size": 0,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
}


def import_model(name: str, out: Path, trim_to: Iterable[str] | None = None) -> Model:
    """`name` is a folder, or a model on the Hugging Face Hub. `trim_to` is text whose pieces are to be kept."""
    storage.check_output_folder(out)
    theirs = checkpoints.load(name)
    _check_embeddings_are_tied(theirs)
    vocabulary = tokenizers_in.read_vocabulary(theirs)
    order = vocabulary.their_order()
    rows = sorted(range(len(order)), key=order.__getitem__)  # their row for each of ours

    settings = _settings(theirs, rows)
    card = Card(
        model=settings,
        max_length=theirs.config.max_position_embeddings - ADDED_TOKENS,
        directions=_directions(theirs, vocabulary),
        decoding=_decoding(theirs, vocabulary, rows, settings.tags),
    )
    if trim_to is not None:
        vocabulary, kept = trim(vocabulary, trim_to)
        rows = [rows[row] for row in kept]
    if untrained := _untrained(theirs, vocabulary, rows):
        vocabulary = vocabulary.with_first_added(untrained[0])

    model = Model.new(card, vocabulary)
    model.set_weights(weights.as_ours(theirs.weights, theirs.family.network, settings, rows), Path(name))
    with storage.replacing(out) as partial:
        model.save(partial)
    return model


def _check_embeddings_are_tied(theirs: Checkpoint) -> None:
    for copy in weights.EMBEDDING_COPIES:
        if not torch.equal(theirs.weights[f"{copy}.weight"], theirs.weights[weights.EMBEDDING]):
            raise MnmtError(
                f"{theirs.name} has a {copy} of its own, and mnmt ties all embeddings, as tie_word_embeddings does"
            )


def _settings(theirs: Checkpoint, rows: list[int]) -> ModelSettings:
    config = theirs.config
    network = theirs.family.network
    values: dict[str, Any] = {}
    for ours, keys in CONFIG_KEYS.items():
        values[ours] = getattr(config, keys[0])
        if values[ours] != getattr(config, keys[-1]):
            raise MnmtError(f"{theirs.name} has different {' and '.join(keys)}, and mnmt has one setting for both")
    if values["activation"] == "silu":
        values["activation"] = "swish"
    if values["activation"] not in ("relu", "gelu", "swish"):
        raise MnmtError(f"{theirs.name} has activation_function = {values['activation']}; mnmt has relu, gelu, swish")

    values |= _positions(theirs)
    values["norm"] = network.norm
    values["embedding_norm"] = network.embedding_norm
    values["output_bias"] = network.has_output_bias and bool(theirs.weights[weights.OUTPUT_BIAS].any())
    values["tags"] = _scheme(theirs, rows)
    return validate(ModelSettings, values, theirs.name)


def _positions(theirs: Checkpoint) -> dict[str, Any]:
    config = theirs.config
    kind = theirs.family.network.positions
    if kind == "fairseq":
        if config.pad_token_id != FAIRSEQ_FIRST_POSITION - 1:
            raise MnmtError(f"{theirs.name} has pad_token_id = {config.pad_token_id}, which shifts its positions")
        return {"sinusoids": "fairseq"}
    if kind == "frozen":
        # Tables that were stored in half precision are not these, and transformers uses them as they are.
        exact = sinusoids(config.max_position_embeddings, config.d_model)
        tables = [theirs.weights[key] for key in weights.POSITIONS.values()]
        if all(table.shape == exact.shape and torch.allclose(table, exact, rtol=0, atol=2e-7) for table in tables):
            return {}
    return {"learned_positions": config.max_position_embeddings}


def _scheme(theirs: Checkpoint, rows: list[int]) -> Scheme:
    """The first of the family's that starts the decoder as the checkpoint does."""
    schemes = theirs.family.schemes
    if theirs.family.style == "mbart":  # it is trained alike whatever its decoder_start_token_id is
        return schemes[0]
    starts = {theirs.config.decoder_start_token_id, theirs.generation.decoder_start_token_id} - {None}
    for scheme in schemes:
        first = decoder_prefix(scheme, target_tag=PAD)[0]
        if starts == {rows[first]} and theirs.remarks.tags in (None, scheme):
            return scheme
    raise MnmtError(
        f"{theirs.name} has decoder_start_token_id = {' and '.join(map(str, sorted(starts))) or None}, and mnmt starts "
        f"a {theirs.family.name} model from {rows[decoder_prefix(schemes[0], target_tag=PAD)[0]]}"
    )


def _directions(theirs: Checkpoint, vocabulary: Vocabulary) -> list[str]:
    """Of the published models, only Marian's say what they were trained on."""
    if theirs.remarks.directions is not None:
        return theirs.remarks.directions
    sources = source_languages(getattr(theirs.tokenizer, "source_lang", None))
    return sorted({f"{source}-{target}" for source in sources for target in vocabulary.languages if source != target})


def _decoding(theirs: Checkpoint, vocabulary: Vocabulary, rows: list[int], scheme: Scheme) -> DecodingSettings:
    generation = theirs.generation
    _check_token_rules(theirs, vocabulary, rows, scheme)
    if unused := [key for key, idle in _PREFERENCES.items() if getattr(generation, key, None) not in (None, idle)]:
        warnings.warn(f"{theirs.name} has {', '.join(unused)}, which mnmt's search will not use", stacklevel=3)
    values = {ours: value for ours, key in _TAKEN.items() if (value := getattr(generation, key)) is not None}
    return validate(DecodingSettings, values, f"{', '.join(_TAKEN.values())} of {theirs.name}")


def _check_token_rules(theirs: Checkpoint, vocabulary: Vocabulary, rows: list[int], scheme: Scheme) -> None:
    """Our search bans the control symbols and untrained pieces, ends with `</s>`, and may be given the target's tag."""
    banned = {rows[row] for row in vocabulary.never_output() + _untrained(theirs, vocabulary, rows)}
    end = {rows[EOS]}
    tags = {rows[tag] for tag in vocabulary.codes.values()} if tags_source(scheme) else set()
    allowed: dict[str, set[int]] = {
        "bad_words_ids": banned | end,  # transformers drops a rule against `</s>`
        "suppress_tokens": banned,
        "begin_suppress_tokens": banned | end,
        "eos_token_id": end,
        "forced_eos_token_id": end,
        "forced_bos_token_id": tags,
        "sequence_bias": set(),
    }
    for key, tokens in allowed.items():
        value = getattr(theirs.generation, key, None)
        if value is None:
            continue
        entries = value if isinstance(value, list) else [value]
        if not all(_is_one_of(entry, tokens) for entry in entries):
            raise MnmtError(
                f"{theirs.name} has {key} = {value}, which mnmt's search cannot follow. "
                "To translate without that rule, remove it from generation_config.json."
            )


def _untrained(theirs: Checkpoint, vocabulary: Vocabulary, rows: list[int]) -> list[int]:
    """The pieces that an export of ours bans, because they were added and are still copies of `<unk>`."""
    table = theirs.weights[weights.EMBEDDING]
    banned = set(theirs.generation.suppress_tokens or ())
    suspects = {ours for ours, row in enumerate(rows) if row in banned}.difference(vocabulary.never_output())
    return [ours for ours in sorted(suspects) if torch.equal(table[rows[ours]], table[rows[vocabulary.unk]])]


def _is_one_of(entry: Any, tokens: set[int]) -> bool:
    """An entry of a rule is a token, or a sequence of them."""
    if isinstance(entry, list) and len(entry) == 1:
        (entry,) = entry
    return isinstance(entry, int) and entry in tokens
