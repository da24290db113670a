"""Muon against its definition by the SVD, and the first weights that go with it."""

import copy
import itertools

import pytest
import torch

from mnmt.model.transformer import ModelSettings, Transformer
from mnmt.support.world import World
from mnmt.training import muon, shares
from mnmt.training.stage import Stage
from mnmt.training.stage_folder import StageFolder
from mnmt.training.update import Updater
from oracle import assert_near
from tiny import log, train

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ALONE = World(torch.device("cpu"))
STAGE = Stage(optimizer="muon", learning_rate=0.1, warmup=0, schedule="constant", clip=5, weight_decay=0.1)


def network_of(width=16):
    torch.manual_seed(0)
    settings = ModelSettings(width=width, heads=2, ffn=24, encoder_layers=2, decoder_layers=1)
    return Transformer(settings, vocab_size=30, max_length=10)


def updater_of(network, dtype, frozen=()):
    return Updater(network, STAGE.model_copy(update={"freeze": frozen}), dtype)


def by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for a, b, c in muon._QUINTICS:
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(48, 48), (96, 32), (32, 96)], ids=str)
def test_singular_values_come_near_one_at_any_scale(dtype, shape):
    """float16 could hold neither the smallest of these matrices nor the largest."""
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(0, -1.6, min(shape)) @ right
    found = muon.orthogonalised(torch.stack([matrix * 1e-9, matrix, matrix * 1e9]), dtype, epsilon=1e-20)
    for each in found.float():
        along = (left.T @ each @ right.T).diagonal()
        assert 0.8 < along.min() <= along.max() < 1.2
        assert torch.linalg.matrix_norm(each, 2) < 1.2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_direction_alone_does_not_run_away_and_zeros_stay(dtype):
    """A singular value of exactly 1 is where rounding could take the iteration out of its range."""
    torch.manual_seed(0)
    matrices = torch.randn(64, 40, 1) * torch.randn(64, 1, 24)
    matrices[0] = 0
    found = muon.orthogonalised(matrices, dtype, epsilon=1e-8).float()
    assert not found[0].any()
    assert torch.linalg.matrix_norm(found, 2).max() < 1.2


@pytest.mark.parametrize("width", [16, 6])
@pytest.mark.parametrize("bucket", [2**23, 1])
def test_matrices_get_muons_step_and_the_rest_adams(monkeypatch, width, bucket):
    monkeypatch.setattr(shares, "_BUCKET", bucket)
    network = network_of(width)
    twin = dict(copy.deepcopy(network).named_parameters())
    ours = updater_of(network, torch.float32)
    momenta = {name: torch.zeros_like(x) for name, x in twin.items() if x.ndim == 2 and "embedding" not in name}
    adam = torch.optim.AdamW([x for name, x in twin.items() if name not in momenta], 0.1, STAGE.betas, weight_decay=0.1)
    for size in (0.01, 1, 0.03):
        for name, view in ours.weights.named(ours.weights.gradient).items():
            twin[name].grad = view.normal_(std=size).clone()
        ours.step(ALONE)
        torch.nn.utils.clip_grad_norm_(twin.values(), 5)
        adam.step()
        for name, momentum in momenta.items():
            gradient = twin[name].grad
            ahead = 0.1 * gradient + 0.9 * momentum.mul_(0.9).add_(0.1 * gradient)
            parts = [ahead] if "ffn" in name else ahead.split(width)  # queries, keys and values apart
            step = torch.cat([by_svd(part) * 0.2 * max(part.shape) ** 0.5 for part in parts])
            twin[name].data.mul_(1 - 0.1 * 0.1).sub_(0.1 * step)
    for name, parameter in network.named_parameters():
        assert_near(parameter, twin[name], 1e-4)


def test_in_float16_an_overflow_leaves_no_trace_and_the_scale_does_not_matter():
    def after(*sizes):
        network = network_of()
        updater = updater_of(network, torch.float16)
        optimizer = updater.optimizer
        for size in sizes:
            torch.manual_seed(1)
            optimizer.weights.gradient.copy_(optimizer.weights.values * size * optimizer.loss_scale.value)
            updater.step(ALONE)
        assert optimizer.read().updates == 2
        moments = [*optimizer.muon.momenta, *itertools.chain(*optimizer.adam.moments.values())]
        return [optimizer.weights.values, optimizer.weights.rounded, *moments]

    for plain, interrupted in zip(after(1e-3, 1e-6), after(1e-3, torch.inf, torch.nan, 1e-6), strict=True):
        assert torch.equal(plain, interrupted)


def test_a_matrix_has_one_moment_and_a_frozen_one_none():
    kinds = {}
    for key in itertools.chain(*updater_of(network_of(), torch.bfloat16, ["encoder"]).optimizer.views().values()):
        kind, _, name = key.partition(".")
        kinds.setdefault(name, set()).add(kind)
    assert kinds["decoder.0.cross.kv.weight"] == {"momentum"}
    assert kinds["embedding.weight"] == kinds["decoder.0.cross.kv.bias"] == {"exp_avg", "exp_avg_sq"}
    assert not any(name.startswith("encoder") for name in kinds)


def test_a_stage_can_change_its_optimizer(corpus, tmp_path):
    for updates, optimizer in [(10, "torch"), (20, "muon"), (30, "torch")]:
        settings = [f"training.updates={updates}", f"training.optimizer={optimizer}", "training.validate_every=99"]
        train(corpus, tmp_path, *settings, "training.log_every=10", stages=["first"], allow_changes=True)
        has_momentum = any(name.startswith("momentum.") for name in StageFolder(tmp_path / "first").tensors())
        assert has_momentum == (optimizer == "muon")
    losses = [line["loss"] for line in log(tmp_path / "first")]
    assert losses == sorted(losses, reverse=True)


def test_the_first_weights_copy_unless_the_recipe_says_otherwise(corpus, tmp_path):
    still = ["training.updates=1", "training.learning_rate=1e-12"]
    for kind, copies in [("copying", True), ("xavier", False)]:
        train(corpus, tmp_path / kind, *still, f"first_weights={kind}", stages=["first"])
        weights = StageFolder(tmp_path / kind / "first").tensors()
        keys, values = weights["weight.decoder.1.cross.kv.weight"].chunk(2)
        through = weights["weight.decoder.1.cross.out.weight"] @ values
        assert torch.allclose(through, 2 * torch.eye(16), atol=1e-6) == copies
        assert torch.allclose(keys, weights["weight.decoder.1.cross.q.weight"], atol=1e-6) == copies
