"""The engine of a GPU, and of half precision on a CPU: it takes a state of fixed shape through steps in torch.

A step changes the state in place and reads nothing on the host, so on a GPU it replays as a CUDA graph. Every few
steps the host reads which sentences are done, and moves the others to a smaller state. Sizes are rounded up, so that
few shapes occur, and each that recurs gets a graph.
"""

import contextlib
import copy
import functools
import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mnmt.decoding.buffers import Buffers
from mnmt.decoding.cache import Cache
from mnmt.model.linear import linear
from mnmt.model.packing import Packed
from mnmt.model.transformer import Transformer
from mnmt.support import graphs
from mnmt.support.devices import map_tensors, to_device
from mnmt_kernels import checks
from mnmt_kernels.decode import reference
from mnmt_kernels.decode.problem import Batch, Found, Rules
from mnmt_kernels.decode.reference import Beams

_STEPS_BETWEEN_READS = 8  # where a read makes the host wait
_EAGER_STEPS = 17  # of a shape, before it is captured. One batch seldom stays in a shape for more than 16
_LEAST_LENGTH = 16  # of the room for a source, and for a hypothesis
_SCORED_TOGETHER = 512  # rows of logits
_CHECKED_SENTENCES = 3
_CHECKED_TOKENS = 6
_REPLAY_TOLERANCE = 2**-5  # a replay runs the same kernels. A value that a capture froze changes the result entirely
_WITHOUT_GRAPHS = "warning: decoding on {device} runs without CUDA graphs, and so more slowly, because {reason}."


class _State(NamedTuple):
    """All that a step reads and writes, but for the weights."""

    beams: Beams
    cache: Cache
    banned: Tensor  # [any number], of token ids


class TorchEngine:
    """Searches and scores on the network's device. In half precision, it has its own copy of the products' weights."""

    def __init__(self, network: Transformer, dtype: torch.dtype) -> None:
        self._device = network.device
        parameters = dict(network.named_parameters())
        cast = {name: nn.Parameter(parameters[name].detach().to(dtype)) for name in network.factor_names()}
        self._casts = [(own, parameters[name]) for name, own in cast.items()]
        # The embedding is cast for the output layer alone. Whatever is not cast is shared with the caller's network.
        self._output_weight = cast.pop("embedding.weight")
        self._network = copy.deepcopy(network, {id(each): cast.get(name, each) for name, each in parameters.items()})

        recorder = graphs.recorder_for(self._device)
        is_free_to_read = self._device.type == "cpu" and recorder is None
        self._steps_between_reads = 1 if is_free_to_read else _STEPS_BETWEEN_READS
        self._graphs = graphs.Graphs(self._device, recorder, warning=_WITHOUT_GRAPHS, eager_runs=_EAGER_STEPS)
        self._buffers = Buffers(on_move=self._graphs.drop)
        self._checked: set[Rules] = set()
        self._lock = threading.Lock()  # the buffers serve one search at a time

    @property
    def has_graphs(self) -> bool:
        """Whether it replays steps, so that a new engine would have to capture them again."""
        return self._graphs.recorder is not None

    def reload(self) -> None:
        """Takes in the network's weights as they are now. It keeps its graphs, as no address changes."""
        with self._lock, self._inference():
            for own, parameter in self._casts:
                own.copy_(parameter)

    def search(self, batch: Batch, rules: Rules, limits: list[int], keys: list[int]) -> list[Found]:
        """Each source's best hypotheses, of 1 to `limits[i]` tokens. With sampling, `keys[i]` decides its draws."""
        with self._lock, self._inference():
            if self.has_graphs and rules not in self._checked:
                self._check_replay(batch, rules, limits, keys)
                self._checked.add(rules)
            return self._search(batch, rules, limits, keys)

    def score(self, batch: Batch, targets: list[list[int]]) -> list[list[float]]:
        """The log p of each token of each target. The targets end with `</s>`."""
        unscored = len(batch.prefix) - 1  # the rows that predict the rest of the prefix
        source = Packed.of(batch.sources, self._device)
        previous = Packed.of([batch.prefix + target[:-1] for target in targets], self._device)
        wanted = self._tensor([token for target in targets for token in batch.prefix[1:] + target])
        banned = self._tensor(batch.banned)
        parts = []
        with self._inference():
            states = self._network(source, previous)
            for some, tokens in zip(states.split(_SCORED_TOGETHER), wanted.split(_SCORED_TOGETHER), strict=True):
                logits = self._logits(some)
                own = logits.gather(1, tokens[:, None])
                # A target may hold a banned token, and its score stays finite.
                logits.index_fill_(1, banned, -math.inf).scatter_(1, tokens[:, None], own)
                parts.append(logits.log_softmax(1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0])
        each = torch.cat(parts).cpu().split([unscored + len(target) for target in targets])
        return [log_probs[unscored:].tolist() for log_probs in each]

    def _search(self, batch: Batch, rules: Rules, limits: list[int], keys: list[int]) -> list[Found]:
        state = self._start(batch, rules, limits, keys)
        live = {place: place for place in range(len(limits))}  # for each sentence that is not done, its row
        state = self._resized(state, live, room=_LEAST_LENGTH)
        results: dict[int, Found] = {}

        # Few translations are shorter than the shortest source, so the host does not wait for a read before that.
        first_read = 0 if self._steps_between_reads == 1 else min(map(len, batch.sources))
        steps = 0
        while live:
            room = state.beams.tokens.shape[2]
            if steps + len(batch.prefix) > room:
                state = self._resized(state, live, room=2 * room)
            self._graphs.run(_shape(state, rules), functools.partial(self._step, state, rules), ())
            steps += 1

            is_due = steps >= first_read and steps % self._steps_between_reads == 0
            if is_due or steps > max(limits[place] for place in live):
                found = reference.read(state.beams)
                for place, row in list(live.items()):
                    if (result := found[row]) is not None:
                        results[place] = result
                        del live[place]
                if live and _rounded_count(len(live)) < len(found):
                    state = self._resized(state, live, room=state.beams.tokens.shape[2])
        return [results[place] for place in range(len(limits))]

    def _start(self, batch: Batch, rules: Rules, limits: list[int], keys: list[int]) -> _State:
        """Encodes the sources, and feeds the decoder all of the prefix but its last token."""
        length = _rounded_length(max(map(len, batch.sources)))
        source = Packed.of(batch.sources, self._device, padded_length=length)
        cache = Cache.start(self._network, source, beam=rules.beam, room=_LEAST_LENGTH)
        beams = reference.start(
            self._tensor(limits), self._tensor(keys), first_token=batch.prefix[-1], room=_LEAST_LENGTH, rules=rules
        )
        for token in batch.prefix[:-1]:
            cache.decode(self._network, torch.full_like(beams.latest, token))
            cache = cache.following(torch.zeros_like(beams.latest))
        return _State(beams, cache, self._tensor(batch.banned))

    def _step(self, state: _State, rules: Rules, _: object) -> None:
        """Extends every beam by a token. The state moves on only at the end, so a step that fails can be run again."""
        logits = self._logits(state.cache.decode(self._network, state.beams.latest))
        logits.index_fill_(1, state.banned, -math.inf)
        beams, parents = reference.advance(state.beams, logits, rules)
        following = _State(beams, state.cache.following(parents), state.banned)
        map_tensors(lambda old, new: old if new is old else old.copy_(new), state, following)

    def _resized(self, state: _State, live: dict[int, int], room: int) -> _State:
        """A state of only the `live` sentences, whose rows it renumbers. Copies of the first fill its spare rows."""
        rows = list(live.values())
        live.update({place: row for row, place in enumerate(live)})
        rows += rows[:1] * (_rounded_count(len(rows)) - len(rows))
        chosen = self._tensor(rows)
        beams = reference.compact(state.beams, chosen, room)
        resized = _State(beams, state.cache.compact(chosen, room), state.banned.clone())
        return self._buffers.hold(resized) if self.has_graphs else resized

    def _check_replay(self, batch: Batch, rules: Rules, limits: list[int], keys: list[int]) -> None:
        """Gives graphs up, unless they find what eager steps do for the start of a few of these sentences."""
        few = batch._replace(sources=batch.sources[:_CHECKED_SENTENCES])
        short = [min(limit, _CHECKED_TOKENS) for limit in limits[:_CHECKED_SENTENCES]]

        def scores(recorder: graphs.Recorder | None) -> list[Tensor]:
            self._graphs.recorder = recorder
            found = self._search(few, rules, short, keys[:_CHECKED_SENTENCES])
            return [torch.tensor([each.score for each in one.hypotheses], device="cpu") for one in found]

        recorder = self._graphs.recorder
        try:
            eager = scores(None)
        finally:
            self._graphs.recorder = recorder
        self._graphs.eager_runs = 1
        try:
            reason = checks.failure(lambda: checks.compare("a score", scores(recorder), eager, _REPLAY_TOLERANCE))
        finally:
            self._graphs.eager_runs = _EAGER_STEPS
        if reason:
            self._graphs.give_up(f"a replayed search does not match an eager one ({reason})")

    def _logits(self, states: Tensor) -> Tensor:
        return linear(states, self._output_weight, self._network.output_bias)

    def _tensor(self, numbers: list[int]) -> Tensor:
        return to_device(torch.tensor(numbers, dtype=torch.int64, device="cpu"), self._device)

    @contextlib.contextmanager
    def _inference(self) -> Iterator[None]:
        """The caller's modes are set aside: the buffers outlive them, and the weights are cast already."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            yield


def _shape(state: _State, rules: Rules) -> tuple[object, ...]:
    """What tells one graph from another."""
    return rules, state.beams.tokens.shape, state.cache.source_mask.shape, state.banned.shape


def _rounded_count(count: int) -> int:
    """Up to 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    unit = 1 << max(count.bit_length() - 2, 0)
    return math.ceil(count / unit) * unit


def _rounded_length(length: int) -> int:
    """Up to a power of two."""
    return max(1 << (length - 1).bit_length(), _LEAST_LENGTH)
