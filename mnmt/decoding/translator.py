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
        self._model, self._dtype = model, dtype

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
        return translate_lines(self, list(lines), source, to, pivot, settings, batch_tokens)


def decoding_settings(translator: Translator, beam: int | None, length_penalty: float | None) -> DecodingSettings:
    given = {name: value for name, value in (("beam", beam), ("length_penalty", length_penalty)) if value is not None}
    return validate(DecodingSettings, translator._model.card.decoding.model_dump() | given, "decoding")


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
    """`name` and `first_line` are for the warnings; `advance` is told how many more lines are done."""
    vocabulary, network = translator._model.vocabulary, translator._model.network
    tag, source_tag = vocabulary.tag(to), vocabulary.tag(source or to)
    scheme, longest = network.settings.tags, network.max_length
    if source is None and scheme != "target":
        raise MnmtError(
            "this model has mBART's tags, so it must be told the source's language: give --from, or source="
        )
    if batch_tokens < 1:
        raise MnmtError(f"batch_tokens must be at least 1, got {batch_tokens}")
    if pivot is not None and vocabulary.tag(pivot) not in (tag, source_tag):
        lines = translate_lines(translator, lines, source, pivot, None, settings, batch_tokens, first_line)
        source_tag = vocabulary.tag(pivot)

    sentences = vocabulary.encode(lines)
    for number, sentence in enumerate(sentences, first_line):
        if len(sentence) > longest:
            warnings.warn(
                f"{name} {number} has {len(sentence)} pieces; only the first {longest} are translated", stacklevel=3
            )
            del sentence[longest:]
    order = sorted((i for i, sentence in enumerate(sentences) if sentence), key=lambda i: len(sentences[i]))
    advance(len(lines) - len(order))
    results, banned = [""] * len(lines), vocabulary.never_output()
    prefix = decoder_prefix(scheme, tag)
    for run in cut_by_tokens(np.array([len(sentences[i]) + 2 for i in order], np.int64), batch_tokens):
        sources = [tagged_source(scheme, sentences[i], source_tag, tag) for i in order[run]]
        limits = [min(3 * len(sentences[i]) + 10, longest) for i in order[run]]
        try:
            with autocast(network.device, translator._dtype):
                outputs = beam_search(network, sources, limits, banned, settings.beam, settings.length_penalty, prefix)
        except torch.OutOfMemoryError as error:
            raise MnmtError(f"out of memory with batch_tokens = {batch_tokens}; lower it. ({error})") from None
        if not all(outputs):
            raise MnmtError(
                f"the model's scores are not finite in {translator._dtype}; if that is half precision, use fp32"
            )
        for i, output in zip(order[run], outputs, strict=True):
            results[i] = vocabulary.decode(output)
        advance(len(outputs))
    return results
