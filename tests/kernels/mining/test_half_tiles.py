"""What is particular to the GPU's search through float16 tiles. test_search.py has what all backends share."""

import contextlib
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from margins import KINDS, embeddings, same
from mnmt.mining import two_way_top_k
from mnmt_kernels.mining import backends, cpu, gpu_card, halves, reference
from mnmt_kernels.mining.check import check_mining

CPU = torch.device("cpu")
on_cuda = pytest.mark.parametrize("miner", ["emulated-cuda", "gpu"], indirect=True)


@pytest.fixture
def cuda(miner, round_tiles, monkeypatch):
    """The kernels, and a search by them in small float16 tiles."""
    kernels = backends.choose(torch.empty(0, device=miner["device"]).device)
    round_tiles(True)
    monkeypatch.setattr(kernels.gpu_card, "cached_tile", lambda device: gpu_card.Shape(rows=40, columns=64))
    return types.SimpleNamespace(kernels=kernels, search=lambda x, y: two_way_top_k(x, y, **miner))


@contextlib.contextmanager
def watching(owner, name):
    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as watched:
        yield watched


def on_cpu(x, y):
    with mock.patch.object(backends, "choose", return_value=cpu):
        return two_way_top_k(x, y, device="cpu", progress=False)


@on_cuda
def test_each_tile_is_read_once_and_the_survivors_are_rescored_together(cuda):
    x, y = embeddings(120, 250, 64, "cone")  # 3 × 4 tiles
    extension = cuda.kernels.gpu_halves._cuda
    with (
        watching(extension, "shortlist_tile") as looks,
        watching(extension, "rescore") as rescores,
        watching(extension, "float_tile") as float_tiles,
    ):
        found = cuda.search(x, y)
    assert (looks.call_count, rescores.call_count, float_tiles.call_count) == (12, 1, 0)
    assert same(found, on_cpu(x, y))


@on_cuda
@pytest.mark.parametrize(("room", "overflows"), [(1, True), (3, True), (7, False)])
def test_a_full_shortlist_changes_no_bit(cuda, monkeypatch, room, overflows):
    x, y = embeddings(120, 250, 64)
    monkeypatch.setattr(cuda.kernels.gpu_halves, "_room_per_row", lambda k: room)
    extension = cuda.kernels.gpu_halves._cuda
    with watching(extension, "float_tile") as float_tiles, watching(extension, "rescore") as rescores:
        found = cuda.search(x, y)
    assert float_tiles.called == overflows
    assert rescores.call_count > 1
    assert same(found, on_cpu(x, y))


@on_cuda
def test_where_every_pair_ties_the_first_rows_win(cuda, monkeypatch):
    monkeypatch.setattr(cuda.kernels.gpu_halves, "_room_per_row", lambda k: 4 * k)
    x, y = (rows.expand(count, -1).contiguous() for rows, count in zip(embeddings(1, 1, 64), (90, 140), strict=True))
    with watching(cuda.kernels.gpu_halves._cuda, "float_tile") as float_tiles:
        found = cuda.search(x, y)
    assert float_tiles.called
    for neighbours in found:
        assert (neighbours.index == torch.arange(4)).all()


def excess_over_the_bound(x, y):
    """The most by which a float16 tile's error passes its bound."""
    centre = torch.zeros(x.shape[1])
    a, b = halves._round(x, centre), halves._round(y, centre)
    scale, _, a_norm, a_error = a.bounds.double().T[:, :, None]
    _, _, b_norm, b_error = b.bounds.double().T
    tile = (a.numbers.float() @ b.numbers.float().T).half()
    error = (tile.double() * scale**2 - x.double() @ y.double().T).abs()
    return (error - (a_error * b_norm + a_norm * b_error)).max()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "scales"])
def test_the_bound_covers_the_tile(kind):
    x, y = (F.normalize(rows) for rows in embeddings(100, 100, 64, kind))
    assert excess_over_the_bound(2 * x, 2 * y) <= 0  # a centred row is up to 2 long


def test_the_bound_needs_the_rounding_of_the_output(monkeypatch):
    x, y = (F.normalize(rows).half().float() for rows in embeddings(100, 100, 64))  # so the inputs lose nothing
    assert excess_over_the_bound(x, y) <= 0
    monkeypatch.setattr(halves, "_product_error", lambda dim: dim * 2.0**-22)
    assert excess_over_the_bound(x, y) > 0


def test_the_check_passes(emulated_cuda):
    with watching(emulated_cuda.gpu_halves._cuda, "rescore") as rescores:
        check_mining(emulated_cuda, CPU)
    assert rescores.called


def test_a_card_whose_products_pass_the_bound_mines_with_torch(emulated_cuda, monkeypatch):
    def in_bfloat16(x, y_transposed, out):
        out.copy_((x.float() @ y_transposed.float()).bfloat16())

    monkeypatch.setattr(emulated_cuda.gpu_card, "half_product", in_bfloat16)
    monkeypatch.setitem(sys.modules, backends._CUDA, emulated_cuda)
    obstacle = backends.cuda_obstacle
    monkeypatch.setattr(backends, "cuda_obstacle", lambda device: obstacle(CPU))
    with pytest.warns(RuntimeWarning, match="failed their check.*float16 tiles"):
        assert backends.choose.__wrapped__(torch.device("cuda", 0)) is reference


@pytest.mark.parametrize("name", ["allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"])
@pytest.mark.parametrize("allowed", [False, True])
def test_cublas_may_not_round_partial_sums_and_the_setting_returns(name, allowed):
    settings = torch.backends.cuda.matmul
    before = getattr(settings, name)
    setattr(settings, name, allowed)
    try:
        with gpu_card.rounding_once():
            assert not getattr(settings, name)
        assert getattr(settings, name) == allowed
    finally:
        setattr(settings, name, before)


def tile_of(monkeypatch, processors, cache):
    card = types.SimpleNamespace(multi_processor_count=processors, L2_cache_size=cache)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    return gpu_card.cached_tile(torch.device("cuda", 0))


@pytest.mark.parametrize(("processors", "cache"), [(108, 40 << 20), (132, 50 << 20)], ids=["A100", "H100"])
def test_a_tile_takes_up_to_half_of_a_large_cache(monkeypatch, processors, cache):
    rows, columns = tile_of(monkeypatch, processors, cache)
    assert cache / 4 < 2 * rows * columns <= cache / 2


def test_a_v100_gets_five_whole_waves_for_each_launch(monkeypatch):
    rows, columns = tile_of(monkeypatch, 80, 6 << 20)
    assert (rows // 128) * (columns // 128) == 5 * 80
