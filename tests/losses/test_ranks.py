"""A vocabulary split over ranks, and DTensors, on real gloo ranks. on_ranks.py has the checks."""

from pathlib import Path

import pytest
import torch

from forked import run_python
from mnmt.losses import linear_cross_entropy


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_ranks_agree_with_one_process_and_fail_together(tmp_path, ranks):
    result = run_python(Path(__file__).with_name("on_ranks.py"), tmp_path, ranks=ranks)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("passed.*"))) == ranks


def test_a_plain_weight_is_not_taken_for_a_slice():
    with pytest.raises(ValueError, match="pass vocab_group instead"):  # on_ranks.py does that
        linear_cross_entropy(torch.zeros(1, 2), torch.zeros(3, 2), torch.tensor([0]), sharding="vocab")
