"""A call that looks like an earlier one skips the checks, and a small one is reduced on the host. Neither may show."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from mnmt.losses import _logits, cross_entropy, crossconst_loss
from mnmt_kernels.loss.plan import FEW
from oracle import assert_matches, make_batch, run


@pytest.mark.parametrize("rows", [FEW, FEW + 1])
@pytest.mark.parametrize("ignore_index", [-100, 3, None])
def test_each_call_has_its_own_targets(rows, ignore_index):
    a = torch.randn(rows, 9)
    for ignored in (0, 5):
        target = torch.randint(9, (rows,))
        target[:ignored] = ignore_index or 0
        wanted = run(F.cross_entropy, [a.double()], target, ignore_index=ignore_index or -100)
        assert_matches(run(cross_entropy, [a], target, ignore_index=ignore_index), wanted)
    for wrong in (9, -1):
        target[7] = wrong
        with pytest.raises(IndexError, match=rf"target\[7\] is {wrong},"):
            cross_entropy(a, target, ignore_index=ignore_index)


def test_what_only_looks_like_a_good_call_is_refused():
    a, b, target = make_batch((4, 9))
    crossconst_loss(a, b, target, inplace=True, alpha=1)
    with pytest.raises(TypeError, match="inplace must be True or False"):
        crossconst_loss(a, b, target, inplace=1, alpha=1)
    with pytest.raises(TypeError, match="alpha must be a Python number"):
        crossconst_loss(a, b, target, inplace=True, alpha=True)
    with pytest.raises(TypeError, match="must be a dense tensor"):
        crossconst_loss(a, b.to_sparse(), target, inplace=True, alpha=1)
    with pytest.raises(ValueError, match="paired_logits has shape"):
        crossconst_loss(a, b[:, :8], target, inplace=True, alpha=1)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"forward.mode"):
        crossconst_loss(forward_ad.make_dual(a, b), b, target, inplace=True, alpha=1)


def test_a_schedule_does_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(_logits, "_known", {})
    monkeypatch.setattr(_logits, "_MOST_KNOWN", 3)
    a, b, target = make_batch((4, 9))
    losses = [crossconst_loss(a, b, target, alpha=step / 10).item() for step in range(8)]
    assert losses == sorted(set(losses))
    assert 0 < len(_logits._known) <= 3
