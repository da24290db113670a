"""Similarity search on a multi-way set: how often a sentence's nearest in another language is its translation."""

import dataclasses
import glob
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from mnmt.data.formats.reader import read_sentences
from mnmt.mining import two_way_top_k
from mnmt.mining.embedding import picture
from mnmt.mining.embedding.encoders import Embeddings, load_encoder
from mnmt.support import storage
from mnmt.support.devices import choose_device
from mnmt.support.errors import MnmtError


@dataclasses.dataclass(frozen=True)
class Similarity:
    """How one encoder did."""

    encoder: str
    accuracies: dict[tuple[str, str], float]  # in per cent, by source and target language

    @property
    def mean(self) -> float:
        """The accuracy over all directions."""
        return sum(self.accuracies.values()) / len(self.accuracies)


def compare_encoders(
    encoders: Sequence[str],
    files: Mapping[str, Path],
    *,
    pooling: str,
    tag: str | None,
    device: str,
    precision: str,
    plot: Path | None,
    report: Callable[[Similarity], None],
) -> None:
    """What `mnmt similarity` does: `report` each encoder's result as soon as it is known, then draw all in `plot`."""
    texts = read_multi_way(files)
    if plot:
        storage.check_output_file(plot, files.values())
        picture.check_can_draw(plot, lines=min(map(len, texts.values())))
    chosen_device = choose_device(device)
    short_names_differ = len({Path(name).name for name in encoders}) == len(encoders)
    panels = {}
    for name in encoders:
        model = load_encoder(name, chosen_device, precision, pooling, tag)
        embeddings = {language: model.of(language).embed(lines, language) for language, lines in texts.items()}
        result = Similarity(name, accuracies(texts, embeddings, chosen_device))
        report(result)
        title = Path(name).name if short_names_differ else name
        panels[f"{title}: {result.mean:.1f}% found"] = embeddings
    if plot:
        picture.draw(plot, panels)


def find_multi_way(pattern: str, languages: Sequence[str] = ()) -> dict[str, Path]:
    """The file of each language. Without `languages`, of all that have one."""
    pattern = str(Path(pattern).expanduser())
    if "{lang}" not in pattern:
        raise MnmtError(f"{pattern!r} needs {{lang}} where the names of the files differ")
    languages = list(dict.fromkeys(languages)) or _languages_of(pattern)
    if len(languages) < 2:
        found = ", ".join(languages) or "none"
        raise MnmtError(f"{pattern!r} must name a file for two or more languages; found {found}")
    return {language: Path(pattern.replace("{lang}", language)) for language in languages}


def read_multi_way(files: Mapping[str, Path]) -> dict[str, list[str]]:
    """Each language's sentences, but for those lines that are blank in any."""
    texts = {language: list(read_sentences(path, language)) for language, path in files.items()}
    shortest = min(map(len, texts.values()))
    if any(line.strip() for lines in texts.values() for line in lines[shortest:]):
        counts = ", ".join(f"{files[language]} has {len(lines)}" for language, lines in texts.items())
        raise MnmtError(f"the files must have the same number of lines, but {counts}")
    kept = [i for i in range(shortest) if all(lines[i].strip() for lines in texts.values())]
    if not kept:
        raise MnmtError(f"no line is filled in all of {', '.join(map(str, files.values()))}")
    return {language: [lines[i] for i in kept] for language, lines in texts.items()}


def accuracies(
    texts: Mapping[str, list[str]], embeddings: Mapping[str, Embeddings], device: torch.device
) -> dict[tuple[str, str], float]:
    """In per cent, for every direction, by cosine. Another line with the translation's very text counts too."""
    result = {}
    for first, second in itertools.combinations(texts, 2):
        forward, backward = two_way_top_k(embeddings[first], embeddings[second], 1, device=device)
        result[first, second] = _per_cent_found(forward.index.flatten().tolist(), texts[second])
        result[second, first] = _per_cent_found(backward.index.flatten().tolist(), texts[first])
    return result


def _per_cent_found(nearest: list[int], translations: list[str]) -> float:
    """`nearest` has each sentence's nearest among `translations`, or −1 if it has none."""
    found = [i for i, j in enumerate(nearest) if j >= 0 and translations[j] == translations[i]]
    return 100 * len(found) / len(translations)


def _languages_of(pattern: str) -> list[str]:
    """The languages for which `pattern` names a file. Every {lang} in it stands for the same language."""
    first, *rest = pattern.split("{lang}")
    wildcard = "*".join(map(glob.escape, [first, *rest]))
    names = glob.glob(wildcard)  # noqa: PTH207 - pathlib takes no absolute pattern
    shape = re.escape(first) + r"(?P<lang>[\w-]+)" + "(?P=lang)".join(map(re.escape, rest))
    matches = (re.fullmatch(shape, name) for name in names)
    return sorted(match["lang"] for match in matches if match)
