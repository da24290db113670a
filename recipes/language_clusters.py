"""Shows which language lies apart from the others in a model's encoder, under each target tag.

    python recipes/language_clusters.py 'FOLDER/val.{lang}.gz' MODEL...

A language's offset is the distance from its mean embedding to that of the other languages, over the root-mean-square
distance of a sentence from its own language's mean. Search is how often a sentence's nearest is its translation.
"""

import argparse
import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt.data.text import read_lines
from mnmt.mining.embedding.encoders import load_encoder
from mnmt.support.tables import Table

LANGUAGES = ("en", "de", "fr", "cs")


def offsets(rows: Tensor) -> list[float]:
    """`rows` is [languages, sentences, width]."""
    means = rows.mean(1)
    spread = (rows - means[:, None]).square().sum(2).mean().sqrt()
    of_others = (means.sum(0) - means) / (len(means) - 1)
    return [float(distance / spread) for distance in (means - of_others).norm(dim=1)]


def search(rows: Tensor) -> float:
    """In percent, over all directions."""
    right = torch.arange(rows.shape[1])
    found = [(a @ b.T).argmax(1) == right for a, b in itertools.permutations(F.normalize(rows, dim=2), 2)]
    return 100 * float(torch.cat(found).float().mean())


def measure(model: Path, tag: str, texts: list[list[str]]) -> dict[str, str]:
    """One row of the table, from max-pooled states."""
    encoder = load_encoder(str(model), torch.device("cpu"), precision="fp32", pooling="max", tag=tag)
    rows = torch.stack([torch.from_numpy(encoder.encode(lines)) for lines in texts])
    return {
        "Model": "/".join(model.parts[-2:]),
        "Tag": tag,
        **{language: f"{offset:.2f}" for language, offset in zip(LANGUAGES, offsets(rows), strict=True)},
        "Search": f"{search(rows):.1f}",
        "Without the means": f"{search(rows - rows.mean(1, keepdim=True)):.1f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", help="a pattern with {lang}")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--tag", action="append", choices=LANGUAGES, help="by default, each language's in turn")
    arguments = parser.parse_args()
    texts = [list(read_lines(Path(arguments.files.format(lang=language)))) for language in LANGUAGES]
    results = [measure(model, tag, texts) for model in arguments.models for tag in arguments.tag or LANGUAGES]
    print(Table.from_dicts("Each language's offset, and similarity search", results).markdown())
