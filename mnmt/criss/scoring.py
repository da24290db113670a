"""How good a round's model is: its BLEU, and how often its embeddings find a sentence's translation."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from mnmt.criss.record import Scored, Scoring
from mnmt.criss.text import sentences_file
from mnmt.data.sources import Bitext
from mnmt.decoding.translator import Translator
from mnmt.evaluation.scores import evaluate
from mnmt.mining.bitext.lines import Lines
from mnmt.mining.embedding.encoders import Encoder, load_encoder
from mnmt.mining.embedding.similarity import accuracies
from mnmt.mining.embedding.whitening import whitened
from mnmt.model.folder import DecodingSettings


def score(
    model: Path, sets: Mapping[str, list[Bitext]], scoring: Scoring, *, out: Path, precision: str, device: torch.device
) -> dict[str, Scored]:
    """For each split that has `sets`. The embeddings are whitened as for mining, by the text of the run in `out`."""
    translator = Translator.load(model, device=device)
    loaded = load_encoder(str(model), device, precision, scoring.pooling, tag=None)

    @functools.cache
    def encoder(language: str) -> Encoder:
        own = loaded.of(language)
        path = sentences_file(out, language)
        if scoring.whiten and path.exists():
            return whitened(own, Lines.of(path))
        return own

    decoding = DecodingSettings(**scoring.model_dump(include=set(DecodingSettings.model_fields)))
    result = {}
    for split, bitexts in sets.items():
        if bitexts:
            directions = evaluate(translator, bitexts, decoding).directions
            bleu = {f"{direction.source}-{direction.target}": direction.bleu for direction in directions}
            result[split] = Scored(bleu=bleu, retrieval=_retrieval(bitexts, encoder, device))
    return result


def _retrieval(bitexts: list[Bitext], encoder: Callable[[str], Encoder], device: torch.device) -> dict[str, float]:
    """The accuracy of each direction. Bitexts of the same two languages are searched as one."""
    result = {}
    for first, second in dict.fromkeys((bitext.first, bitext.second) for bitext in bitexts):
        alike = [bitext for bitext in bitexts if (bitext.first, bitext.second) == (first, second)]
        rows = [row for bitext in alike for row in bitext if all(row)]
        texts = {first: [x for x, _ in rows], second: [y for _, y in rows]}
        embeddings = {language: encoder(language).embed(lines, language) for language, lines in texts.items()}
        for direction, accuracy in accuracies(texts, embeddings, device).items():
            result["-".join(direction)] = accuracy
    return result
