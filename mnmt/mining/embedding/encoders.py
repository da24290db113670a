"""Sentences to embeddings, with one of our models or a sentence-transformers model."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mnmt.data.batching import cut_by_tokens
from mnmt.data.prepared import Integers
from mnmt.decoding.sentences import halves
from mnmt.mining.vectors.files import write_embeddings
from mnmt.model.folder import CARD, Model, model_files
from mnmt.model.packing import Packed
from mnmt.model.tags import tagged_source, tags_source
from mnmt.model.transformer import Transformer
from mnmt.support.devices import autocast, choose_dtype
from mnmt.support.errors import MnmtError, import_extra, refuse_missing_folder
from mnmt.support.terminal import progress_bar

Embeddings = NDArray[np.float32]
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}
_BLOCK = 4096  # lines that are sorted by length together
_SPECIAL_TOKENS = 4  # the most that a tokenizer adds to a line
_LONGEST_TOKEN = 32  # characters. A line of longer ones is cut without being counted
_DATA_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]  # all that a sentence-transformers model is read from


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A model that makes a row of `dim` floats from a sentence."""

    dim: int
    function: Callable[[list[str], str | None], Embeddings]  # of some lines and their language
    language: str | None = None
    is_translator: bool = False  # one of our models, which was not trained to embed

    def of(self, language: str | None) -> "Encoder":
        """For text in this language, which matters only to a model that tags its sources."""
        return dataclasses.replace(self, language=language)

    def encode(self, lines: list[str]) -> Embeddings:
        """[lines, dim], in one call of the model. No line may be blank."""
        return self.function(lines, self.language)

    def blocks(self, lines: Sequence[str], name: str, progress: bool = True) -> Iterator[Embeddings]:
        """A row for each line. A blank line's is zero."""
        with progress_bar(progress) as bar:
            task = bar.add_task(f"embedding {name}", total=len(lines))
            for start in range(0, len(lines), _BLOCK):
                block = lines[start : start + _BLOCK]
                rows = np.zeros((len(block), self.dim), np.float32)
                filled = [i for i, line in enumerate(block) if line.strip()]
                if filled:
                    try:
                        rows[filled] = self.encode([block[i] for i in filled])
                    except torch.OutOfMemoryError as error:
                        raise MnmtError(f"out of memory while embedding {name}: {error}") from None
                yield rows
                bar.advance(task, len(block))

    def embed(self, lines: Sequence[str], name: str) -> Embeddings:
        """[lines, dim], in memory. `name` is what the progress bar calls the text."""
        no_rows = np.empty((0, self.dim), np.float32)  # gives an empty text its shape
        return np.concatenate([no_rows, *self.blocks(lines, name)])

    def write(self, path: Path, lines: Sequence[str], name: str, *, fp16: bool, progress: bool = True) -> None:
        """Write a row for each line to `path`, with one block in memory at a time."""
        write_embeddings(path, self.blocks(lines, name, progress), (len(lines), self.dim), fp16)


def load_encoder(name: str, device: torch.device, precision: str, pooling: str, tag: str | None) -> Encoder:
    """`name` is a folder, or a model on the Hugging Face Hub. `pooling` and `tag` are for our own models."""
    folder = Path(name).expanduser()
    dtype = choose_dtype(precision, device)
    if (folder / CARD).exists() or any(folder.glob(f"*/{CARD}")):
        return _ours(Model.load(folder), device, dtype, pooling, tag)
    if not folder.is_dir():
        folder = _download(name)
    return _sentence_transformer(folder, device, dtype)


def encoder_files(name: str) -> list[Path]:
    """The files that `load_encoder` would read from a folder, which no output may replace."""
    folder = Path(name).expanduser()
    if (folder / CARD).exists():
        return model_files(folder)
    return [path for pattern in _DATA_FILES for path in folder.rglob(pattern)] if _is_foreign(folder) else []


def _is_foreign(folder: Path) -> bool:
    """Whether the folder holds a model of sentence-transformers or of transformers."""
    return any((folder / name).exists() for name in ("modules.json", "config.json"))


def _ours(model: Model, device: torch.device, dtype: torch.dtype, pooling: str, tag: str | None) -> Encoder:
    """Every language gets the same target's tag, or that alone would set them apart. A source's tag is its own."""
    vocabulary = model.vocabulary
    network = model.network.to(device)
    default_language = "en" if "en" in vocabulary.languages else vocabulary.languages[0]
    target_tag = vocabulary.tag(tag or default_language)
    longest = network.max_length
    scheme = network.settings.tags

    def encode(lines: list[str], language: str | None) -> Embeddings:
        source_tag = target_tag
        if tags_source(scheme) and tag is None:
            if language is None:
                raise MnmtError(
                    "this model tags its sources, so it must be told the text's language: give --tag to embed, "
                    "or --src-lang and --trg-lang to mine"
                )
            source_tag = vocabulary.tag(language)
        # A line that is longer than the model takes is read in parts, so that all of it counts.
        pieces = vocabulary.encode_as_taught(lines)
        parts = [np.array_split(each, max(1, math.ceil(len(each) / longest))) for each in pieces]
        sources = [tagged_source(scheme, part, source_tag, target_tag) for line in parts for part in line]
        rows = torch.from_numpy(pooled_states(network, sources, dtype, pooling))
        return torch.segment_reduce(rows, pooling, lengths=torch.tensor(list(map(len, parts)))).numpy()

    return Encoder(network.settings.width, encode, is_translator=True)


@torch.no_grad()
def pooled_states(network: Transformer, sources: Sequence[Integers], dtype: torch.dtype, pooling: str) -> Embeddings:
    """[sources, width]: the "mean" or the "max" of each source's encoder states."""
    device = network.device
    lengths = np.fromiter(map(len, sources), np.int64)
    order = lengths.argsort(kind="stable")
    rows = np.empty((len(sources), network.settings.width), np.float32)
    with autocast(device, dtype):  # around all batches, so that the weights are cast once
        for run in cut_by_tokens(lengths[order], _BATCH_TOKENS.get(device.type, 4096)):
            batch = order[run]
            packed = Packed.of([sources[i] for i in batch], device)
            states = network.encode(packed).float()  # [tokens, width], one sentence after another
            sizes = packed.sentences.spans[:, 1].contiguous()
            pooled = torch.segment_reduce(states, pooling, lengths=sizes, unsafe=True)
            rows[batch] = pooled.cpu().numpy()
    return rows


def _download(name: str) -> Path:
    """Only data comes down: no pickle, no code, and no second copy of the weights."""
    refuse_missing_folder(name)
    import_extra("sentence_transformers", "encoders")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_DATA_FILES))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise MnmtError(f"{name} is no folder, and could not be had from the Hugging Face Hub: {reason}") from None


def _sentence_transformer(folder: Path, device: torch.device, dtype: torch.dtype) -> Encoder:
    if not _is_foreign(folder):
        raise MnmtError(f"{folder} is not a model: it has no {CARD}, modules.json or config.json")
    for pickled in (*folder.rglob("pytorch_model.bin"), *folder.rglob("adapter_model.bin")):
        safe_copy = pickled.with_name(f"{pickled.stem.removeprefix('pytorch_')}.safetensors")
        if not safe_copy.exists():
            raise MnmtError(f"{pickled} is a pickle, which mnmt does not open; save the model as safetensors")
    library: Any = import_extra("sentence_transformers", "encoders")
    try:
        model = library.SentenceTransformer(str(folder), device=str(device), model_kwargs={"use_safetensors": True})
    except (OSError, ValueError) as error:
        raise MnmtError(f"could not load {folder}: {error}") from None

    batch_size = 32 if device.type == "cpu" else 128

    limit = model.max_seq_length or math.inf

    def fitting(line: str) -> list[str]:
        """The line, or its parts. The library would keep only the beginning of a long one."""
        is_short = limit == math.inf or len(line) < 4 or len(line.encode()) + _SPECIAL_TOKENS <= limit
        if is_short or (
            len(line) <= _LONGEST_TOKEN * limit and len(model.tokenizer(line, verbose=False).input_ids) <= limit
        ):
            return [line]
        return [part for half in halves(line) for part in fitting(half)]

    def encode(lines: list[str], _: str | None) -> Embeddings:
        parts = list(map(fitting, lines))
        with autocast(device, dtype):
            rows = model.encode(
                [each for line in parts for each in line], batch_size=batch_size, show_progress_bar=False
            )
        if long := sum(len(line) > 1 for line in parts):
            warnings.warn(
                f"{long:,} of {len(lines):,} lines have more than the encoder's {limit} tokens. "
                "Each gets the mean of its parts' embeddings",
                stacklevel=1,
            )
            return torch.segment_reduce(
                torch.from_numpy(rows), "mean", lengths=torch.tensor(list(map(len, parts)))
            ).numpy()
        return rows

    dim = encode(["a"], None).shape[1]
    return Encoder(dim, encode)
