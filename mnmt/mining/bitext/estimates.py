"""What the user is told of an estimated threshold, so that it can be judged by eye."""

from collections.abc import Sequence
from typing import NamedTuple

from mnmt.mining.bitext.lines import Lines
from mnmt.mining.pairs import Pairs, take
from mnmt.mining.threshold import Estimate

SHOWN = 3  # pairs on each side of the threshold
_WIDTH = 110  # characters of a sentence


class Scored(NamedTuple):
    """A pair, in words."""

    score: float
    source: str
    target: str


class Examples(NamedTuple):
    """The pairs next to a cut, best first."""

    kept: Sequence[Scored]
    not_kept: Sequence[Scored]


def nearest(kept: Pairs, not_kept: Pairs, sources: Lines, targets: Lines) -> Examples:
    """The worst of the pairs that were `kept`, and the best of the others."""

    def in_words(pairs: Pairs, *, largest: bool) -> list[Scored]:
        some = take(pairs, pairs.score.topk(min(SHOWN, len(pairs)), largest=largest).indices)
        texts = sources.select(some.src.numpy()), targets.select(some.tgt.numpy())
        return sorted(map(Scored, some.score.tolist(), *texts), reverse=True)

    return Examples(in_words(kept, largest=False), in_words(not_kept, largest=True))


def describe(estimate: Estimate, examples: Examples, advice: str) -> str:
    """A few lines. `advice` ends the first."""
    if estimate.precision is None:
        expected = "The pairs are too few for an expected precision."
    elif estimate.precision == 0:
        expected = "No pairs stand out from chance."
    else:
        expected = f"The expected precision above it is {estimate.precision:.0%}."
    lines = [f"The estimated threshold is {estimate.threshold}. {expected} {advice}"]
    for heading, pairs in zip(("The worst pairs kept:", "The best pairs not kept:"), examples, strict=True):
        if pairs:
            lines.append(heading)
        for score, source, target in pairs:
            lines += [f"{score:8.3f}  {_shown(source)}", f"{'':8}  {_shown(target)}"]
    return "\n".join(lines)


def _shown(sentence: str) -> str:
    """Short, and with nothing that a terminal would obey."""
    start = "".join(letter if letter.isprintable() else " " for letter in sentence[:_WIDTH])
    return f"{start}…" if len(sentence) > _WIDTH else start
