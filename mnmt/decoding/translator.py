"""Text in, text out."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from mnmt.data.batching import cut_by_tokens
from mnmt.decoding.search import beam_search
from mnmt.devices import autocast, choose_device, choose_dtype
from mnmt.errors import MnmtError
from mnmt.model.folder import DecodingSettings, Model
from mnmt.model.tags import decoder_prefix, tagged_source
from mnmt.settings import validate


class Translator:
    """A trained model. Make one with `Translator.load`."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: str | torch.device = "auto", precision: str = "fp32"
    ) -> "Translator":
        """Opens a model's folder. `precision` is "fp32", "bf16", "fp16", or "auto" for what is fast on the device."""
        chosen = choose_device(device)
        model = Model.load(Path(path).expanduser())
        model.network.to(chosen)
        return cls(model, choose_dtype(precision, chosen))

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that it has tags for."""
        return self._model.vocabulary.languages

    @property
    def directions(self) -> list[str]:
        """Those that it was trained on, such as "en-de". The others are zero-shot."""
        return list(self._model.card.directions)

    def translate(
        self,
        lines: Iterable[str],
        *,
        to: str,
        source: str | None = None,
        pivot: str | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
        batch_tokens: int = 2048,
    ) -> list[str]:
        """One translation for each line, in order. A blank line stays blank; an over-long one is cut, with a warning.

        Args:
            to: the language to translate into.
            source: the language of the lines. Only a model with mBART's tags needs it.
            pivot: translate into this language first.
            beam, length_penalty: None takes the recipe's.
            batch_tokens: source tokens to decode at once. It changes speed and memory, not the result.
        """
        if isinstance(lines, str):
            raise TypeError("lines must be a list of strings; for one sentence, pass [sentence]")
        settings = decoding_settings(self, beam, length_penalty)
        return translate_lines(
            self, list(lines), source=source, to=to, pivot=pivot, settings=settings, batch_tokens=batch_tokens
        )


def decoding_settings(translator: Translator, beam: int | None, length_penalty: float | None) -> DecodingSettings:
    """The model's own settings, with `beam` and `length_penalty` in their place where they are not None."""
    values = translator._model.card.decoding.model_dump()
    if beam is not None:
        values["beam"] = beam
    if length_penalty is not None:
        values["length_penalty"] = length_penalty
    return validate(DecodingSettings, values, "decoding")


def translate_lines(
    translator: Translator,
    lines: list[str],
    source: str | None,
    to: str,
    pivot: str | None,
    settings: DecodingSettings,
    batch_tokens: int,
    first_line: int = 1,
    advance: Callable[[int], None] = lambda _: None,
    name: str = "line",
) -> list[str]:
    """`Translator.translate`, for callers that report progress or translate a file in parts.

    `name` and `first_line` are for the warnings; `advance` is told how many more lines are done.
    """
    vocabulary = translator._model.vocabulary
    network = translator._model.network
    target_tag = vocabulary.tag(to)
    source_tag = vocabulary.tag(source or to)
    scheme = network.settings.tags
    if source is None and scheme != "target":
        raise MnmtError(
            "this model has mBART's tags, so it must be told the source's language: give --from, or source="
        )
    if batch_tokens < 1:
        raise MnmtError(f"batch_tokens must be at least 1, got {batch_tokens}")
    if pivot is not None and vocabulary.tag(pivot) not in (target_tag, source_tag):
        lines = translate_lines(
            translator,
            lines,
            source=source,
            to=pivot,
            pivot=None,
            settings=settings,
            batch_tokens=batch_tokens,
            first_line=first_line,
        )
        source_tag = vocabulary.tag(pivot)

    sentences = vocabulary.encode(lines)
    _cut_long_sentences(sentences, network.max_length, name=name, first_line=first_line)

    # Sentences of like length are decoded together. Blank lines are done already.
    order = [i for i, sentence in enumerate(sentences) if sentence]
    order.sort(key=lambda i: len(sentences[i]))
    advance(len(lines) - len(order))
    lengths = np.array([len(sentences[i]) + 2 for i in order], np.int64)  # with the tag and </s>

    results = [""] * len(lines)
    banned = vocabulary.never_output()
    prefix = decoder_prefix(scheme, target_tag)
    for run in cut_by_tokens(lengths, batch_tokens):
        batch = order[run]
        sources = [tagged_source(scheme, sentences[i], source_tag, target_tag) for i in batch]
        limits = [min(3 * len(sentences[i]) + 10, network.max_length) for i in batch]
        try:
            with autocast(network.device, translator._dtype):
                outputs = beam_search(
                    network,
                    sources,
                    limits=limits,
                    banned=banned,
                    beam=settings.beam,
                    length_penalty=settings.length_penalty,
                    prefix=prefix,
                )
        except torch.OutOfMemoryError as error:
            raise MnmtError(f"out of memory with batch_tokens = {batch_tokens}; lower it. ({error})") from None
        if not all(outputs):
            raise MnmtError(
                f"the model's scores are not finite in {translator._dtype}; if that is half precision, use fp32"
            )
        for i, output in zip(batch, outputs, strict=True):
            results[i] = vocabulary.decode(output)
        advance(len(outputs))
    return results


def _cut_long_sentences(sentences: list[list[int]], longest: int, *, name: str, first_line: int) -> None:
    """Cuts them in place, with a warning that points at the caller of `Translator.translate`."""
    for number, sentence in enumerate(sentences, first_line):
        if len(sentence) > longest:
            message = f"{name} {number} has {len(sentence)} pieces; only the first {longest} are translated"
            warnings.warn(message, stacklevel=4)
            del sentence[longest:]
