"""Whole exact mining beside two flat searches; its growth; and the approximate search."""

import functools
import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from measure import DEVICE, OURS, Contender
from mnmt.mining import Approximate, mine, open_embeddings, two_way_top_k

K = 4
GROWTH_BUDGET = 256 << 20
ours = functools.partial(mine, k=K, device=DEVICE, progress=False)
needs_faiss = pytest.mark.skipif(not importlib.util.find_spec("faiss"), reason="faiss is not installed")


def random_sides(rows, dim):
    """A tenth of the rows have a noisy translation."""
    x, y = torch.randn(2, rows, dim, device=DEVICE)
    y[::10] += x[::10]
    return x, y


def read_sides(files):
    x, y = (torch.tensor(open_embeddings(path), dtype=torch.float32, device=DEVICE) for path in files.split(","))
    return x, y, f"{len(x):,} × {len(y):,} × {x.shape[1]}, {' and '.join(Path(p).stem for p in files.split(','))}"


def torch_search(queries, rows, k=K):
    step = (2**28 if DEVICE == "cuda" else 2**22) // len(rows) + 128
    found = [(block @ rows.T).topk(k) for block in queries.split(step)]
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])


def faiss_search():
    """None if there is no faiss for this device."""
    if not importlib.util.find_spec("faiss"):
        return None
    import faiss
    import faiss.contrib.torch_utils  # lets it take tensors

    options = {"k": K, "metric": faiss.METRIC_INNER_PRODUCT}
    if DEVICE == "cpu":
        return lambda queries, rows: faiss.knn(queries.numpy(), rows.numpy(), **options)
    return functools.partial(faiss.knn_gpu, faiss.StandardGpuResources(), **options) if faiss.get_num_gpus() else None


def bare_product(x, y, part):
    """Of tiles that are written and never read: int8 on a CPU, and float16 on a GPU."""
    dtype, size = (torch.int8, 1024) if DEVICE == "cpu" else (torch.float16, 8192)
    a, b = ((F.normalize(rows) * 127).to(dtype).split(size) for rows in (x[: len(x) // part], y))
    multiply = torch._int_mm if DEVICE == "cpu" else torch.mm
    # Every tile goes to the same memory, so that no time is spent on new pages.
    room = torch.empty(size * size, dtype=torch.int32 if DEVICE == "cpu" else dtype, device=DEVICE)

    def run():
        for rows in a:
            for columns in b:
                multiply(rows, columns.T, out=room[: len(rows) * len(columns)].view(len(rows), -1))

    return Contender(run, parts=part)


def check_against_float64(x, y, work):
    """The pair and score that each row proposes: every row of a side of up to 20,000, and 500 of a larger one."""
    forward, backward = (ours(x, y, retrieval=way, resume=work) for way in ("fwd", "bwd"))
    x, y = F.normalize(x.double()), F.normalize(y.double())
    for own, other, rows, chosen, scores in (
        (x, y, forward.src, forward.tgt, forward.score),
        (y, x, backward.tgt, backward.src, backward.score),
    ):
        assert len(rows) == len(own)
        sample = torch.randperm(len(rows))[: None if len(rows) <= 20_000 else 500]
        rows, chosen, scores = (each[sample].to(DEVICE) for each in (rows, chosen, scores))
        cosines, near = torch_search(own[rows], other, K + 1)
        needed, places = near[:, :K].unique(return_inverse=True)
        means = cosines[:, :K].mean(1, keepdim=True), torch_search(other[needed], own)[0].mean(1)[places]
        margins = cosines[:, :K] / ((means[0] + means[1]) / 2)
        got = margins.where(near[:, :K] == chosen[:, None], -torch.inf).amax(1)
        clear = cosines[:, K - 1] - cosines[:, K] > 1e-6  # otherwise either may be the k-th neighbour
        assert clear.float().mean() > 0.9
        assert torch.stack([got - margins.amax(1), got - scores]).abs()[:, clear].max() < 1e-5


def race_flat_searches(race, case, x, y, work):
    """The peers are not charged for the margins or the pairs."""
    check_against_float64(x, y, work)
    part = 10 if DEVICE == "cpu" and len(x) * len(y) > 1e9 else 1

    def both_ways(search):
        def run():
            return search(a[: len(a) // part], b), search(b[: len(b) // part], a)

        return Contender(run, parts=part)

    a, b = F.normalize(x), F.normalize(y)
    contenders = {OURS: Contender(lambda: ours(x, y)), "torch": both_ways(torch_search)}
    if search := faiss_search():
        contenders["faiss"] = both_ways(search)
    contenders[f"one {'int8' if DEVICE == 'cpu' else 'float16'} product"] = bare_product(x, y, part)
    race("Exact mining", case + (", peers from a tenth" if part > 1 else ""), contenders)


@pytest.mark.parametrize(("rows", "dim"), [(20_000, 512), (100_000, 768)])
def test_random(race, shrink, tmp_path, rows, dim):
    rows = shrink(rows)
    race_flat_searches(race, f"{rows:,} × {rows:,} × {dim}, random", *random_sides(rows, dim), tmp_path)


def test_real(race, tmp_path, embeddings):
    x, y, case = read_sides(embeddings)
    race_flat_searches(race, case, x, y, tmp_path)


@pytest.mark.parametrize("rows", [20_000, 200_000])
def test_growth(race, shrink, rows):
    x, y = random_sides(shrink(rows), 512)
    ours(x[:1000], y[:1000])
    contenders = {OURS: Contender(lambda: ours(x, y, memory_budget=GROWTH_BUDGET))}
    race.once("Ten times the rows", f"{len(x):,} × {len(y):,} × 512", contenders, sizes={"Budget": GROWTH_BUDGET})


@needs_faiss
@pytest.mark.parametrize("rows", [100_000, 400_000])
def test_crossover(race, shrink, rows):
    x, y = random_sides(shrink(rows), 512)
    contenders = {OURS: Contender(lambda: ours(x, y)), "approximate": approximate(x, y)}
    race.once("Exact and approximate", f"{len(x):,} × {len(y):,} × 512, random", contenders)


@needs_faiss
def test_recall(race, embeddings):
    x, y, case = read_sides(embeddings)
    exact, close = (two_way_top_k(x, y, K, device=DEVICE, approximate=each) for each in (None, Approximate()))
    # By cosine, since a duplicate is as good as the row that it repeats.
    found = torch.cat([near.cosine >= true.cosine[:, -1:] for true, near in zip(exact, close, strict=True)])
    wanted, got = (ours(x, y, threshold=1.06, approximate=each) for each in (None, Approximate()))
    pairs = torch.isin(wanted.src * len(y) + wanted.tgt, got.src * len(y) + got.tgt)
    notes = {"Neighbours found": f"{found.float().mean():.1%}", "Pairs over 1.06 found": f"{pairs.float().mean():.1%}"}
    contenders = {OURS: Contender(lambda: ours(x, y)), "approximate": approximate(x, y)}
    race.once("Exact and approximate", case, contenders, notes=notes)


def approximate(x, y):
    return Contender(lambda: ours(x, y, approximate=Approximate()))
