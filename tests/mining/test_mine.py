"""Margins, retrieval, and what becomes of odd input."""

import sys
import types

import numpy as np
import pytest
import torch

import margins
from margins import as_dict, embeddings
from mnmt import MnmtError
from mnmt.mining import Approximate, mine, open_embeddings, score_pairs, two_way_top_k
from mnmt.mining.margins import Proposals, retrieve
from mnmt_kernels.mining import backends, reference
from mnmt_kernels.mining.keys import NO_KEY, make_keys


def assert_pairs(pairs, wanted):
    assert as_dict(pairs) == pytest.approx(wanted, abs=2e-6)
    assert len(pairs) == len(wanted)
    assert (pairs.score.diff() <= 0).all()


@pytest.mark.parametrize("margin", ["ratio", "distance", "absolute"])
def test_pairs_and_scores_are_those_of_float64(miner, margin):
    x, y = embeddings(60, 75, 24)
    for retrieval in ("max", "intersect", "fwd", "bwd"):
        assert_pairs(mine(x, y, 4, margin, retrieval, **miner), margins.mine(x, y, 4, margin, retrieval))
    src, tgt = torch.randint(60, (2, 100))
    wanted = margins.margins(x, y, 4, margin)[1][src, tgt].float()
    torch.testing.assert_close(
        score_pairs(x, y, 4, margin, src=src, tgt=tgt.flip(0).numpy()[::-1], **miner), wanted, rtol=0, atol=2e-6
    )


def test_a_case_worked_by_hand(miner):
    """The cosines are [[1, 0.6], [0, 0.8]], so the means are 0.8 and 0.4 by row, and 0.5 and 0.7 by column."""
    x, y = torch.tensor([[2.0, 0], [0, 5]]), torch.tensor([[1.0, 0], [3, 4]])
    assert_pairs(mine(x, y, **miner), {(0, 0): 1 / 0.65, (1, 1): 0.8 / 0.55})
    assert score_pairs(x, y, margin="distance", **miner).tolist() == pytest.approx([0.35, 0.25])


def test_k_is_clamped_for_each_direction(miner):
    x, y = (rows.abs() for rows in embeddings(4, 2, 8))
    assert [each.index.shape for each in two_way_top_k(x, y, 4, **miner)] == [(4, 2), (2, 4)]
    assert_pairs(mine(x, y, 4, retrieval="fwd", **miner), margins.mine(x, y, 4, retrieval="fwd"))


@pytest.mark.parametrize("retrieval", ["max", "intersect", "fwd", "bwd"])
@pytest.mark.parametrize(("rows", "columns"), [(0, 5), (5, 0), (0, 0)])
def test_an_empty_side_gives_no_pairs(miner, rows, columns, retrieval):
    x, y = torch.randn(rows, 8), torch.randn(columns, 8)
    assert len(mine(x, y, retrieval=retrieval, **miner)) == 0
    assert two_way_top_k(x, y, **miner)[0].index.shape == (rows, min(4, columns))


def test_unusable_rows_are_counted_and_change_no_other_score(miner):
    x, y = (rows.clone() for rows in embeddings(30, 30, 16))
    x[0], x[7, 3], y[29, 0] = 0, torch.nan, -torch.inf
    kept = [i for i in range(30) if i not in (0, 7)]
    with pytest.warns(UserWarning, match="left out 2 source and 1 target rows") as caught:
        pairs, scores, (near, _) = mine(x, y, **miner), score_pairs(x, y, **miner), two_way_top_k(x, y, **miner)
    assert {warning.filename for warning in caught} == {__file__}
    assert as_dict(pairs) == {(kept[i], j): s for (i, j), s in as_dict(mine(x[kept], y[:29], **miner)).items()}
    assert scores.isnan().nonzero().flatten().tolist() == [0, 7, 29]
    assert (near.index[7].tolist(), near.cosine[7].tolist()) == ([-1] * 4, [-torch.inf] * 4)


def test_a_side_with_no_usable_row(miner):
    with pytest.warns(UserWarning, match="left out 0 source and 3 target"):
        pairs, scores = (call(torch.randn(3, 4), torch.zeros(3, 4), **miner) for call in (mine, score_pairs))
    assert len(pairs) == 0
    assert scores.isnan().all()


def test_equal_margins_go_to_the_lower_index(miner):
    x, y = torch.ones(3, 5), torch.ones(4, 5)
    assert list(as_dict(mine(x, y, **miner))) == [(0, 0)]
    assert list(as_dict(mine(x, y, retrieval="bwd", **miner))) == [(0, 0), (0, 1), (0, 2), (0, 3)]


def test_of_two_equal_pairs_with_one_source_the_lower_target_stays():
    """Row 0 of x proposes row 1 of y, and row 0 of y proposes row 0 of x, with the same score."""
    one = torch.ones(1)
    forward = make_keys(one, torch.tensor([1]))
    backward = torch.cat([make_keys(one, torch.tensor([0])), torch.tensor([NO_KEY])])
    assert retrieve(Proposals(forward, backward), "max").tgt.tolist() == [0]


def test_a_ratio_of_zero_to_zero_is_no_pair(miner):
    assert len(mine(*torch.eye(4).split(2), **miner)) == 0


def test_a_ratio_to_a_mean_that_is_not_positive_is_no_pair(miner):
    """x's mean is 1/6, so its means with the rows of y are about 0.48, −0.07 and 0.08."""
    x, y = torch.tensor([[1.0, 0, 0]]), torch.tensor([[0.8, 0.6, 0], [-0.3, 0, 0.95], [0, 1, 0]])
    for retrieval in ("max", "intersect", "fwd"):
        assert as_dict(mine(x, y, retrieval=retrieval, **miner)) == pytest.approx({(0, 0): 1.656}, abs=1e-3)
    assert list(as_dict(mine(x, y, retrieval="bwd", **miner))) == [(0, 0), (0, 2)]
    assert score_pairs(x, y, src=[0, 0, 0], tgt=[0, 1, 2], **miner).isnan().tolist() == [False, True, False]
    assert len(mine(x, -x, **miner)) == 0


@pytest.mark.parametrize("retrieval", ["max", "intersect", "fwd", "bwd"])
def test_the_threshold_applies_to_every_retrieval(retrieval):
    x, y = embeddings(50, 50, 16)
    everything = mine(x, y, retrieval=retrieval)
    kept = mine(x, y, retrieval=retrieval, threshold=everything.score[9])
    assert list(as_dict(kept).items()) == list(as_dict(everything).items())[:9]


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.half,
        torch.Tensor.bfloat16,
        torch.Tensor.double,
        lambda x: x.T.contiguous().T.requires_grad_(),
        lambda x: x.numpy().astype(">f2"),
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.flip(0).numpy()[::-1],
    ],
)
def test_any_type_and_layout(convert):
    x, y = ((rows * 8).round() for rows in embeddings(40, 50, 20))  # exact in every type
    before = x.clone()
    assert as_dict(mine(convert(x), y)) == as_dict(mine(x, y))
    assert x.equal(before)


def test_torchs_global_settings_change_nothing(miner):
    x, y = embeddings(20, 20, 16)
    wanted = as_dict(mine(x, y, **miner))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(miner["device"], torch.bfloat16), torch.inference_mode():
            assert as_dict(mine(x, y, **miner)) == wanted
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_default_device_changes_nothing():
    x, y = embeddings(20, 20, 16)
    wanted = as_dict(mine(x, y)), score_pairs(x, y).tolist(), two_way_top_k(x, y)[0].index.tolist()
    with torch.device("cuda" if torch.cuda.is_available() else "meta"):
        assert (as_dict(mine(x, y)), score_pairs(x, y).tolist(), two_way_top_k(x, y)[0].index.tolist()) == wanted


def test_an_extension_that_cannot_launch_gives_way_to_torch(monkeypatch):
    def launch(*_):
        raise RuntimeError("CUDA: no kernel image")

    monkeypatch.setitem(sys.modules, "mnmt_kernels.mining.gpu", types.SimpleNamespace(cosines=launch))
    monkeypatch.setattr(torch, "zeros", lambda *shape, **_: torch.empty(shape))
    with pytest.warns(RuntimeWarning, match="no kernel image.*V100 needs CUDA 12"):
        assert backends.choose.__wrapped__(torch.device("cuda")) is reference


def test_files_are_mapped(tmp_path):
    x, y = (rows.half() for rows in embeddings(200, 300, 32))
    x.numpy().tofile(tmp_path / "x.bin")
    np.save(tmp_path / "y.npy", y.numpy())
    mapped = open_embeddings(tmp_path / "x.bin", dim=32, fp16=True), open_embeddings(tmp_path / "y.npy")
    assert all(isinstance(each, np.memmap) for each in mapped)
    assert as_dict(mine(*mapped, memory_budget=100_000)) == as_dict(mine(x, y))


def test_a_pickle_is_never_opened(tmp_path):
    np.save(tmp_path / "x.npy", np.array([[{}]]), allow_pickle=True)
    torch.save(torch.ones(2, 2), tmp_path / "x.pt")
    for name, message in [("x.npy", "holds no floats"), ("x.pt", "cannot be memory-mapped"), ("no", "could not read")]:
        with pytest.raises(MnmtError, match=message):
            open_embeddings(tmp_path / name, dim=2)


ROWS = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mine(ROWS, ROWS, k=0), "k must be a whole number from 1 to 256, got 0"),
        (lambda: mine(ROWS, ROWS, k=257), "got 257"),
        (lambda: mine(ROWS, ROWS, k=2.0), r"got 2\.0"),
        (lambda: mine(ROWS, ROWS, margin="cosine"), "margin must be one of ratio, distance, absolute; got 'cosine'"),
        (lambda: mine(ROWS, ROWS, retrieval="all"), "retrieval must be one of"),
        (lambda: mine(ROWS, ROWS, threshold=float("nan")), "threshold must be a number"),
        (lambda: mine(ROWS, ROWS, threshold="best"), 'a number or "auto", got .best.'),
        (lambda: mine(ROWS, torch.ones(3, 5)), "4 and 5 dimensions"),
        (lambda: mine(ROWS.long(), ROWS), r"x must be a \[rows, dim\] matrix of floats, got \[3, 4\] torch.int64"),
        (lambda: mine(ROWS, ROWS[0]), r"y must be .* got \[4\]"),
        (lambda: mine("x.npy", ROWS), "open_embeddings opens a file"),
        (lambda: mine(torch.ones(1, 1).expand(10**9, 16_385), ROWS), "1 to 16,384 dimensions"),
        (lambda: mine(torch.ones(1, 1).expand(2**31, 4), ROWS), "2,147,483,647 rows"),
        (lambda: mine(ROWS, ROWS, memory_budget=1000), "too small here; give it"),
        (lambda: mine(ROWS, ROWS, device="abacus"), "cannot use device 'abacus'"),
        (lambda: mine(ROWS, ROWS, distributed=True), "init_process_group"),
        (lambda: mine(ROWS, ROWS, approximate=True), r"Approximate\(\)"),
        (lambda: Approximate(code_bytes=48), "power of two"),
        (lambda: score_pairs(ROWS, ROWS[:2]), "cannot pair 3 rows of x with 2"),
        (lambda: score_pairs(ROWS, ROWS, src=[0, 1, 3]), "src holds 3, and that side has 3 rows"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(MnmtError, match=message):
        call()
