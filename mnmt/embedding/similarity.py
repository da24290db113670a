"""Similarity search on a multi-way set: how often a sentence's nearest in another language is its translation."""

import glob
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from mnmt.data.text import read_lines
from mnmt.embedding.encoders import Embeddings
from mnmt.errors import MnmtError
from mnmt.mining._api import two_way_top_k


def read_multi_way(pattern: str, languages: Sequence[str] = ()) -> dict[str, list[str]]:
    """Each language's lines, but for those that are blank in any. Without `languages`, all that have a file."""
    pattern = str(Path(pattern).expanduser())
    if "{lang}" not in pattern:
        raise MnmtError(f"{pattern!r} needs {{lang}} where the names of the files differ")
    languages = list(dict.fromkeys(languages)) or _languages_of(pattern)
    if len(languages) < 2:
        raise MnmtError(
            f"{pattern!r} must name a file for two or more languages; found {', '.join(languages) or 'none'}"
        )
    paths = [Path(pattern.replace("{lang}", language)) for language in languages]
    texts = [list(read_lines(path)) for path in paths]
    shortest = min(map(len, texts))
    if any(line.strip() for lines in texts for line in lines[shortest:]):
        counts = ", ".join(f"{path} has {len(lines)}" for path, lines in zip(paths, texts, strict=True))
        raise MnmtError(f"the files must have the same number of lines, but {counts}")
    kept = [i for i in range(shortest) if all(lines[i].strip() for lines in texts)]
    if not kept:
        raise MnmtError(f"{pattern!r} has no line that is filled in every language")
    return {language: [lines[i] for i in kept] for language, lines in zip(languages, texts, strict=True)}


def accuracies(
    texts: Mapping[str, list[str]], embeddings: Mapping[str, Embeddings], device: torch.device
) -> dict[tuple[str, str], float]:
    """In per cent, for every direction, by cosine. Another line with the translation's very text counts too."""
    result = {}
    for pair in itertools.combinations(texts, 2):
        both = two_way_top_k(embeddings[pair[0]], embeddings[pair[1]], 1, device=device)
        for (source, target), neighbours in zip((pair, pair[::-1]), both, strict=True):
            lines, nearest = texts[target], neighbours.index.flatten().tolist()
            result[source, target] = (
                100 * sum(j >= 0 and lines[j] == lines[i] for i, j in enumerate(nearest)) / len(lines)
            )
    return result


def _languages_of(pattern: str) -> list[str]:
    first, *rest = pattern.split("{lang}")
    names = glob.glob("*".join(map(glob.escape, [first, *rest])))  # noqa: PTH207 - pathlib takes no absolute pattern
    shape = re.escape(first) + r"(?P<lang>[\w-]+)" + "(?P=lang)".join(map(re.escape, rest))
    return sorted(match["lang"] for name in names if (match := re.fullmatch(shape, name)))
