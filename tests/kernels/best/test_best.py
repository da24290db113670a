"""Beam search's top k on every instruction set, against float64."""

import pytest
import torch

from mnmt_kernels.best import op as best
from oracle import CPU_PATHS

pytestmark = pytest.mark.parametrize("backend", CPU_PATHS, indirect=True)


@pytest.mark.parametrize(("count", "k"), [(5, 5), (33, 1), (4001, 5), (4001, 64)])
def test_best_of_rows(backend, count, k):
    logits = 5 * torch.randn(40, count) + 1000
    logits[:, 0], logits[1, 2], logits[2] = -torch.inf, 1200, logits[2].sort().values
    values, columns, ending = best.best_of_rows(logits, k, 2)
    log_p = logits.double().log_softmax(1)
    torch.testing.assert_close(ending.double(), log_p[:, 2], rtol=1e-6, atol=1e-6)
    wanted = log_p.index_fill(1, torch.tensor(2), -torch.inf).sort(dim=1, descending=True, stable=True)
    torch.testing.assert_close(values.double(), wanted.values[:, :k], rtol=1e-6, atol=1e-6)
    assert torch.equal(columns[values.isfinite()], wanted.indices[:, :k][values.isfinite()])
    logits[0, -1] = torch.nan
    assert best.best_of_rows(logits, k, 2)[0][0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_is_a_well_formed_operator(backend, dtype):
    results = torch.library.opcheck(best.operator.registered, (torch.randn(3, 50, dtype=dtype), 4, 2))
    assert set(results.values()) == {"SUCCESS"}
