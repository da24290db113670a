"""Text in, text out."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from mnmt.decoding.job import Engine, Job
from mnmt.decoding.native import native_engine
from mnmt.decoding.results import Hypothesis, PairScore
from mnmt.decoding.sampling import Sampling
from mnmt.decoding.search import TorchEngine
from mnmt.model.folder import MAX_BEAM, DecodingSettings, Model
from mnmt.support.devices import choose_device, choose_dtype
from mnmt.support.errors import MnmtError
from mnmt.support.settings import validate

MAX_SAMPLES = 1024  # of one line
_first_process = functools.cache(os.getpid)  # a forked child inherits the answer


class Translator:
    """A trained model. Make one with `Translator.load`."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        self._engine: Engine | None = None  # it is made at the first call, with its own copy of the weights
        self._banned = model.never_output()

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: str | torch.device = "auto", precision: str = "fp32"
    ) -> "Translator":
        """Opens a model's folder.

        Args:
            device: "auto" is a GPU if there is one, unless the precision is "int8".
            precision: "fp32", "bf16", "fp16", "int8" (only on a CPU), or "auto", which is half precision on a GPU
                and "fp32" on a CPU.
        """
        _mind_a_fork()
        chosen = choose_device("cpu" if precision == "int8" and device == "auto" else device)
        dtype = _choose_dtype(precision, chosen)
        model = Model.load(Path(path).expanduser())
        model.network.to(chosen)
        return cls(model, dtype)

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that it translates into."""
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
        max_output: int | None = None,
        no_repeat_ngram: int | None = None,
        sample: Sampling | None = None,
        split_sentences: bool | None = None,
    ) -> list[str]:
        """One translation for each line, in order. What has no words, such as a number or a URL, is copied.

        There is a warning for each translation that is cut. A setting that is None is the model's own.

        Args:
            to: the language to translate into.
            source: the language of the lines. mBART, NLLB and M2M100 need it. Otherwise it is guessed, to find
                where sentences end.
            pivot: translate into this language first.
            beam: how many hypotheses the search keeps. It ranks them by Σ log p / length^`length_penalty`.
            batch_tokens: source tokens to decode at once. It changes speed and memory, not the result.
            max_output: the most pieces in a sentence's translation, up to the model's `max_length`. By default it
                is three times its source's, and ten more.
            no_repeat_ngram: no run of this many pieces comes twice in a sentence's translation. With 0, any may.
            sample: draw the translation at random, in place of a beam search.
            split_sentences: translate each sentence of a line by itself, and join them again. That is the default.
        """
        settings = decoding_settings(
            self,
            sample=sample,
            beam=beam,
            length_penalty=length_penalty,
            max_output=max_output,
            no_repeat_ngram=no_repeat_ngram,
            split_sentences=split_sentences,
        )
        job = start_job(self, settings, source=source, to=to, pivot=pivot, sample=sample, batch_tokens=batch_tokens)
        translations = job.translate(_listed(lines, "lines"))
        job.give_warnings()
        return translations

    def hypotheses(
        self,
        lines: Iterable[str],
        *,
        to: str,
        n: int,
        source: str | None = None,
        pivot: str | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
        batch_tokens: int = 2048,
        max_output: int | None = None,
        no_repeat_ngram: int | None = None,
        sample: Sampling | None = None,
    ) -> list[list[Hypothesis]]:
        """For each line, its `n` best translations or `n` samples, best first. The rest is as in `translate`.

        The recipe's beam is widened to `n` if it is narrower. A line is taken whole, and one that is copied has one
        hypothesis. With a `pivot`, the scores are those of the second translation.
        """
        settings = decoding_settings(
            self,
            n=n,
            sample=sample,
            beam=beam,
            length_penalty=length_penalty,
            max_output=max_output,
            no_repeat_ngram=no_repeat_ngram,
        )
        job = start_job(self, settings, source=source, to=to, pivot=pivot, sample=sample, batch_tokens=batch_tokens)
        found = job.hypotheses(_listed(lines, "lines"), int(n))
        job.give_warnings()
        return found

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        to: str,
        source: str | None = None,
        length_penalty: float | None = None,
        batch_tokens: int = 2048,
    ) -> list[PairScore]:
        """How likely the model finds each target, in the language `to`, as the translation of its source.

        A hypothesis gets its own `log_prob` again, wherever its text splits into the pieces that the search chose.
        """
        sources = _listed(sources, "sources")
        targets = _listed(targets, "targets")
        if len(sources) != len(targets):
            raise MnmtError(f"there are {len(sources)} sources and {len(targets)} targets; they must be pairs")
        settings = decoding_settings(self, length_penalty=length_penalty)
        job = start_job(self, settings, source=source, to=to, batch_tokens=batch_tokens)
        scores = job.score(sources, targets)
        job.give_warnings()
        return scores

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own engine."""
        return vars(self) | {"_engine": None}


def decoding_settings(
    translator: Translator, *, n: int = 1, sample: Sampling | None = None, **chosen: Any
) -> DecodingSettings:
    """The model's own settings, but for the `chosen` ones that are not None. They are to give `n` hypotheses a line."""
    if not isinstance(sample, Sampling | None):
        raise MnmtError(f"sample: give an mnmt.Sampling, such as Sampling(seed=1); got {sample!r}")
    most = MAX_SAMPLES if sample else MAX_BEAM
    if not (isinstance(n, Integral) and 1 <= n <= most):
        raise MnmtError(f"the number of hypotheses must be from 1 to {most}, got {n!r}")
    if sample and chosen.get("beam") not in (None, 1):
        raise MnmtError(f"sampling takes the place of a beam search, so leave out the beam of {chosen['beam']}")

    own = translator._model.card.decoding
    values = own.model_dump() | {"beam": 1 if sample else max(own.beam, int(n))}
    values |= {key: value for key, value in chosen.items() if value is not None}
    settings = validate(DecodingSettings, values, "decoding")
    if not sample and settings.beam < n:
        raise MnmtError(f"a beam of {settings.beam} cannot find {n} hypotheses; make it at least {n}, or leave it out")
    return settings


def start_job(translator: Translator, settings: DecodingSettings, **fields: Any) -> Job:
    """For callers that report progress, or work through a file in parts. `fields` are the other fields of `Job`."""
    _mind_a_fork()
    if translator._engine is None:
        translator._engine = _make_engine(translator._model, translator._dtype)
    return Job(
        translator._model, translator._engine, translator._dtype, translator._banned, settings=settings, **fields
    )


@contextlib.contextmanager
def with_current_weights(translator: Translator) -> Iterator[Translator]:
    """For a model that is still training. The engine outlives the block only if it has graphs, which are dear."""
    translator._banned = translator._model.never_output()
    if isinstance(translator._engine, TorchEngine):
        translator._engine.reload()
    try:
        yield translator
    finally:
        if not (isinstance(translator._engine, TorchEngine) and translator._engine.has_graphs):
            translator._engine = None


def precision_of(translator: Translator) -> str:
    """The name of the precision that it computes in, which is never "auto"."""
    names = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.int8: "int8"}
    return names[translator._dtype]


def knows_source(translator: Translator, language: str) -> bool:
    """Whether its model has a tag for the language, or has been trained to translate from it."""
    return translator._model.knows_source(language)


def device_of(translator: Translator) -> torch.device:
    """Where it computes."""
    return translator._model.network.device


def _mind_a_fork() -> None:
    """OpenMP's threads do not survive a fork, and the child would wait for them for ever. One thread needs none."""
    if os.getpid() != _first_process():
        torch.set_num_threads(1)


def _choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision not in ("auto", "fp32", "bf16", "fp16", "int8"):
        raise MnmtError(f"precision must be auto, fp32, bf16, fp16 or int8; got {precision!r}")
    if precision == "auto" and device.type == "cpu":
        return torch.float32  # in C++, which is faster than half precision in torch
    if precision != "int8":
        return choose_dtype(precision, device)
    if device.type != "cpu":
        raise MnmtError(f"int8 runs only on a CPU, not on {device}; choose the device cpu, or the precision auto")
    return torch.int8


def _make_engine(model: Model, dtype: torch.dtype) -> Engine:
    if model.network.device.type == "cpu" and dtype in (torch.float32, torch.int8):
        return native_engine(model.network, int8=dtype == torch.int8)
    return TorchEngine(model.network, dtype)


def _listed(lines: Iterable[str], name: str) -> list[str]:
    if isinstance(lines, str):
        raise TypeError(f"{name} must be a list of strings; for one sentence, pass [sentence]")
    return list(lines)
