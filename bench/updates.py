"""The trainer's own updates, on random text with the lengths of real text."""

import types
from collections.abc import Iterator

import numpy as np
import torch

from mnmt import graphs
from mnmt.data.batching import Position, training_batches
from mnmt.data.prepared import Stream, TextStream
from mnmt.data.vocabulary import UNK
from mnmt.devices import choose_device, choose_dtype
from mnmt.model.transformer import Transformer
from mnmt.training import startup
from mnmt.training.feed import Feed, TrainingSet
from mnmt.training.stage import Stage
from mnmt.training.update import Updater
from mnmt.world import World
from translation import MAX_LENGTH, Size

TAG = 3


def random_stream(size: Size, monolingual: bool = False) -> Stream:
    """Lengths are log-normal, and a pair's two differ by about a fifth."""
    rng = np.random.default_rng(0)
    lengths = size.mean_length * np.exp(rng.normal(0, 0.3, (50_000, 1)) + rng.normal(0, 0.15, (50_000, 2)))
    offsets = np.concatenate([[0], lengths.clip(1, MAX_LENGTH).astype(np.int64).cumsum()])
    kind = TextStream if monolingual else Stream
    return kind("x", "y", rng.integers(4, size.vocab, offsets[-1]), offsets)


def pairs_of_each_batch(size: Size, batch_tokens: int) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """For a peer: the batches that `Training` takes, in its order."""
    stream = random_stream(size)
    for _, selection in training_batches([stream], batch_tokens, 1.0, 0, Position()):
        yield [stream.pair(i) for i in selection.pairs]


class Training:
    """Set up as the trainer sets a stage up. Every update has a new batch."""

    def __init__(self, network: Transformer, size: Size, stage: Stage) -> None:
        self.world = World(choose_device())
        self.dtype = choose_dtype(stage.precision, self.world.device)
        self.updater = Updater(network, stage, self.dtype)
        backends = startup.checked_backends(size.settings, stage, self.world.device, self.dtype)
        self.updater.weights.network.backends = backends
        if "graphs" not in stage.plain:
            self.updater.graphs.recorder = graphs.recorder_for(self.world.device)
        starts_word = np.random.default_rng(0).random(size.vocab) < 0.7
        model = types.SimpleNamespace(
            vocabulary=types.SimpleNamespace(
                tag=lambda _: TAG, source_tag=lambda _: TAG, mask=UNK, starts_word=starts_word
            ),
            card=types.SimpleNamespace(model=size.settings, max_length=MAX_LENGTH),
        )
        self.feed = Feed(
            TrainingSet([random_stream(size, monolingual=stage.denoising == 1)], seed=0, temperature=1.0),
            model,
            stage,
            self.world,
            start=Position(),
            longest_unpadded=startup.longest_unpadded(backends),
        )

    def run(self, updates: int) -> None:
        for _ in range(updates):
            self.updater.update(self.feed.next_update(), self.world)

    def busy_share(self, updates: int) -> float:
        """Of the time from a GPU's first kernel to its last, how much it spends in kernels and copies."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.run(updates)
            torch.cuda.synchronize()
        spans = [e.time_range for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        whole = max(span.end for span in spans) - min(span.start for span in spans)
        return sum(span.elapsed_us() for span in spans) / whole
