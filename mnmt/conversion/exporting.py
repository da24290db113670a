"""A model of ours as a checkpoint of transformers, in the family that computes the same."""

from pathlib import Path
from typing import Any

from mnmt.conversion import tokenizers_out, weights
from mnmt.conversion.checkpoints import without_moses_advice
from mnmt.conversion.descriptions import CONFIG_KEYS, FAMILIES, Family, Remarks
from mnmt.data.vocabulary import Vocabulary
from mnmt.model.folder import Model
from mnmt.model.transformer import ModelSettings
from mnmt.support import storage
from mnmt.support.errors import MnmtError, import_extra

#: The settings that a family describes. A model must have the default of any other.
_DESCRIBED = {*CONFIG_KEYS, "norm", "embedding_norm", "learned_positions", "sinusoids", "output_bias", "tags"}
#: mnmt has none of these, and some families have them by default.
_NO_OTHER_DROPOUT = dict.fromkeys(
    ["attention_dropout", "activation_dropout", "encoder_layerdrop", "decoder_layerdrop"], 0.0
)


def export_model(folder: Path, out: Path) -> Family:
    """Writes the model and its tokenizer for transformers' `from_pretrained`."""
    transformers: Any = import_extra("transformers", "transformers")
    storage.check_output_folder(out)
    model = Model.load(folder)
    family = _family_of(model.card.model, model.vocabulary, folder)
    positions = len(model.network.encoder_input.positions)

    with storage.replacing(out) as partial, storage.scratch_for(partial) as scratch:
        keywords, rows = tokenizers_out.arguments(model.vocabulary, family.style, scratch)
        with without_moses_advice():
            tokenizer = getattr(transformers, family.tokenizer)(**keywords, model_max_length=positions)
        config = transformers.AutoConfig.for_model(family.network.model_type, **_config(model, family, tokenizer))
        generation = transformers.GenerationConfig(**_generation(model, tokenizer, rows))
        for part in (tokenizer, config, generation):
            part.save_pretrained(partial)
        tensors = weights.as_theirs(model.network, family.network, rows)
        storage.write_tensors(partial / "model.safetensors", tensors, for_transformers=True)
    return family


def _family_of(settings: ModelSettings, vocabulary: Vocabulary, folder: Path) -> Family:
    """The first that has the vocabulary's tokenizer and the model's settings."""
    for key, field in ModelSettings.model_fields.items():
        if key not in _DESCRIBED and (value := getattr(settings, key)) != field.default:
            raise MnmtError(f"{folder} has model.{key} = {value}, which no model of transformers has")

    style = "marian" if vocabulary.style == "own" else vocabulary.style
    misfits = {family: _misfits(settings, family) for family in FAMILIES if family.style == style}
    for family, keys in misfits.items():
        if not keys:
            return family
    reasons = [
        f"{family.name} cannot have {' or '.join(f'model.{key} = {getattr(settings, key)}' for key in keys)}"
        for family, keys in misfits.items()
    ]
    raise MnmtError(f"{folder} fits no model of transformers: {'; '.join(reasons)}")


def _misfits(settings: ModelSettings, family: Family) -> list[str]:
    """The settings that the family cannot have. A table of positions can hold any."""
    network = family.network
    has_table = network.positions != "fairseq"
    fits = {
        "norm": settings.norm == network.norm,
        "embedding_norm": settings.embedding_norm == network.embedding_norm,
        "learned_positions": has_table or not settings.learned_positions,
        "sinusoids": has_table or settings.sinusoids == "fairseq",
        "output_bias": network.has_output_bias or not settings.output_bias,
        "tags": settings.tags in family.schemes,
    }
    return [key for key, does_fit in fits.items() if not does_fit]


def _config(model: Model, family: Family, tokenizer: Any) -> dict[str, Any]:
    """The arguments of their configuration."""
    settings = model.card.model
    remarks = Remarks(tags=settings.tags, directions=model.card.directions, untagged=model.vocabulary.notes.untagged)
    return {
        **{key: getattr(settings, ours) for ours, keys in CONFIG_KEYS.items() for key in keys},
        **_NO_OTHER_DROPOUT,
        **_token_ids(settings, tokenizer),
        "vocab_size": len(model.vocabulary),
        "max_position_embeddings": tokenizer.model_max_length,
        "architectures": [family.network.architecture],
        "dtype": "float32",
        "mnmt": remarks.model_dump(exclude_none=True),
    }


def _generation(model: Model, tokenizer: Any, rows: list[int]) -> dict[str, Any]:
    """The arguments that make their search most like ours."""
    settings = model.card.model
    decoding = model.card.decoding
    banned = set(model.never_output())
    if settings.tags == "mbart50":  # they predict the target's tag, by force
        banned -= set(model.vocabulary.codes.values())
    return {
        **_token_ids(settings, tokenizer),
        "max_length": tokenizer.model_max_length,
        "num_beams": decoding.beam,
        "length_penalty": decoding.length_penalty if decoding.beam > 1 else None,
        "no_repeat_ngram_size": decoding.no_repeat_ngram or None,
        "suppress_tokens": [place for place, row in enumerate(rows) if row in banned],
        "renormalize_logits": True,
    }


def _token_ids(settings: ModelSettings, tokenizer: Any) -> dict[str, int | None]:
    starts = {"mbart25": None, "marian": tokenizer.pad_token_id}  # mBART-25 starts from the target's tag
    return {
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "forced_eos_token_id": tokenizer.eos_token_id,
        "decoder_start_token_id": starts.get(settings.tags, tokenizer.eos_token_id),
    }
