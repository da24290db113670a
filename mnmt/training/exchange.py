"""What the ranks send each other in an update: to each part's owner the sum of its gradient, and back its new weights.

A bucket leaves once the update's last backward has completed it. A replayed backward runs no Python, so its graph
records an event at that point instead, a *mark*, for which the sending stream waits. No exchange is inside a graph,
since each rank meets new shapes, and so captures, at its own times.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from mnmt.support.world import Transfer, World
from mnmt.training import shares
from mnmt.training.backward import Added
from mnmt.training.shares import Bucket
from mnmt.training.weights import Weights

Action = Callable[[Bucket], None]


class Exchange:
    """Every rank sends the same buckets in the same order."""

    def __init__(self, weights: Weights, ranks: int) -> None:
        self._weights = weights
        self._names = shares.buckets(weights, ranks)
        self.buckets = list(self._names)
        self.is_needed = ranks > 1

    @contextlib.contextmanager
    def summing(self, world: World) -> Iterator[Action]:
        """Gives the action that sends a bucket's gradient. After the block, each part's owner has its sum.

        The rest is sent even if the block fails, because the other ranks may have begun, and wait for it.
        """
        unsent = collections.deque(self.buckets)
        transfers: list[Transfer] = []

        def send(bucket: Bucket) -> None:
            assert bucket == unsent[0]
            transfers.extend(world.add_up_for(bucket.owners, self._weights.gradient[bucket.whole]))
            unsent.popleft()

        failure = None
        try:
            yield send
        except Exception as error:
            failure = error
        while unsent and self.is_needed:
            send(unsent[0])
        _wait(transfers)
        if failure:
            raise failure

    @contextlib.contextmanager
    def watching(self, act: Action | None) -> Iterator[Added]:
        """Around one backward. Gives `Weights.add_gradient` its `added`, which acts on each bucket that is complete."""
        waiting = collections.deque(self.buckets if act and self.is_needed else [])
        whole: set[str] = set()

        def added(names: Iterable[str]) -> None:
            whole.update(names)
            while act and waiting and self._names[waiting[0]] <= whole:
                act(waiting.popleft())

        yield added
        added(self._weights.spans() if waiting else [])

    def mark(self, bucket: Bucket) -> None:
        """The action for a backward that may be captured."""
        self._marks[bucket].record()

    def at_the_marks(self, act: Action) -> None:
        """Once a backward with marks is queued: what `act` queues for a bucket waits only for that bucket's mark."""
        main = torch.cuda.current_stream(self._weights.values.device)
        with torch.cuda.stream(self._stream):
            for bucket in self.buckets:
                self._stream.wait_event(self._marks[bucket])
                act(bucket)
        main.wait_stream(self._stream)

    def share(self, vector: Tensor, world: World) -> None:
        """Of a vector that is laid out like the weights, every rank gets each part from its owner."""
        if self.is_needed:
            _wait([each for bucket in self.buckets for each in world.share_from(bucket.owners, vector[bucket.whole])])

    @functools.cached_property
    def _marks(self) -> dict[Bucket, torch.cuda.Event]:
        return {bucket: torch.cuda.Event(external=True) for bucket in self.buckets}

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._weights.values.device)


def _wait(transfers: Iterable[Transfer]) -> None:
    for wait in transfers:
        wait()
