"""Opens a checkpoint with transformers, and finds its family. It opens no pickle and runs no remote code."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mnmt.conversion.descriptions import FAMILIES, Family, Remarks
from mnmt.support import storage
from mnmt.support.errors import MnmtError, import_extra, refuse_missing_folder
from mnmt.support.settings import validate

#: Settings of a configuration or a tokenizer that mnmt can represent only with these values.
_CONFIG_NEEDS = {"share_encoder_decoder_embeddings": True, "quantization_config": None}
_TOKENIZER_NEEDS = {"separate_vocabs": False, "legacy_behaviour": False, "sp_model_kwargs": {}}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Their model, in memory."""

    name: str
    family: Family
    config: Any
    generation: Any  # its GenerationConfig
    tokenizer: Any
    weights: dict[str, Tensor]
    remarks: Remarks

    def numbers_added_tokens(self) -> bool:
        """Whether a file has the ids of the tokens that follow the pieces. A sentencepiece model alone has not."""
        from transformers.models.auto.tokenization_auto import get_tokenizer_config
        from transformers.utils.hub import has_file

        return "added_tokens_decoder" in get_tokenizer_config(self.name) or has_file(self.name, "tokenizer.json")


def load(name: str) -> Checkpoint:
    """`name` is a folder, or a model on the Hugging Face Hub."""
    transformers: Any = import_extra("transformers", "transformers")
    refuse_missing_folder(name)
    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder)
        _check_files(folder)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        families = [family for family in FAMILIES if family.network.model_type == config.model_type]
        if not families:
            raise MnmtError(f"{name} is a {config.model_type} model; mnmt imports mBART, NLLB, M2M100 and Marian")
        _check_values(config, _CONFIG_NEEDS, name)
        with without_moses_advice():
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        family = _with_tokenizer(families, type(tokenizer).__name__, name)
        _check_values(tokenizer, _TOKENIZER_NEEDS, f"the tokenizer of {name}")
        with storage.reading(folder):
            model, report = getattr(transformers, family.network.architecture).from_pretrained(
                name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
            )
    except MnmtError:
        raise
    except Exception as error:  # a damaged file may raise anything, from any of several libraries
        reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        raise MnmtError(f"could not load {name}, from a folder or the Hugging Face Hub: {reason}") from None
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise MnmtError(f"{name} lacks {len(missing)} weights, such as {missing[0]}")
    return Checkpoint(
        name=name,
        family=family,
        config=model.config,
        generation=model.generation_config,
        tokenizer=tokenizer,
        weights=model.state_dict(),
        remarks=validate(Remarks, getattr(config, "mnmt", {}), f'"mnmt" in the config.json of {name}'),
    )


@contextlib.contextmanager
def without_moses_advice() -> Iterator[None]:
    """Marian's tokenizer recommends sacremoses, though it splits text without it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
        yield


def _check_files(folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise MnmtError(f"{folder} holds an adapter; merge it into its model first")
    if any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors")):
        raise MnmtError(
            f"the weights in {folder} are a pickle, which mnmt does not open. If you trust it, load it with "
            "transformers and call save_pretrained, which writes safetensors."
        )


def _check_values(settings: Any, needs: dict[str, Any], owner: str) -> None:
    for key, needed in needs.items():
        if (value := getattr(settings, key, needed)) != needed:
            raise MnmtError(f"{owner} has {key} = {value}, which mnmt cannot represent")


def _with_tokenizer(families: list[Family], tokenizer: str, name: str) -> Family:
    for family in families:
        if family.tokenizer == tokenizer:
            return family
    raise MnmtError(f"{name} has a {tokenizer}; it needs {' or '.join(family.tokenizer for family in families)}")
