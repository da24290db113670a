"""The packed Transformer and its objectives, against torch's own padded Transformer and the textbook loss."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from mnmt.data.vocabulary import EOS
from mnmt.model import transformer
from mnmt.model.folder import Model
from mnmt.model.linear import linear
from mnmt.model.transformer import Backends, ModelSettings, Transformer
from mnmt.support.devices import to_device
from mnmt.training.batch import BatchText
from mnmt.training.chosen import Methods
from mnmt.training.examples import Example
from mnmt.training.forward import forward, output_layer
from mnmt.training.shapes import Shape
from mnmt.training.stage import Stage
from mnmt_kernels import backends
from mnmt_kernels.add_norm.op import add_norm
from oracle import assert_near, textbook

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EXAMPLES = [(3, [9, 8, 7, 6], [5]), (4, [10], [11, 12, 13, 14, 15, 16]), (3, [17, 18], [19, 20])]


def make_network(norm, dropout=0.0):
    settings = ModelSettings(width=16, heads=2, ffn=24, encoder_layers=2, decoder_layers=2, norm=norm, dropout=dropout)
    network = Transformer(settings, vocab_size=30, max_length=10)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)  # biases and norms too
    return network.to(DEVICE)


@pytest.fixture(params=["kernels", "plain"])
def route(request):
    """mnmt's kernels on packed sentences, or torch's on padded ones."""
    name = backends.native(DEVICE) if request.param == "kernels" else "torch"
    is_v100 = DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    return Backends(add_norm=name, attention="torch" if is_v100 else name)


def run_batch(network, stage, route, filler=0):
    """The objective's result on EXAMPLES, with that many spare rows in each pass, and spare sentences and slots."""
    network.backends = route
    examples = [Example(0, tag, np.array(x, np.uint16), np.array(y, np.uint16)) for tag, x, y in EXAMPLES]
    passes = BatchText(examples, Methods(stage).translating, "target")
    least = passes.least_shape(0 if route.attention == "torch" else 99)
    rows = (tuple(count + filler for count in side) for side in least[:2])
    shape = Shape(*rows, *(size + filler if size else 0 for size in least[2:]))
    batch = to_device(passes.batch(shape, normalizer=1, dropout=np.random.default_rng(0)), DEVICE)
    assert batch.tokens == 12
    return forward(network, output_layer(network.embedding.weight, None, stage), batch)


def gradient(loss, network):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, network.parameters())])


def plain_logits(network, source, y):
    """One sentence through torch's layers, run in float64 on our parameters."""
    pre = network.settings.norm == "pre"

    def embed(tokens):
        return 4 * network.embedding.weight[tokens].double() + network.encoder_input.positions[: len(tokens)]

    def call(kind, layer, *inputs, **options):
        parts = {"self_attn.in_proj_": [layer.attention.qkv], "self_attn.out_proj.": [layer.attention.out]}
        parts |= {"linear1.": [layer.ffn.up], "linear2.": [layer.ffn.out]}
        if hasattr(layer, "cross"):
            parts |= {
                "multihead_attn.in_proj_": [layer.cross.q, layer.cross.kv],
                "multihead_attn.out_proj.": [layer.cross.out],
            }
        parts |= {f"norm{i}.": [block.norm] for i, block in enumerate(layer.children(), 1)}
        weights = {
            prefix + name: torch.cat([getattr(part, name) for part in modules]).double()
            for prefix, modules in parts.items()
            for name in ("weight", "bias")
        }
        return torch.func.functional_call(kind(16, 2, 24, 0.0, norm_first=pre), weights, inputs, options, strict=True)

    def finish(norm, x):
        return nn.functional.layer_norm(x, [16], norm.weight.double(), norm.bias.double()) if pre else x

    memory, x = embed(source), embed([EOS, *y])
    for layer in network.encoder:
        memory = call(nn.TransformerEncoderLayer, layer, memory)
    memory = finish(network.encoder_norm, memory)
    mask = nn.Transformer.generate_square_subsequent_mask(len(x), DEVICE, torch.float64)
    for layer in network.decoder:
        x = call(nn.TransformerDecoderLayer, layer, x, memory, tgt_mask=mask)
    return finish(network.decoder_norm, x) @ network.embedding.weight.double().T


@pytest.mark.parametrize("filler", [0, 5])
@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize(
    ("settings", "ce_weights", "kl_weights"),
    [
        ({}, (1, 0), (0, 0)),
        ({"objective": "crossconst"}, (1, 0), (0.25, 0)),
        ({"objective": "crossconst", "alpha": 2, "stop_gradient": True}, (1, 0), (2, 0)),
        ({"objective": "rdrop"}, (1, 1), (2.5, 2.5)),
    ],
    ids=str,
)
def test_loss_and_gradients(route, filler, norm, settings, ce_weights, kl_weights):
    network, stage = make_network(norm), Stage(**settings)
    loss = run_batch(network, stage, route, filler).loss / 7

    a = torch.cat([plain_logits(network, [tag, *x, EOS], y) for tag, x, y in EXAMPLES])
    b = (
        a
        if stage.objective == "rdrop"
        else torch.cat([plain_logits(network, [tag, *y, EOS], y) for tag, _, y in EXAMPLES])
    )
    target = torch.tensor([token for *_, y in EXAMPLES for token in (*y, EOS)], device=DEVICE)
    wanted = textbook(
        a, b.detach() if stage.stop_gradient else b, target, ce_weights=ce_weights, kl_weights=kl_weights,
        label_smoothing=0.1, smoothing="fairseq", normalizer=7,
    )  # fmt: skip
    assert_near(loss, wanted, 3e-6)
    assert_near(gradient(loss, network), gradient(wanted, network), 1e-5)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_with_dropout_neither_filler_nor_the_route_changes_a_loss_or_a_gradient(route, norm):
    network, stage = make_network(norm, dropout=0.3), Stage(objective="crossconst")
    bare, filled = run_batch(network, stage, Backends("torch", "torch")), run_batch(network, stage, route, filler=70)
    assert_near(filled.loss, bare.loss, 3e-6)
    assert_near(gradient(filled.loss, network), gradient(bare.loss, network), 1e-5)
    assert_near(*(torch.stack(list(each.figures.values())) for each in (filled, bare)), 3e-6)


def test_filler_gets_a_gradient_of_exactly_zero(route):
    network, found = make_network("post", dropout=0.3), []
    network.embedding.register_forward_hook(lambda _, inputs, rows: found.append((inputs[0] == 0, rows)))
    loss = run_batch(network, Stage(objective="rdrop"), route, filler=5).loss
    for is_filler, rows in found:
        (of_rows,) = torch.autograd.grad(loss, rows, retain_graph=True)
        assert torch.equal((of_rows == 0).all(1), is_filler)
        assert is_filler.sum() == 10


def test_the_two_passes_have_their_own_dropout_and_no_padding_is_projected(route):
    network, rows = make_network("pre", dropout=0.3), set()
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.register_forward_pre_hook(lambda _, inputs: rows.add(inputs[0].shape[:-1]))
    assert run_batch(network, Stage(objective="rdrop"), route).figures["kl"] > 0.1
    assert rows == {(2 * 13,), (2 * 12,)}


def test_each_join_of_a_stack_has_its_own_dropout(monkeypatch):
    sites = []

    def record(inputs, dropout, *others, **options):
        sites.append(dropout.site)
        return add_norm(inputs, dropout, *others, **options)

    monkeypatch.setattr(transformer, "add_norm", record)
    run_batch(make_network("pre", dropout=0.3), Stage(), Backends("torch", "torch"))
    assert sites == [*range(1 + 2 * 2), *range(1 + 2 * 3)]  # the embeddings, and then each block of two layers


def test_the_sinusoids_which_no_model_stores():
    angles = torch.tensor([[0, 0], [1, 0.01], [2, 0.02]])
    torch.testing.assert_close(transformer.sinusoids(3, 4), torch.cat([angles.sin(), angles.cos()], 1))


def test_loading_a_model_leaves_the_random_numbers_alone():
    before = torch.get_rng_state()
    Model.load(Path(__file__).parents[1] / "fixtures/v1/run/only")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("rows", [1, 70, 300])
@pytest.mark.parametrize("with_bias", [False, True])
def test_products_large_enough_for_onednn_keep_their_precision(rows, with_bias):
    x, weight, bias = torch.randn(rows, 258)[:, 1:], nn.Parameter(torch.randn(1001, 257)), torch.randn(1001)
    wanted = x.double() @ weight.double().T + bias * with_bias
    bias = bias if with_bias else None
    with torch.inference_mode():
        assert_near(linear(x, weight, bias), wanted, 1e-6)
        assert_near(
            linear(x, weight / 16, bias, "gelu"), nn.functional.gelu(linear(x, weight / 16, bias).double()), 1e-6
        )
        assert_near(linear(x, weight, bias, "relu"), wanted.relu(), 1e-6)
        with torch.autocast("cpu", torch.bfloat16):
            assert linear(x, weight, bias).dtype == torch.bfloat16
    linear(x, weight, bias).sum().backward()
    assert_near(weight.grad, x.double().sum(0).expand_as(weight), 1e-6)
