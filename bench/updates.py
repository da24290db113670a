"""The trainer's own updates and transformers', on random text with the lengths of real text."""

import itertools
import types
from collections.abc import Iterator

import numpy as np
import torch

import peers
from mnmt.data.batching import Position, training_batches
from mnmt.data.prepared import Stream, TextStream
from mnmt.data.vocabulary import EOS, PAD, UNK
from mnmt.model.transformer import Transformer
from mnmt.support import graphs
from mnmt.support.devices import autocast, choose_device, choose_dtype
from mnmt.support.world import World
from mnmt.training import startup
from mnmt.training.chosen import Methods
from mnmt.training.feed import Feed
from mnmt.training.method import StageInputs
from mnmt.training.stage import Stage
from mnmt.training.update import Updater
from translation import MAX_LENGTH, Size, padded

TAG = 3
CROSSCONST = {"objective": "crossconst", "alpha": peers.ALPHA, "smoothing": "torch"}  # a stage's keys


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


def drawn_from(streams: list[Stream], world: World, seed: int = 0, temperature: float = 1.0) -> StageInputs:
    """All that a `Feed` reads of a stage's inputs."""
    return StageInputs(None, None, None, None, streams, temperature, seed, world)


class Training:
    """Set up as the trainer sets a stage up. Every update has a new batch."""

    def __init__(self, network: Transformer, size: Size, stage: Stage, world: World | None = None) -> None:
        self.world = world or World(choose_device())
        self.dtype = choose_dtype(stage.precision, self.world.device)
        self.updater = Updater(network, stage, self.dtype, world=self.world)
        backends = startup.checked_backends(size.settings, stage, self.world.device, self.dtype)
        self.updater.weights.network.backends = backends
        if "graphs" not in stage.plain:
            self.updater.graphs.recorder = graphs.recorder_for(self.world.device)
        self._size = size
        self._stage = stage
        self.start_batches(stage.batch_tokens)

    def start_batches(self, batch_tokens: int) -> None:
        size = self._size
        stage = self._stage.model_copy(update={"batch_tokens": batch_tokens})
        starts_word = np.random.default_rng(0).random(size.vocab) < 0.7
        model = types.SimpleNamespace(
            vocabulary=types.SimpleNamespace(
                tag=lambda _: TAG, source_tag=lambda _: TAG, mask=UNK, starts_word=starts_word
            ),
            card=types.SimpleNamespace(model=size.settings, max_length=MAX_LENGTH),
        )
        self.feed = Feed(
            drawn_from([random_stream(size, monolingual=stage.denoising == 1)], self.world),
            Methods(stage),
            model,
            start=Position(),
            longest_unpadded=startup.longest_unpadded(self.updater.weights.network.backends),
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


class PeerTraining:
    """transformers' model with the textbook CrossConST loss, fused Adam, and the batches that `Training` takes."""

    def __init__(self, model: torch.nn.Module, size: Size, stage: Stage) -> None:
        self.device = choose_device()
        self.dtype = choose_dtype(stage.precision, self.device)
        self._model = model
        if stage.recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self._size = size
        self._adam = torch.optim.AdamW(model.parameters(), lr=1e-6, betas=stage.betas, fused=True)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.start_batches(stage.batch_tokens)

    def start_batches(self, batch_tokens: int) -> None:
        self._batches = pairs_of_each_batch(self._size, batch_tokens)

    def run(self, updates: int) -> None:
        for pairs in itertools.islice(self._batches, updates):
            self._scaler.scale(self._loss(pairs)).backward()
            self._scaler.step(self._adam)
            self._scaler.update()
            self._adam.zero_grad()

    def _loss(self, pairs: list[tuple[np.ndarray, np.ndarray]]) -> torch.Tensor:
        """Its logits are freed before the backward."""
        source = padded([([TAG], x, [EOS]) for x, _ in pairs] + [([TAG], y, [EOS]) for _, y in pairs])
        previous = padded([([EOS], y) for _, y in pairs] * 2)
        target = padded([(y, [EOS]) for _, y in pairs], peers.IGNORE)
        with autocast(self.device, self.dtype):
            logits = self._model(source, source != PAD, previous, use_cache=False).logits
            return peers.textbook(*logits.flatten(0, 1).chunk(2), target.flatten())
