"""Brings what an earlier release stored up to date, as it is read, so that its reader sees today's format.

A stored file gets a key's old meaning from here, and never from the live default. So when a default changes, or a new
key's default is not what was done before, its formats gain a step. A step never changes once it is released.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from mnmt.support.errors import MnmtError

Table = dict[str, Any]

# What each key meant in the files of version 1 that lack it. These are also the first release's defaults.
# fmt: off
_DATA: Table = {
    "train": [], "monolingual": [], "valid": [], "test": [], "new_languages": {}, "max_length": 256, "temperature": 1.0,
    "vocab_size": 32_000, "vocab_type": "bpe", "vocab_sentences": 2_000_000, "vocab_memory": None,
    "normalization": "nmt_nfkc",
    "clean": {"duplicates": False, "copies": False, "overlap": False, "wrong_language": False, "max_ratio": None},
}
_MODEL: Table = {
    "width": 512, "heads": 8, "ffn": 2048, "encoder_layers": 6, "decoder_layers": 6, "norm": "pre", "dropout": 0.1,
    "activation": "relu", "learned_positions": 0, "sinusoids": "marian", "scale_embedding": True,
    "embedding_norm": False, "output_bias": False, "tags": "target", "dispos": 0,
}
_STAGE: Table = {
    "start_from": None, "seed": None, "corpora": [], "objective": "ce", "terms": {}, "alpha": None,
    "stop_gradient": False, "teacher": None, "label_smoothing": 0.1, "smoothing": "fairseq", "denoising": 0.0,
    "updates": 100_000, "epochs": None, "freeze": [], "batch_tokens": 4096, "accumulate": 1, "precision": "auto",
    "plain": [], "optimizer": "torch", "learning_rate": 7e-4, "warmup": 4000, "schedule": "inverse_sqrt", "power": 1.0,
    "betas": [0.9, 0.98], "epsilon": 1e-8, "weight_decay": 0.0, "clip": 0.0, "validate_every": 1000, "patience": 0,
    "save_every": 1000, "log_every": 100, "keep_snapshots": 1, "keep_best": 0, "distill_temperature": 1.0,
    "distill_beta": 0.0, "contrastive_temperature": 0.1, "dispos": None, "substitution": None, "back_translation": None,
    "projection": None, "noise": {"mask": 0.35, "span": 3.5, "permute": True},
    "validation": {
        "best_by": "loss", "sentences": 0, "directions": [], "beam": 1, "at_start": False, "keep_start": False,
    },
}
_CRISS: Table = {
    "encoder": None, "pooling": "mean", "whiten": False, "k": 4, "approximate": False, "fill_to": 0, "min_pairs": 100,
    "warm_start": False, "rounds": 3, "threshold": [1.06], "max_pairs": [], "lexical": [0.0], "gold": None,
    "training": _STAGE,
}
# fmt: on
_RECIPE: Table = {"seed": 1, "initial_model": None, "model": _MODEL, "decoding": {"beam": 5, "length_penalty": 1.0}}
_CRISS_FILES = re.compile(r"(text/(train|valid|test)\d+|round-\d+/(train|valid))\.\{pair\}\.tsv")


def _filled(table: Table, defaults: Table) -> Table:
    tables = {key: _filled(table.get(key, {}), each) for key, each in defaults.items() if isinstance(each, dict)}
    return defaults | table | tables


def _said(table: Table, defaults: Table) -> Table:
    """Version 1 did not store which keys were left out, so a value that equals its default counts as such."""
    said = {}
    for key, value in table.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            said[key] = _said(value, defaults[key])
        elif key not in defaults or value != defaults[key]:
            said[key] = value
    return said


def _corpora(data: Table, path: Path) -> Table:
    """A corpus with no `quoting` took doubtful quotation marks as text. In CRISS's own files, all of them are."""

    def corpus(old: Table) -> Table:
        is_named_so = _CRISS_FILES.fullmatch(old.get("tsv") or "")
        if is_named_so and any((folder / "text" / "text.json").exists() for folder in path.absolute().parents[:4]):
            return old | {"columns": [1, 2], "quoting": "none"}
        return old | {"quoting": old.get("quoting") or "detect"}

    return data | {split: list(map(corpus, data[split])) for split in ("train", "valid", "test") if split in data}


def _data(data: Table, path: Path) -> Table:
    """Version 1's "identity" also flattened white space. The vocabulary that was learnt with it still does."""
    data = _corpora(_filled(data, _DATA), path)
    return data | {"normalization": "lossless"} if data["normalization"] == "identity" else data


def _stage_said(stage: Table) -> Table:
    said = _said(stage, _STAGE | {"back_translation": {"drop_loops": False}})
    said["validation"].pop("keep_start", None)  # it had either default, by the recipe's version
    return said


def _criss(recipe: Table, path: Path) -> tuple[Table, Table]:
    """A CRISS run did not store its [criss], so these are its keys as left out, and those that must have been said.

    Each round has a record of its own, which holds the recipe to the rest.
    """
    record = path.with_name("round-1") / "round.json"
    settings = json.loads(record.read_bytes())["settings"] if record.exists() else {}
    training = settings.get("training", {})
    stages = [training] if training else recipe["stages"].values()
    keep_start = any(stage.get("validation", {}).get("keep_start") for stage in stages)
    first, second, *_ = (text["languages"][0] for text in recipe["data"]["monolingual"])
    pairs = settings.get("pairs", [f"{first}-{second}"])
    own = {"validation": {"keep_start": keep_start}, "back_translation": training.get("back_translation")}
    return _filled({"pairs": pairs, "training": own}, _CRISS), {"training": _stage_said(_filled(own, _STAGE))}


def _run_2(run: Table, path: Path) -> Table:
    recipe = _filled(run["recipe"], _RECIPE)
    recipe["data"] = _data(recipe["data"], path)
    recipe["stages"] = {name: _filled(stage, _STAGE) for name, stage in recipe["stages"].items()}
    said = _said(recipe, _RECIPE | {"data": _DATA, "criss": None})
    said["data"] = _said(said["data"], {"vocab_memory": 3.0, "normalization": "lossless"})  # from recipe version 2
    said["stages"] = {name: _stage_said(stage) for name, stage in recipe["stages"].items()}
    if (path.with_name("text") / "text.json").exists():
        recipe["criss"], said["criss"] = _criss(recipe, path)
    return {"initial_weights": None, "prepared_data": None} | run | {"recipe": recipe, "said": said}


def _run_3(run: Table, path: Path) -> Table:
    return run | {"recipe": {"first_weights": "xavier"} | run["recipe"], "fits_rounds": False}


def _data_2(manifest: Table, path: Path) -> Table:
    return manifest | {"settings": _data(manifest["settings"], path)}


def _checkpoint_2(header: Table, path: Path) -> Table:
    progress = {"best_score": header["progress"]["best_loss"]} | header["progress"]  # at first, only the loss chose
    return header | {"stage": _filled(header["stage"], _STAGE), "progress": progress}


def _text_2(manifest: Table, path: Path) -> Table:
    settings = _corpora(manifest["settings"], path)
    settings.pop("normalization", None)
    return {"settings": settings, "sha256": manifest["sha256"]}


def _round_2(record: Table, path: Path) -> Table:
    if record["scoring"]:
        record["scoring"]["split_sentences"] = False
    if not record["settings"]:  # round 0
        return record
    defaults = {"fill_to": 0, "warm_start": False, "lexical": 0.0, "training": _STAGE}
    return record | {"settings": _filled(record["settings"], defaults)}


def _same(content: Table, path: Path) -> Table:
    return content


#: For each format, the steps from version 1 to 2, from 2 to 3, and so on. Each is given the content and its file.
#: This release writes the version after the last step.
MIGRATIONS: dict[str, list[Callable[[Table, Path], Table]]] = {
    "recipe": [_same, _same],
    "run": [_run_2, _run_3],
    "data": [_data_2],
    "model": [],
    "checkpoint": [_checkpoint_2],
    "scores": [],
    "translations": [],
    "comparison": [],
    "search": [],
    "text": [_text_2],
    "round": [_round_2],
}


def current_version(kind: str) -> int:
    """The version of a format that this release writes."""
    return 1 + len(MIGRATIONS[kind])


def migrate(kind: str, content: Table, version: object, path: Path) -> Table:
    """The content of a file of that version, as this release would have written it."""
    current = current_version(kind)
    if version not in range(1, current + 1):
        is_newer = isinstance(version, int) and version > current
        advice = "upgrade mnmt" if is_newer else "a version is a whole number from 1"
        raise MnmtError(f"{path} has {kind} format version {version!r}, and this mnmt reads up to {current}; {advice}")
    try:
        for step in MIGRATIONS[kind][int(cast(int, version)) - 1 :]:
            content = step(content, path)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise MnmtError(f"{path} is damaged: it is no {kind} file of version {version} ({error!r})") from None
    return content
