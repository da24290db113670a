"""The GPU's route: a step that replays as a graph, and few reads by the host. Without a GPU, graphs are emulated."""

import copy

import pytest
import torch

import emulated_graphs
from counting import HostReads
from mnmt.data.vocabulary import EOS
from mnmt.decoding import search as torch_search
from mnmt.decoding.native import native_engine
from mnmt.decoding.search import TorchEngine
from mnmt.model import attention
from mnmt.support import graphs
from mnmt_kernels.best import reference as best
from mnmt_kernels.decode import reference
from mnmt_kernels.decode.problem import Rules, Sampling
from oracle import assert_near
from searches import assert_same_hypotheses, random_batch, random_network, search

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EAGER_STEPS = torch_search._EAGER_STEPS
RULES = Rules(EOS, beam=3, keep=2, length_penalty=2.0)


class CountingRecorder:
    """The card's own, or the emulation."""

    def __init__(self, own):
        self.own = own
        self.warm_up = self.own.warm_up
        self.start_afresh = self.own.start_afresh
        self.captures = 0
        self.replays = 0

    def capture(self, step):
        replay = self.own.capture(step)
        self.captures += 1

        def counted():
            self.replays += 1
            replay()

        return counted


@pytest.fixture
def recorder(monkeypatch, set_threads):
    """With it, a CPU also takes the padded attention and the plain top k of a GPU."""
    set_threads(1)
    counting = CountingRecorder(emulated_graphs.recorder(monkeypatch, DEVICE))
    monkeypatch.setattr(torch_search, "_EAGER_STEPS", 1)
    monkeypatch.setattr(graphs, "recorder_for", lambda _: counting)
    monkeypatch.setattr(attention, "is_native", lambda *_: False)
    monkeypatch.setattr(reference, "best_of_rows", best.best_of_rows)
    return counting


@pytest.fixture
def network():
    return random_network(30, max_length=40)


def on_device(network, dtype=torch.float32):
    return TorchEngine(copy.deepcopy(network).to(DEVICE), dtype)


def assert_finds_what_native_does(engine, network, batch, rules, limits):
    keys = list(range(len(limits)))
    wanted = search(native_engine(network, int8=False), batch, rules, limits, keys)
    for ours, right in zip(search(engine, batch, rules, limits, keys), wanted, strict=True):
        assert_same_hypotheses(ours.hypotheses, right.hypotheses)
        assert ours.is_cut == right.is_cut


@pytest.mark.parametrize(
    "rules",
    [RULES, RULES._replace(no_repeat=2), Rules(EOS, beam=1, sampling=Sampling(0.8, top_k=9, top_p=0.9))],
    ids=["search", "no repeats", "sampling"],
)
def test_replays_find_what_the_native_search_does(recorder, network, capsys, rules):
    """The state grows and is compacted, and later batches reuse the graphs of earlier ones or outgrow their buffers."""
    engine = on_device(network)
    assert_finds_what_native_does(engine, network, random_batch(30, [2, 3, 3, 5, 9]), rules, [2, 40, 7, 20, 12])
    assert_finds_what_native_does(engine, network, random_batch(30, [1, 4, 6], [EOS, 1]), rules, [9, 18, 3])
    assert_finds_what_native_does(engine, network, random_batch(30, [20] * 7), rules, [4] * 7)
    assert recorder.replays > 2 * recorder.captures
    assert "warning" not in capsys.readouterr().err


def test_the_host_reads_once_in_ten_steps_and_a_batch_of_like_shape_needs_no_capture(recorder, network):
    engine = on_device(network)
    for _ in range(2):  # the first one's graphs are dropped as its buffers grow
        search(engine, random_batch(30, [18] * 8)._replace(banned=[EOS]), RULES, [23] * 8)
    captures = recorder.captures
    recorder.replays = 0
    with HostReads() as reads:
        batch = random_batch(30, [17, 19, 20, 22, 25, 28, 30])._replace(banned=[EOS])
        reads.count = 0
        search(engine, batch, RULES, [31] * 7)
    assert recorder.captures == captures
    assert recorder.replays == 32
    assert reads.count == 2


def test_only_a_shape_that_recurs_is_captured(recorder, network, monkeypatch):
    monkeypatch.setattr(torch_search, "_EAGER_STEPS", EAGER_STEPS)
    engine = on_device(network)
    captures = []
    for _ in range(4):
        search(engine, random_batch(30, [9] * 8)._replace(banned=[EOS]), RULES, [14] * 8)
        captures.append(recorder.captures)
    assert captures == [1, 2, 2, 2]  # the first is the check's


def test_a_replay_that_is_wrong_is_found_at_the_start(recorder, network, monkeypatch, capsys):
    """A step that takes its number from Python, which a capture freezes."""
    advance = reference.advance
    steps = {}

    def with_a_python_number(beams, logits, rules):
        steps[id(beams.limits)] = steps.get(id(beams.limits), 0) + 1
        return advance(beams._replace(step=torch.full_like(beams.step, steps[id(beams.limits)] - 1)), logits, rules)

    engine = on_device(network)
    batch = random_batch(30, [2, 3])
    with monkeypatch.context() as patch:
        patch.setattr(reference, "advance", with_a_python_number)
        search(engine, batch, RULES, [6, 6])
    assert (
        "without CUDA graphs, and so more slowly, because a replayed search does not match" in capsys.readouterr().err
    )
    replays = recorder.replays
    assert_finds_what_native_does(engine, network, batch, RULES, [9, 9])
    assert recorder.replays == replays


def test_a_failed_capture_falls_back_to_eager_steps(recorder, network, monkeypatch, capsys):
    def refuse(step):
        raise RuntimeError("not permitted")

    monkeypatch.setattr(recorder, "capture", refuse)
    assert_finds_what_native_does(on_device(network), network, random_batch(30, [2, 3]), RULES, [9, 20])
    assert capsys.readouterr().err.count("a capture failed (RuntimeError: not permitted)") == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_follows_float32(recorder, network, capsys, dtype):
    """By the scores of what it finds, since a random network has near-ties that any rounding would turn."""
    if dtype == torch.bfloat16 and DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
    batch = random_batch(30, [2, 5, 9])
    engine = on_device(network, dtype)
    found = [one.hypotheses[0] for one in search(engine, batch, RULES, [8] * 3)]
    targets = [[*each.tokens, EOS] for each in found]
    wanted = torch.tensor(list(map(sum, native_engine(network, int8=False).score(batch, targets))))
    assert_near(torch.tensor([each.log_prob for each in found]), wanted, 2 * torch.finfo(dtype).eps)
    assert_near(torch.tensor(list(map(sum, engine.score(batch, targets)))), wanted, 2 * torch.finfo(dtype).eps)
    assert "warning" not in capsys.readouterr().err
