"""Real texts with known translations, embedded once, from which a case of any share of translations is drawn."""

import collections
import dataclasses
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mnmt.data.text import read_lines
from mnmt.mining.embedding.encoders import Embeddings, load_encoder

_CAPTIONS = 3000  # pairs of Multi30k
_UNTRANSLATED = 2200  # lines of each side of Belopsem, beside its pairs


class Texts(NamedTuple):
    """The first `pairs` lines of x and y translate each other, and no others do."""

    name: str
    x: list[str]
    y: list[str]
    pairs: int


class Case(NamedTuple):
    """Row i of x and row i of y are a true pair if i < `pairs`."""

    x: Embeddings
    y: Embeddings
    pairs: int


@dataclasses.dataclass(frozen=True)
class Embedded:
    """`Texts`, as one encoder sees them."""

    x: Embeddings
    y: Embeddings
    pairs: int

    def case(self, share: float, seed: int) -> Case:
        """As many lines as there can be if this share of each side is to have a translation."""
        rng = np.random.default_rng(seed)
        paired = rng.permutation(self.pairs)
        alone = len(self.x) - self.pairs
        if alone == 0:  # an untranslated line uses up a pair
            lines = int(self.pairs / (2 - share))
            true = round(share * lines)
            x_rest, y_rest = np.array_split(paired[true:], 2)
        else:
            lines = int(1 / max(share / self.pairs, (1 - share) / (0.9 * alone)))  # a tenth spare, so that draws differ
            true = round(share * lines)
            x_rest, y_rest = (self.pairs + rng.permutation(alone) for _ in range(2))
        rest = min(lines - true, len(y_rest))
        return Case(self.x[np.r_[paired[:true], x_rest[:rest]]], self.y[np.r_[paired[:true], y_rest[:rest]]], true)


def texts(data: Path) -> Iterator[Texts]:
    """From the folders multi30k, belopsem and tatoeba of `data`."""
    captions = zip(*(read_lines(data / f"multi30k/train.{language}.gz") for language in ("de", "en")), strict=True)
    german, english = zip(*random.Random(0).sample(list(captions), _CAPTIONS), strict=True)
    yield Texts("Multi30k de–en", list(german), list(english), _CAPTIONS)

    stem = data / "belopsem/oci-es.train"
    gold = [line.split() for line in read_lines(Path(f"{stem}.gold"))]
    uses = collections.Counter(name for pair in gold for name in pair)
    gold = [pair for pair in gold if all(uses[name] == 1 for name in pair)]  # a few sentences have two translations
    sides = []
    for end, names in zip(("oci", "es"), zip(*gold, strict=True), strict=True):
        by_id = dict(line.split("\t", 1) for line in read_lines(Path(f"{stem}.{end}")))
        others = [sentence for name, sentence in by_id.items() if name not in uses]
        sides.append([by_id[name] for name in names] + others[:_UNTRANSLATED])
    yield Texts("Belopsem oc–es", sides[0], sides[1], len(gold))

    for code, short in (("deu", "de"), ("ces", "cs"), ("fra", "fr"), ("ron", "ro")):
        x, y = (list(read_lines(data / f"tatoeba/tatoeba.{code}-eng.{end}")) for end in (code, "eng"))
        yield Texts(f"Tatoeba {short}–en", x, y, len(x))


def embedded(data: Path, encoder: str, cache: Path) -> dict[str, Embedded]:
    """By the texts' names. What is in `cache` is not embedded again."""
    cache.mkdir(parents=True, exist_ok=True)
    model = None
    result = {}
    for each in texts(data):
        path = cache / f"{Path(encoder).name} {each.name}.npy"
        if not path.exists():
            model = model or load_encoder(encoder, torch.device("cpu"), "auto", "mean", tag=None)
            np.save(path, [model.embed(lines, each.name) for lines in (each.x, each.y)])
        x, y = np.load(path)
        result[each.name] = Embedded(x, y, each.pairs)
    return result
