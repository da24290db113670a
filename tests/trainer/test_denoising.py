"""The noise, monolingual data, and training on it."""

import collections
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mnmt
from forked import run_python
from mnmt import MnmtError
from mnmt.data.batching import Position, training_batches
from mnmt.data.noise import NoiseSettings, add_noise
from mnmt.data.prepared import PreparedData, TextStream
from mnmt.data.text import read_lines
from mnmt.data.vocabulary import EOS, UNK
from mnmt.model.folder import read_card
from tiny import log, make_recipe, state, train_arguments

MONOLINGUAL = "data.monolingual=[{languages = ['en', 'de'], files = 'train.{lang}'}]"


class Numbers:
    """A vocabulary in which an even piece starts a word."""

    mask, starts_word = UNK, np.arange(100_000) % 2 == 0


def noised(examples, seed=0, **settings):
    arrays = [np.array(example, np.uint32) for example in examples]
    return [x.tolist() for x in add_noise(arrays, NoiseSettings(**settings), Numbers, np.random.default_rng(seed))]


def sentences_of(example):
    return [tuple(run) for is_end, run in itertools.groupby(example, EOS.__eq__) if not is_end]


@given(
    st.lists(st.lists(st.lists(st.booleans(), min_size=1, max_size=9), min_size=1, max_size=3), min_size=1, max_size=5),
    st.sampled_from([0, 0.35, 0.9, 1]),
    st.sampled_from([0.2, 3.5]),
    st.integers(0, 99),
)
def test_whole_words_are_masked_and_the_rest_stays_in_order(shapes, mask, span, seed):
    """Each flag is a word, of two pieces if it is set. No piece comes twice."""
    numbers = itertools.count(10, 2)
    words = [[[[n, n + 1][: 1 + long] for long, n in zip(s, numbers, strict=False)] for s in shape] for shape in shapes]
    examples = [[piece for s in each for piece in (*itertools.chain(*s), EOS)][:-1] for each in words]
    results = noised(examples, seed, mask=mask, span=span, permute=False)
    for sentences, example, result in zip(words, examples, results, strict=True):
        own = list(itertools.chain(*sentences))
        gone = [word for word in own if word[0] not in result]
        assert abs(len(gone) - mask * len(own)) < 1
        assert [x for x in result if x != UNK] == [x for x in example if not any(x in word for word in gone)]
        assert (UNK in result) == bool(gone)
        assert all(after % 2 == 0 or after == UNK for before, after in itertools.pairwise(result) if before == UNK)


def test_the_share_and_the_spans_are_mbarts():
    results = noised([range(10, 8010, 2)] * 20)
    assert {sum(x != UNK for x in result) for result in results} == {2600}
    sizes = collections.Counter(
        (after - before) // 2 - 1
        for result in results
        for before, middle, after in zip(result, result[1:], result[2:], strict=False)
        if middle == UNK and UNK not in (before, after)
    )
    poisson = torch.distributions.Poisson(3.5).log_prob(torch.arange(9.0)).exp().tolist()
    assert [sizes[size] / sizes.total() for size in range(9)] == pytest.approx(poisson, abs=0.015)


def test_short_sentences_lose_35_per_cent_too_and_no_end_is_favoured():
    kept = collections.Counter(x for result in noised([range(10, 20, 2)] * 20_000) for x in result if x != UNK)
    assert kept.total() / 100_000 == pytest.approx(0.65, abs=0.003)
    assert kept[10] == pytest.approx(kept[18], rel=0.02)


def test_sentences_are_permuted_within_their_example():
    examples = [[10, 11, EOS, 12, EOS, 14, 16], [20, 22]] * 600
    results = noised(examples, mask=0)
    assert results[1::2] == examples[1::2]
    orders = collections.Counter(tuple(sentences_of(result)) for result in results[::2])
    assert set(orders) == set(itertools.permutations(sentences_of(examples[0])))
    assert min(orders.values()) > 70


def test_scripts_without_spaces_are_masked_by_piece(tmp_path):
    (tmp_path / "text").write_text("猫が 犬 dog\n" * 200, encoding="utf-8")
    data = "data={monolingual = [{languages = ['ja'], files = 'text'}], vocab_size = 300}"
    mnmt.prepare(make_recipe(".", data, f"data.folder={tmp_path}", "training.denoising=1"), tmp_path / "run")
    vocabulary = PreparedData(tmp_path / "run/data").vocabulary
    starts = dict(zip(vocabulary.pieces, vocabulary.starts_word, strict=True))
    assert [starts[piece] for piece in ("▁dog", "猫", "が", "o")] == [True, True, True, False]


@pytest.mark.parametrize(("join", "most"), [("", 5), (", join = 1", 1), (", join = 2", 2)])
def test_consecutive_lines_are_joined_and_the_last_are_held_out(corpus, tmp_path, join, most):
    monolingual = f"data.monolingual=[{{languages = ['es'], files = 'train.es'{join}}}]"
    mnmt.prepare(make_recipe(corpus, monolingual, "data.max_length=80", "data.vocab_size=900"), tmp_path)
    data = PreparedData(tmp_path / "data")
    (train,), (valid,) = data.text_streams("train"), data.text_streams("valid")
    examples = [stream.pair(i)[1].tolist() for stream in (train, valid) for i in range(len(stream))]
    decoded = [data.vocabulary.decode(list(each)) for example in examples for each in sentences_of(example)]
    assert decoded == list(read_lines(corpus / "train.es"))
    assert max(map(len, examples)) <= 80
    assert min(max(len(sentences_of(example)) for example in examples), 5) == most
    assert len(valid) == -(-len(examples) // 100)


def test_one_line_is_too_few(corpus, tmp_path):
    (tmp_path / "one").write_text("\nUna frase.\n")
    with pytest.raises(MnmtError, match=r"one: 1 examples \(two are needed.*1 dropped as empty"):
        mnmt.prepare(
            make_recipe(corpus, f"data.monolingual=[{{languages = ['es'], files = '{tmp_path}/one'}}]"), tmp_path / "x"
        )


def test_the_mix_has_its_share_and_a_batch_is_of_one_task(corpus, tmp_path):
    mnmt.prepare(make_recipe(corpus, MONOLINGUAL), tmp_path)
    data = PreparedData(tmp_path / "data")
    streams, counts = data.streams("train") + data.text_streams("train"), collections.Counter()
    batches = training_batches(streams, 400, 1.0, 0, Position(), 0.3)
    for _, batch in itertools.takewhile(lambda item: item[0].window < 2, batches):
        (denoises,) = {isinstance(streams[i], TextStream) for i in batch.streams}
        counts[denoises] += len(batch.pairs)
    assert counts[True] / counts.total() == pytest.approx(0.3, abs=0.005)


def test_pretraining_needs_no_parallel_text_and_learns(corpus, tmp_path):
    settings = ["data.train=[]", "data.valid=[]", "data.test=[]", "training.denoising=1", "stages.first.updates=40"]
    mnmt.train(make_recipe(corpus, MONOLINGUAL, *settings, "training.validate_every=10"), tmp_path)
    losses = [line["loss"] for line in log(tmp_path / "first", "valid")]
    assert losses[-1] < losses[0] - 0.5
    assert {line["kl"] for line in log(tmp_path / "second")} == {0}
    assert read_card(tmp_path / "second").directions == []


def test_a_mixed_stage_resumes_exactly_and_two_ranks_see_the_same_noise(corpus, tmp_path):
    settings = [MONOLINGUAL, "stages.first.denoising=1", "stages.second.denoising=0.5"]
    mnmt.train(make_recipe(corpus, *settings, "training.accumulate=2"), tmp_path / "one", device="cpu")
    assert read_card(tmp_path / "one/second").directions == ["de-en", "en-de", "en-fr", "fr-en"]
    for updates in (4, 6):
        recipe = make_recipe(corpus, *settings, "training.accumulate=2", f"stages.second.updates={updates}")
        mnmt.train(recipe, tmp_path / "resumed", device="cpu", allow_changes=True)
    assert torch.equal(state(tmp_path / "one/second"), state(tmp_path / "resumed/second"))

    done = run_python("-m", "mnmt", *train_arguments(corpus, tmp_path / "two", *settings), ranks=2)
    assert done.returncode == 0, done.stderr
    one, two = ([line["ce"] for line in log(tmp_path / name / "second")] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)
