"""The C++ decoder on every instruction set, and the torch one, against searches that keep no cache."""

import collections
import concurrent.futures
import copy
import functools
import itertools
import signal
import time

import pytest
import torch

from mnmt.data.vocabulary import EOS
from mnmt.decoding.native import native_engine
from mnmt.decoding.search import TorchEngine
from mnmt_kernels.decode.problem import Rules, Sampling
from oracle import CPU_PATHS, assert_near
from searches import (
    BATCH,
    assert_same_hypotheses,
    log_probabilities,
    plain_beam_search,
    random_batch,
    random_network,
    search,
)

every_engine = pytest.mark.parametrize("backend", [*CPU_PATHS, "torch"], indirect=True)
native_engines = pytest.mark.parametrize("backend", CPU_PATHS, indirect=True)
LIMITS = [3, 7, 9]
ARCHITECTURES = {
    "plain": {},
    "post-norm, with heads of 3": {"norm": "post", "width": 6, "ffn": 5},
    "a wide head": {"width": 88, "heads": 1, "ffn": 70, "encoder_layers": 2, "decoder_layers": 1},
    "Marian": {"norm": "post", "activation": "swish", "output_bias": True},
    "mBART": {
        "activation": "gelu",
        "learned_positions": 44,
        "scale_embedding": False,
        "embedding_norm": True,
        "output_bias": True,
    },
}


@pytest.fixture(autouse=True)
def _one_thread(set_threads):
    """These networks are too small to share. The test of threads asks for more."""
    set_threads(1)


def engine_for(backend, network):
    if backend.name == "cpu":
        return native_engine(network, int8=False)
    return TorchEngine(copy.deepcopy(network).to(backend.device), torch.float32)


@functools.cache
def small_network(seed):
    return random_network(9, seed)


@functools.cache
def next_log_probs(seed, sentence, tokens):
    return log_probabilities(small_network(seed), BATCH.sources[sentence], [EOS, *tokens])[-1].tolist()


@every_engine
@pytest.mark.parametrize(
    ("beam", "penalty", "no_repeat"),
    [
        (1, 1.0, 0),
        (2, 0.0, 0),
        (3, 0.6, 0),
        (5, 1.0, 0),
        (12, 2.0, 0),
        (1, 1.0, 1),
        (4, 2.0, 1),
        (3, 2.0, 2),
        (2, 2, 3),
    ],
)
def test_equals_a_plain_beam_search(backend, beam, penalty, no_repeat):
    rules = Rules(EOS, beam=beam, keep=min(beam, 4), length_penalty=penalty, no_repeat=no_repeat)
    for seed in range(2):
        found = search(engine_for(backend, small_network(seed)), BATCH, rules, LIMITS)
        for sentence, limit in enumerate(LIMITS):
            wanted = plain_beam_search(functools.partial(next_log_probs, seed, sentence), limit, rules)
            assert_same_hypotheses(found[sentence].hypotheses, wanted)


@every_engine
@pytest.mark.parametrize("penalty", [0.0, 1.0, 3.0])
def test_a_wide_beam_ranks_all_sentences(backend, penalty):
    engine = engine_for(backend, random_network(6))
    everything = [list(y) for length in (1, 2, 3) for y in itertools.product([3, 4, 5], repeat=length)]
    found = search(engine, BATCH, Rules(EOS, beam=40, keep=40, length_penalty=penalty), [3] * 3)
    for source, one in zip(BATCH.sources, found, strict=True):
        scored = engine.score(BATCH._replace(sources=[source] * len(everything)), [[*y, EOS] for y in everything])
        scores = [sum(log_probs) / len(log_probs) ** penalty for log_probs in scored]
        wanted = sorted(zip(scores, everything, strict=True), reverse=True)
        assert [each.tokens for each in one.hypotheses] == [y for _, y in wanted]


@every_engine
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_scores_are_the_networks_and_the_search_gives_them_too(backend, name):
    network = random_network(70, max_length=40, **ARCHITECTURES[name])
    batch = random_batch(70, [1, 8, 17, 40], prefix=[EOS, 1] if name == "mBART" else [EOS])
    engine = engine_for(backend, network)
    found = search(engine, batch, Rules(EOS, beam=2, length_penalty=3.0), [1, 40, 20, 5])
    best = [one.hypotheses[0] for one in found]
    ended = [[*each.tokens, EOS] for each in best]
    assert [each.log_prob for each in best] == pytest.approx(list(map(sum, engine.score(batch, ended))), rel=3e-6)

    exact = copy.deepcopy(network).double()
    targets = batch.sources[::-1]
    for source, target, scored in zip(batch.sources, targets, engine.score(batch, targets), strict=True):
        rows = log_probabilities(exact, source, batch.prefix + target[:-1])[len(batch.prefix) - 1 :]
        wanted = rows[range(len(target)), target]
        assert_near(torch.tensor(scored), wanted, 3e-6)


@every_engine
def test_a_banned_token_in_a_target_has_a_finite_score(backend):
    network = random_network(9)
    batch = BATCH._replace(sources=BATCH.sources[:1])
    (scored,) = engine_for(backend, network).score(batch, [[1, EOS]])
    (with_only_the_other,) = engine_for(backend, network).score(batch._replace(banned=[0]), [[1, EOS]])
    assert scored[0] == with_only_the_other[0] > -20


@every_engine
@pytest.mark.parametrize("sampling", [None, Sampling(top_k=1)], ids=["search", "sampling"])
def test_a_search_is_cut_only_if_the_limit_stopped_its_best(backend, sampling):
    engine = engine_for(backend, random_network(6, seed=1, max_length=20))
    batch = random_batch(6, range(1, 13))
    rules = Rules(EOS, beam=1, no_repeat=2, sampling=sampling)  # with the ban, every search ends by itself
    whole = search(engine, batch, rules, [20] * 12)
    lengths = [len(one.hypotheses[0].tokens) for one in whole]
    assert not any(one.is_cut for one in whole)
    assert search(engine, batch, rules, lengths) == whole

    shorter = search(engine, batch, rules, [max(length - 1, 1) for length in lengths])
    assert [one.is_cut for one in shorter] == [length > 1 for length in lengths]
    assert max(lengths) > 1


@every_engine
@pytest.mark.parametrize("sampling", [None, Sampling(), Sampling(top_k=3, top_p=0.5)], ids=str)
def test_a_network_that_is_not_finite_finds_nothing(backend, sampling):
    network = random_network(9)
    network.decoder[0].ffn.up.weight[3, 3] = torch.nan
    found = search(engine_for(backend, network), BATCH, Rules(EOS, 1 if sampling else 3, sampling=sampling), LIMITS)
    assert [one.hypotheses for one in found] == [[], [], []]


@every_engine
@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(temperature=0.4), Sampling(top_k=3), Sampling(2.0, top_k=20, top_p=0.6)], ids=str
)
def test_samples_follow_the_distribution(backend, sampling):
    network = random_network(40)
    source = BATCH.sources[0]
    log_p = log_probabilities(network, source, [EOS])[0]
    log_p[EOS] = -torch.inf
    shares, tokens = (log_p / sampling.temperature).softmax(0).topk(sampling.top_k or 37)
    needed = 1 + int((shares.cumsum(0)[:-1] < sampling.top_p * shares.sum()).sum())
    expected = dict(
        zip(tokens[:needed].tolist(), (1000 * shares[:needed] / shares[:needed].sum()).tolist(), strict=True)
    )

    batch = BATCH._replace(sources=[source] * 1000)
    found = search(engine_for(backend, network), batch, Rules(EOS, 1, sampling=sampling), [1] * 1000, list(range(1000)))
    counts = collections.Counter(one.hypotheses[0].tokens[0] for one in found)
    assert set(counts) <= set(expected)
    chi_square = sum((counts[token] - count) ** 2 / count for token, count in expected.items())
    assert chi_square < needed + 4 * (2 * needed) ** 0.5


@native_engines
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.5, top_k=30, top_p=0.9)], ids=str)
def test_both_engines_draw_the_same_samples_and_give_the_networks_own_log_prob(backend, sampling):
    network = random_network(50)
    batch = random_batch(50, [4] * 20)
    rules = Rules(EOS, beam=1, no_repeat=2, sampling=sampling)
    keys = torch.randint(2**32, (20,)).tolist()
    engine = engine_for(backend, network)
    ours = [one.hypotheses[0] for one in search(engine, batch, rules, [12] * 20, keys)]
    theirs = [one.hypotheses[0] for one in search(TorchEngine(network, torch.float32), batch, rules, [12] * 20, keys)]
    assert_same_hypotheses(ours, theirs)
    scored = engine.score(batch, [[*each.tokens, EOS] for each in ours])
    assert [each.log_prob for each in ours] == pytest.approx(list(map(sum, scored)), rel=1e-6)


@native_engines
@pytest.mark.parametrize("int8", [False, True], ids=["fp32", "int8"])
@pytest.mark.parametrize("vocab_size", [50, 500_000], ids=["each thread alone", "threads together"])
def test_no_bit_depends_on_the_batch_or_the_threads(backend, set_threads, int8, vocab_size):
    engine = native_engine(random_network(vocab_size), int8=int8)
    batch = random_batch(vocab_size, [1, 9] if vocab_size > 50 else [1, 2, 5, 9] * 10)
    rules = Rules(EOS, beam=3, keep=3)
    limit = 2 if vocab_size > 50 else 8
    set_threads(3)
    together = search(engine, batch, rules, [limit] * len(batch.sources))
    set_threads(1)
    assert [search(engine, batch._replace(sources=[x]), rules, [limit])[0] for x in batch.sources] == together


@pytest.mark.parametrize("backend", ["cpu-avx512_vnni", *CPU_PATHS], indirect=True)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_int8_scores_are_near_those_of_float32(backend, name):
    network = random_network(70, **ARCHITECTURES[name])
    batch = random_batch(70, [1, 8, 12])
    exact, rounded = (native_engine(network, int8=int8).score(batch, batch.sources) for int8 in (False, True))
    assert rounded != exact
    for ours, wanted in zip(rounded, exact, strict=True):
        assert_near(torch.tensor(ours), torch.tensor(wanted), 0.01)


@pytest.mark.parametrize("backend", ["cpu", "torch"], indirect=True)
def test_threads_may_share_an_engine(backend):
    engine = engine_for(backend, random_network(9))

    def with_beam(beam):
        return search(engine, BATCH, Rules(EOS, beam), LIMITS)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(with_beam, range(1, 5))) == list(map(with_beam, range(1, 5)))


def test_a_signal_stops_a_long_search():
    engine = native_engine(random_network(20_000, max_length=1000), int8=False)
    endless = BATCH._replace(sources=[[4, EOS]] * 500, banned=[EOS])  # minutes of work
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.process_time()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            search(engine, endless, Rules(EOS, beam=10), [1000] * 500)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert time.process_time() - start < 10
