"""Long searches: stopping and resuming, many processes, the memory budget, and the approximate search."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from margins import as_dict, cosines, embeddings, same
from mnmt import MnmtError
from mnmt.mining import Approximate, mine, two_way_top_k
from mnmt.mining.search import state as _state
from mnmt.mining.search.exact import Exact
from mnmt_kernels.mining.keys import NO_KEY
from tiny import TWO_RANKS, run

SMALL = {"memory_budget": 200_000, "device": "cpu", "progress": False}
TESTS = Path(__file__).parents[1]
V1 = TESTS / "fixtures" / "v1"


@pytest.fixture
def tasks(monkeypatch):
    """Lists the exact search's tasks as they start, and stops it at `tasks.limit` as Ctrl-C would."""

    class Started(list):
        limit = None
        stop = KeyboardInterrupt

    started, work = Started(), Exact.run

    def counted(self, blocks, task):
        if len(started) == started.limit:
            raise started.stop
        started.append(task)
        return work(self, blocks, task)

    monkeypatch.setattr(Exact, "run", counted)
    return started


def stop_early(tasks, x, y, folder):
    tasks[:], tasks.limit = [], 5
    with pytest.raises(tasks.stop):
        two_way_top_k(x, y, resume=folder, **SMALL)
    tasks[:], tasks.limit = [], None


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit, MemoryError])
def test_a_stopped_search_does_only_what_is_left(tasks, tmp_path, monkeypatch, stop):
    """A crash leaves no time to save, so there the regular saves must do."""
    tasks.stop = stop
    if stop is MemoryError:
        monkeypatch.setattr(_state.StateFiles, "save_if_due", _state.StateFiles.save)
    x, y = embeddings(200, 300, 32)
    wanted, total = two_way_top_k(x, y, **SMALL), len(tasks)
    stop_early(tasks, x, y, tmp_path)
    for _ in range(2):  # the second finds it finished
        assert same(two_way_top_k(x, y, resume=tmp_path, **SMALL), wanted)
        assert tasks == list(range(5, total))


@pytest.mark.parametrize("budget", [100_000, 1 << 30])
def test_it_resumes_under_another_budget(tasks, tmp_path, budget):
    x, y = embeddings(200, 300, 32)
    stop_early(tasks, x, y, tmp_path)
    assert same(two_way_top_k(x, y, resume=tmp_path, **SMALL | {"memory_budget": budget}), two_way_top_k(x, y, **SMALL))


def test_a_stored_cut_that_outgrows_the_budget_is_not_taken(tasks, tmp_path):
    x, y = embeddings(200, 300, 32)
    smaller = SMALL | {"memory_budget": SMALL["memory_budget"] // 2}
    two_way_top_k(x, y, **smaller)
    total = len(tasks)
    stop_early(tasks, x, y, tmp_path)
    two_way_top_k(x, y, resume=tmp_path, **smaller)
    assert tasks == list(range(total))


def test_the_finished_tasks_of_another_cut_count_for_nothing(tmp_path):
    """Two processes' files, from runs that cut the sides into 2 × 3 and 3 × 2 blocks."""
    best = (torch.full((6, 1), NO_KEY), torch.full((6, 1), NO_KEY))
    for rank, blocks in enumerate([(2, 3), (3, 2)]):
        _state.StateFiles(tmp_path, "job", rank).save(_state.State(blocks, done=torch.arange(6) == rank, best=best))
    files = _state.StateFiles(tmp_path, "job", rank=0)
    state = files.load(best)
    assert (state.blocks, state.done.tolist()) == ((2, 3), [True] + [False] * 5)
    with pytest.raises(MnmtError, match="is damaged; remove it"):
        files.load((best[0][:5], best[1]))


def test_a_search_that_is_stopped_inside_a_task_counts_no_neighbour_twice(tmp_path, monkeypatch):
    x, y = embeddings(200, 300, 32)
    work = Exact.run

    def stopped(self, blocks, task):
        yield from work(self, blocks, task)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(Exact, "run", stopped)
        two_way_top_k(x, y, resume=tmp_path, **SMALL)
    assert list(tmp_path.glob("*.safetensors"))
    assert same(two_way_top_k(x, y, resume=tmp_path, **SMALL), two_way_top_k(x, y, **SMALL))


def test_other_input_never_takes_a_stored_search(tmp_path):
    x, y = embeddings(50, 50, 16)
    two_way_top_k(x, y, resume=tmp_path, **SMALL)
    changed = y.clone()
    changed[31] = x[2]
    for arguments in [(x, changed), (y, x), (x, y, 3)]:
        assert same(two_way_top_k(*arguments, resume=tmp_path, **SMALL), two_way_top_k(*arguments, **SMALL))


def test_a_damaged_state_is_named(tmp_path):
    x, y = embeddings(50, 50, 16)
    two_way_top_k(x, y, resume=tmp_path, **SMALL)
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(MnmtError, match=f"{path.name} is damaged"):
        two_way_top_k(x, y, resume=tmp_path, **SMALL)


def test_search_and_embeddings_v1_resume(tasks, tmp_path):
    """The fixture is a search of 3 × 3 blocks, stopped after five."""
    x, y = (np.load(V1 / "search" / f"{name}.npy") for name in "xy")
    found = two_way_top_k(x, y, resume=shutil.copytree(V1 / "search", tmp_path / "search"), device="cpu")
    assert tasks == [5, 6, 7, 8]
    exact = cosines(torch.from_numpy(x), torch.from_numpy(y))
    assert found[0].index.equal(exact.topk(4).indices)
    assert found[1].index.equal(exact.T.topk(4).indices)


def test_two_ranks_give_one_ranks_result_and_fail_together(tmp_path):
    result = run(*TWO_RANKS, "-m", "mining.on_two_ranks", tmp_path, cwd=TESTS)
    assert result.returncode == 0, result.stderr.decode()
    assert sorted(path.name for path in tmp_path.glob("passed.*")) == ["passed.0", "passed.1"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["random", "near-duplicates"])
def test_memory_stays_within_the_budget(kind):
    """In a new process, whose heap has nothing to reuse. The rows are three times the budget."""
    program = f"""
import re, pathlib, margins, mnmt.mining
peak = lambda: int(re.findall(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[0]) << 10
x, y = margins.embeddings(1500, 24_000, 1024, {kind!r})
mnmt.mining.mine(x[:600], y[:600], device="cpu", memory_budget=16 << 20)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = peak()
mnmt.mining.mine(x, y, device="cpu", memory_budget=32 << 20)
print(peak() - before)
"""
    result = run(sys.executable, "-c", program, cwd=TESTS, check=True)
    assert int(result.stdout) <= (32 << 20) + 25_500 * 200  # the second is each row's own, with the heap's slack


def clustered(rows):
    centres = torch.randn(40, 64)
    return (side + 2 * centres[torch.randint(40, (len(side),))] for side in embeddings(rows, rows + 100, 64))


@pytest.mark.parametrize(
    "budget", [1 << 30, 780_000 if torch.cuda.is_available() else 620_000]
)  # the least for an index
def test_the_index_finds_nearly_all_and_its_cosines_are_exact(budget):
    x, y = clustered(2200)
    exact, found = two_way_top_k(x, y), two_way_top_k(x, y, approximate=Approximate(), memory_budget=budget)
    for true, near in zip(exact, found, strict=True):
        hit = true.index[:, :, None] == near.index[:, None, :]
        assert hit.sum() >= 0.98 * true.index.numel()
        assert (true.cosine[:, :, None] == near.cosine[:, None, :])[hit].all()


def test_an_index_that_proposes_too_few_still_gives_true_cosines():
    x, y = clustered(1024)
    settings = Approximate(lists=600, probes=1)
    near, _ = two_way_top_k(x, y, approximate=settings)
    real = near.index >= 0
    assert not real.all()
    torch.testing.assert_close(near.cosine[real], cosines(x, y).gather(1, near.index.clamp(min=0))[real].float())
    assert mine(x, y, approximate=settings).score.isfinite().all()


def grid_rows(count, step):
    """Distinct rows of small whole numbers, the same on any machine."""
    return (torch.arange(1, count + 1)[:, None] * (step * torch.arange(1, 9) ** 3 + 1) % 2003 - 1001).float()


TINY_INDEX = {"lists": 4, "code_bytes": 8}


def test_an_index_is_kept_for_other_probes_and_another_other_side(built, tmp_path):
    def search(y, resume, probes=1):
        settings = Approximate(probes=probes, **TINY_INDEX)
        return two_way_top_k(grid_rows(1024, 3), y, approximate=settings, resume=resume, device="cpu")

    search(grid_rows(1030, 5), tmp_path)
    from_kept = search(grid_rows(1030, 7), tmp_path, probes=3)
    assert built == [1024, 1030, 1030]
    assert same(from_kept, search(grid_rows(1030, 7), None, probes=3))
    assert same(search(grid_rows(1030, 7), tmp_path), search(grid_rows(1030, 7), None))  # not those of three probes

    for path in tmp_path.glob("*.faiss"):
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(MnmtError, match=r"\.v1\.faiss is damaged"):
        search(grid_rows(1030, 7), tmp_path, probes=2)


def test_index_v1_is_searched(built, tmp_path):
    rows = grid_rows(1024, 3)
    folder = shutil.copytree(V1 / "index", tmp_path / "index")
    found, _ = two_way_top_k(rows, rows, 1, approximate=Approximate(**TINY_INDEX), resume=folder, device="cpu")
    assert built == []
    assert found.index[:, 0].equal(torch.arange(1024))


def test_a_small_side_is_searched_exactly():
    x, y = embeddings(30, 2000, 16)
    assert as_dict(mine(x, y, approximate=Approximate(probes=1))) == as_dict(mine(x, y))
