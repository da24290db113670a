"""The estimated threshold, on made-up embeddings. bench/mine_threshold.py measures it on real text."""

import numpy as np
import pytest
import torch

from margins import as_dict
from mnmt.mining import Approximate, mine, ranking, threshold
from mnmt.mining.vectors.rows import Rows


def sides(lines, true, dim=64):
    """Row i of x and row i of y are translations if i < `true`."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, lines, dim, generator=generator)
    y[:true] = x[:true] + 0.9 * y[:true]
    return x, y


def f1(src, tgt, true):
    return 2 * int(((src == tgt) & (src < true)).sum()) / (len(src) + true)


@pytest.mark.parametrize("true", [12, 60, 300, 600])
@pytest.mark.parametrize("retrieval", ["max", "intersect", "fwd", "bwd"])
@pytest.mark.parametrize("margin", ["ratio", "distance", "absolute"])
def test_it_keeps_the_translations(margin, retrieval, true):
    pairs = mine(*sides(600, true), 4, margin, retrieval, "auto")
    assert f1(pairs.src, pairs.tgt, true) > 0.9


@pytest.mark.parametrize("retrieval", ["max", "intersect", "fwd", "bwd"])
def test_unrelated_texts_give_next_to_nothing(retrieval):
    assert len(mine(*sides(600, 0), retrieval=retrieval, threshold="auto")) <= 3


@pytest.mark.parametrize("k", [1, 2, 4, 16])
def test_it_is_an_ordinary_threshold_on_the_scores_of_any_k(k):
    x, y = sides(600, 60)
    _, estimate = ranking.mined(Rows(x), Rows(y), k, "absolute", "max", {}, ranking.no_copies)
    pairs = mine(x, y, k, "absolute", threshold="auto")
    assert as_dict(pairs) == as_dict(mine(x, y, k, "absolute", threshold=estimate.threshold))
    assert estimate.precision == pytest.approx(float((pairs.src == pairs.tgt).float().mean()), abs=0.05)
    assert as_dict(mine(x, y, k, threshold="auto")).items() <= as_dict(mine(x, y, k)).items()


def test_with_an_index_and_from_a_sample(monkeypatch):
    monkeypatch.setattr(threshold, "_SAMPLE", 300)
    pairs = mine(*sides(1100, 220), threshold="auto", approximate=Approximate(lists=4, code_bytes=16))
    assert f1(pairs.src, pairs.tgt, 220) > 0.95


def test_copies_do_not_hide_the_translations():
    x, y = sides(900, 30)
    y[600:] = x[600:]
    pairs, estimate = ranking.mined(Rows(x), Rows(y), 4, "ratio", "max", {}, lambda src, tgt: src >= 600)
    kept = (pairs.score > estimate.threshold) & (pairs.src < 600)
    assert f1(pairs.src[kept], pairs.tgt[kept], 30) > 0.9


@pytest.mark.parametrize(("lines", "true"), [(1, 1), (2, 2), (3, 3), (10, 10), (10, 5), (30, 15)])
def test_a_few_lines(lines, true):
    assert sorted(as_dict(mine(*sides(lines, true), threshold="auto"))) == [(i, i) for i in range(true)]


@pytest.mark.parametrize(
    ("x", "y", "count"),
    [
        (torch.empty(0, 4), torch.ones(3, 4), 0),
        (torch.eye(100), torch.eye(100), 100),
        (torch.eye(100)[:50], torch.eye(100)[50:], 0),
        (torch.ones(100, 4), torch.ones(100, 4), 0),
        (torch.eye(100)[:1], torch.eye(100), 1),
    ],
)
@pytest.mark.parametrize("retrieval", ["max", "fwd"])
def test_embeddings_with_no_spread(x, y, count, retrieval):
    assert len(mine(x, y, retrieval=retrieval, threshold="auto")) == count


def filtered(x, y, margin="ratio"):
    lines = torch.arange(len(x))
    pairs, estimate = ranking.aligned(Rows(x), Rows(y), 4, margin, (lines, lines), {}, ranking.no_copies)
    return lines[pairs.score > estimate.threshold].tolist()


@pytest.mark.parametrize("margin", ["ratio", "distance", "absolute"])
@pytest.mark.parametrize(("lines", "true"), [(300, 0), (300, 30), (300, 150), (300, 300), (1, 1), (3, 3), (0, 0)])
def test_a_filter_keeps_the_aligned_lines(margin, lines, true):
    kept = filtered(*sides(lines, true), margin)
    assert kept[:true] == list(range(true))
    assert len(kept) <= 1.08 * true


def test_a_filter_drops_all_after_a_lost_line():
    x, y = sides(301, 301)
    assert len(set(filtered(x[:300], torch.cat([y[:150], y[151:]]))) ^ set(range(150))) <= 3


def test_a_threshold_has_few_digits_and_parts_no_equal_scores():
    assert threshold.of_aligned(np.array([1.31, 1.3, 0.2]), np.array([0.2, 0.3])).threshold == 0.75
    scores = np.array([2, 1.00002, 1.00001, 1.00001])
    assert [int((scores > threshold._threshold_after(scores, n)).sum()) for n in (0, 1, 2, 4)] == [0, 1, 2, 4]
