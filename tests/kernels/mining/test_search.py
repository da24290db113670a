"""The two-way search, on every backend and with both kinds of tile."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from margins import KINDS, cosines, embeddings, same
from mnmt.mining import two_way_top_k
from mnmt_kernels.mining import cpu, probe
from mnmt_kernels.mining.keys import NO_KEY, Side, indices_of, make_keys, scores_of

FUSED = ["cpu-avx512_vnni", "cpu-avx512", "cpu-avx2", "emulated-cuda", "gpu"]


def assert_nearest(found, x, y, k):
    """Float32 cannot order cosines that agree to rounding, so any of those may stand."""
    exact = cosines(x, y)
    for neighbours, c in zip(found, (exact, exact.T), strict=True):
        wanted = c.topk(min(k, c.shape[1])).values
        torch.testing.assert_close(neighbours.cosine.double(), wanted, rtol=0, atol=1e-6)
        torch.testing.assert_close(c.gather(1, neighbours.index), wanted, rtol=0, atol=1e-6)
        assert (neighbours.index.sort().values.diff() > 0).all()


@pytest.mark.parametrize("kind", KINDS)
def test_rounded_tiles_give_the_bits_of_float_tiles(miner, round_tiles, kind):
    x, y = embeddings(131, 270, 136, kind)  # the shortlists overflow, and no size is whole tiles
    results = []
    for rounded in (False, True):
        round_tiles(rounded)
        results.append(two_way_top_k(x, y, 4, **miner))
    assert_nearest(results[0], x, y, 4)
    assert same(*results)


@settings(max_examples=25)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 200), st.integers(1, 20), st.data())
def test_any_shape(miner, round_tiles, rows, columns, dim, k, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    round_tiles(data.draw(st.booleans()))
    x, y = embeddings(rows, columns, dim, data.draw(st.sampled_from(list(KINDS))))
    assert_nearest(two_way_top_k(x, y, k, **miner), x, y, k)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(("rows", "columns", "dim", "k"), [(9, 12, 16_384, 3), (20, 300, 8, 256), (18, 1100, 64, 2)])
def test_the_limits_and_long_lines(miner, round_tiles, rounded, rows, columns, dim, k):
    round_tiles(rounded)
    x, y = embeddings(rows, columns, dim, "cone")
    assert_nearest(two_way_top_k(x, y, k, **miner), x, y, k)
    assert_nearest(two_way_top_k(y, x, k, **miner), y, x, k)


@pytest.mark.parametrize("rounded", [False, True])
def test_the_lower_index_wins_at_any_block_size_and_thread_count(miner, round_tiles, set_threads, rounded):
    round_tiles(rounded)
    x, y = (rows.repeat(copies, 1) for rows, copies in zip(embeddings(10, 7, 70), (13, 19), strict=True))
    results = []
    for threads, budget in [(1, 1 << 30), (2, 150_000), (5, 70_000)]:
        set_threads(threads)
        results.append(two_way_top_k(x, y, 4, memory_budget=budget, **miner))
    assert all(same(results[0], other) for other in results[1:])
    assert results[0][0].index.equal(cosines(x, y[:7]).argmax(1, keepdim=True) + 7 * torch.arange(4))
    assert results[0][1].index.equal(cosines(y, x[:10]).argmax(1, keepdim=True) + 10 * torch.arange(4))


@pytest.mark.parametrize("miner", FUSED[:3], indirect=True)
@pytest.mark.parametrize("kind", ["random", "cone", "signs"])
@pytest.mark.parametrize(("caution", "room"), [(0, 100), (-1, 100), (-9, 100), (0.5, 6), (-1, 0)])
def test_wrong_guesses_and_full_shortlists_change_no_bit(
    miner, round_tiles, set_threads, monkeypatch, kind, caution, room
):
    """Without caution half of the guesses are too high, and with less than none all are."""
    x, y = embeddings(300, 450, 64, kind)
    wanted = two_way_top_k(x, y, **miner)
    round_tiles(True)
    set_threads(3)
    monkeypatch.setattr(cpu, "_caution", lambda dim: caution)
    monkeypatch.setattr(cpu, "_room_per_row", lambda dim, k: room)
    passes = mock.Mock(wraps=cpu._run_tasks)
    monkeypatch.setattr(cpu, "_run_tasks", passes)
    assert same(two_way_top_k(x, y, **miner), wanted)
    assert caution >= 0 or passes.call_count == 2
    assert same(two_way_top_k(x, y, memory_budget=200_000, **miner), wanted)  # later blocks start from true floors


@pytest.mark.parametrize("miner", FUSED[:3], indirect=True)
def test_a_task_whose_every_pair_is_a_candidate(miner, round_tiles, set_threads):
    x, y = embeddings(500, 600, 64, "near-duplicates")
    wanted = two_way_top_k(x, y, **miner)
    round_tiles(True)
    set_threads(1)
    assert same(two_way_top_k(x, y, **miner), wanted)


@pytest.mark.parametrize("miner", FUSED[1:], indirect=True)
def test_every_chip_gives_the_same_bits(miner, round_tiles, monkeypatch):
    round_tiles(True)
    x, y = embeddings(70, 90, 300, "cone")
    found = two_way_top_k(x, y, **miner)
    monkeypatch.undo()
    assert same(found, two_way_top_k(x, y, device="cpu", progress=False))


@pytest.mark.parametrize("miner", [*FUSED[:3], "cpu-portable", "gpu"], indirect=True)
@pytest.mark.parametrize("kind", ["random", "cone"])
def test_many_bands_on_many_threads(miner, set_threads, kind):
    x, y = embeddings(2100, 3300, 64, kind)
    set_threads(6)
    found = two_way_top_k(x, y, **miner)
    assert_nearest(found, x, y, 4)
    set_threads(1)
    assert same(found, two_way_top_k(x, y, memory_budget=2 << 20, **miner))


@pytest.mark.parametrize(("kind", "pays"), [("random", True), ("cone", True), ("near-duplicates", False)])
def test_rounding_is_chosen_only_where_its_bound_prunes(kind, pays):
    sides = []
    for rows in embeddings(1500, 1500, 128, kind):
        sides.append(Side(torch.nn.functional.normalize(rows), torch.full((len(rows), 4), NO_KEY), 0))
    assert probe.rounding_pays(*sides, cpu._bounds, cpu._MOST_RESCORED) == pays


def test_keys_order_by_score_and_then_by_the_lower_index():
    scores = torch.tensor([torch.inf, 1, 1, 1e-45, -0.0, 0.0, -1e-45, -1, -torch.inf])
    indices = torch.tensor([5, 0, 2**31 - 1, 3, 1, 2, 0, 7, 0])
    keys = make_keys(scores, indices)
    assert (keys.diff() < 0).all()
    assert keys[-1] > NO_KEY
    assert scores_of(keys).equal(scores)
    assert indices_of(keys).equal(indices)
