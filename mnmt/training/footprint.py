"""How much memory one process needs to train a stage, worked out from the sizes alone.

docs/benchmarks/nllb.md has it beside the measured peak.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mnmt.model.transformer import ModelSettings
from mnmt.training.passes import Pass
from mnmt.training.shapes import coarse_rows
from mnmt.training.stage import Part, Stage
from mnmt_kernels.loss.chunks import budget_for

_FLOAT32 = 4  # bytes
# What a process takes before any model: Python with torch, or an allowance for CUDA's context and its libraries.
_PROCESS = {"cpu": 400 * 2**20, "cuda": 2**30}
_SEARCHED = 3 * 2048  # tokens with keys and values in a greedy search: a batch's sources, and twice the room for output


class Machine(NamedTuple):
    """What a stage trains on."""

    kind: str  # "cpu" or "cuda"
    memory: int  # bytes, for each process
    ranks: int = 1


@dataclasses.dataclass(frozen=True)
class Job:
    """All of a stage that bears on its memory."""

    model: ModelSettings
    pieces: int  # in the vocabulary
    stage: Stage
    passes: Sequence[Pass]
    dtype: torch.dtype
    tokens: float = math.inf  # of the whole text, which bound those of a batch
    longest: int = 0  # the tokens of the longest sentence, which goes alone if a batch cannot hold it
    teacher: ModelSettings | None = None
    vectors: int = 0  # of the gradient's size, that methods keep
    translates: bool = False  # between updates


class Footprint(NamedTuple):
    """In bytes, at the peak."""

    weights: int  # with their gradient, their half-precision copy and any teacher's
    optimizer: int
    work: int  # for a batch, or a validation
    process: int

    @property
    def total(self) -> int:
        """Of the four."""
        return sum(self)


def parameters(model: ModelSettings, pieces: int) -> dict[Part, int]:
    """Without the biases and the norms, which are a thousandth of a large model."""
    attention = 4 * model.width**2
    feed_forward = 2 * model.width * model.ffn
    positions = model.learned_positions * model.width
    return {
        "embedding": pieces * model.width,
        "encoder": model.encoder_layers * (attention + feed_forward) + positions,
        "decoder": model.decoder_layers * (2 * attention + feed_forward) + positions,
    }


def footprint(job: Job, machine: Machine) -> Footprint:
    """Of each process."""
    counts = parameters(job.model, job.pieces)
    trained = {part: count for part, count in counts.items() if part not in job.stage.freeze}
    half = 0 if job.dtype == torch.float32 else job.dtype.itemsize
    weights = (_FLOAT32 + half) * sum(counts.values()) + _FLOAT32 * (1 + job.vectors) * sum(trained.values())
    if job.teacher:
        teachers = parameters(job.teacher, job.pieces)
        weights += job.dtype.itemsize * sum(teachers.values()) + (_FLOAT32 * teachers["embedding"] if half else 0)
    moments = {part: 1 if job.stage.optimizer == "muon" and part != "embedding" else 2 for part in trained}
    optimizer = _FLOAT32 * sum(moments[part] * count for part, count in trained.items()) // machine.ranks

    rows = math.ceil(min(job.stage.batch_tokens, job.tokens))
    if job.longest > job.stage.batch_tokens:
        rows = coarse_rows(job.longest, job.stage.batch_tokens)
    logits = _logits(job, machine, rows)
    kept, passing = _activations(job, machine)
    work = rows * kept + max(rows * passing, logits)
    if machine.kind != "cpu":  # the graphs keep the batch's memory while the model is validated
        cache = _SEARCHED * job.model.decoder_layers * 2 * job.model.width * job.dtype.itemsize
        work += work if job.vectors else 0  # which come from a backward that is in no graph
        work += logits + (half * counts["embedding"] + cache if job.translates else 0)
    elif job.translates:  # the search packs its own float32 weights
        work = max(work, _FLOAT32 * sum(counts.values()))
    return Footprint(weights, optimizer, work, _PROCESS[machine.kind])


def _logits(job: Job, machine: Machine, rows: int) -> int:
    """The loss's working memory."""
    shapes = [(job.pieces, each.width) for each in (job.model, job.teacher) if each]
    all_at_once = rows * len(job.passes) * job.pieces * job.dtype.itemsize
    return min(all_at_once, budget_for(shapes, machine.kind, lambda: machine.memory))


def _activations(job: Job, machine: Machine) -> tuple[int, int]:
    """For each row: what the forward keeps for the backward, and what the backward needs within one layer."""
    model = job.model
    state = model.width * job.dtype.itemsize  # this and the next are for one row
    block = model.width * _FLOAT32 + state  # its residual stream and its input
    # Queries, keys, values and the result. Torch's attention, which a V100 has, keeps that both padded and not.
    attention = block + (4 if machine.kind == "cpu" else 5) * state
    feed_forward = block + (1 if model.activation == "relu" else 2) * model.ffn * job.dtype.itemsize
    encoder = attention + feed_forward
    decoder = 2 * attention + feed_forward

    kept = 0
    differentiated = [each for each in job.passes if each.gradient]
    for each in differentiated:
        if each.memory is None and not {"embedding", "encoder"} <= set(job.stage.freeze):
            kept += model.encoder_layers * (block if job.stage.recompute else encoder)
        if each.decodes:
            kept += model.decoder_layers * (block if job.stage.recompute else decoder)
    together = max(collections.Counter(each.kind for each in differentiated).values())
    return kept, together * (2 * feed_forward + (decoder if job.stage.recompute else 0))
