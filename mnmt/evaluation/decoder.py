"""A model with its decoding settings, which translates no text twice."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch

from mnmt.data.text import digest
from mnmt.decoding.translator import Translator, decoding_settings, device_of, knows_source, precision_of, start_job
from mnmt.evaluation.saved import FOLDER, SavedTranslations, Translation
from mnmt.model.folder import DecodingSettings, model_files


class Decoder:
    """Without `saved`, it remembers translations only for as long as it lives."""

    def __init__(
        self,
        translator: Translator,
        settings: DecodingSettings,
        *,
        batch_tokens: int = 2048,
        saved: SavedTranslations | None = None,
    ) -> None:
        self.translator = translator
        self.settings = settings
        self.precision = precision_of(translator)
        self._batch_tokens = batch_tokens
        self._saved = saved
        self._done: dict[object, Translation] = {}  # a multi-way set asks for the pivot's lines many times

    @classmethod
    def open(
        cls,
        model: Path,
        chosen: Mapping[str, object],
        *,
        device: str | torch.device,
        precision: str,
        batch_tokens: int,
        translations: Path | None,
    ) -> "Decoder":
        """Loads a model's folder, with the translations that were saved for exactly this model and these settings.

        `chosen` overrides the model's decoding settings. `translations` is where to save, if not in the model's folder.
        """
        translator, digests = _load(model, device, precision)
        settings = decoding_settings(translator, n=1, sample=None, **chosen)
        made_with: dict[str, object] = {
            "model": digests,
            "decoding": settings.in_use(),
            "precision": precision_of(translator),
            "device": device_of(translator).type,
        }
        if precision_of(translator) != "fp32":  # a line's neighbours in its batch can then change it
            made_with["batch_tokens"] = batch_tokens
        saved = SavedTranslations(translations or model / FOLDER, made_with)
        return cls(translator, settings, batch_tokens=batch_tokens, saved=saved)

    def translate(self, lines: list[str], source: str, target: str) -> Translation:
        """A saved translation repeats the warnings that decoding gave."""
        key = (source, target, tuple(lines))
        if key not in self._done:
            self._done[key] = self._find_or_decode(lines, source, target)
            for message in self._done[key].warnings:
                warnings.warn(message, stacklevel=2)
        return self._done[key]

    def _find_or_decode(self, lines: list[str], source: str, target: str) -> Translation:
        if self._saved is None:
            return self._decode(lines, source, target)
        found = self._saved.find(lines, source, target)
        return found or self._saved.save(lines, source, target, self._decode(lines, source, target))

    def _decode(self, lines: list[str], source: str, target: str) -> Translation:
        job = start_job(
            self.translator,
            self.settings,
            source=source if knows_source(self.translator, source) else None,
            to=target,
            batch_tokens=self._batch_tokens,
            name=f"{source}-{target}, line",
        )
        output = job.translate([line.replace("\n", " ") for line in lines])  # a table's cell may have several
        notes = sorted(set(job.notes))
        return Translation(
            lines=output,
            warnings=[note.message for note in notes if not note.is_of_output],
            cut_lines=sorted({note.line for note in notes if note.is_of_output}),
        )


def _load(model: Path, device: str | torch.device, precision: str) -> tuple[Translator, dict[str, str]]:
    """The model, and the digest of each of its files. A stage that is still training may replace them at any time."""
    while True:
        digests = _digests(model)
        translator = Translator.load(model, device=device, precision=precision)
        if _digests(model) == digests:
            return translator, digests


def _digests(model: Path) -> dict[str, str]:
    return {path.name: digest(path) for path in model_files(model)}
