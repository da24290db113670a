"""Each method's value and gradient, against its formula written out for one sentence at a time, in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mnmt.data.vocabulary import EOS
from mnmt.methods import agreement, transport
from mnmt.model.transformer import Backends, ModelSettings, Transformer
from mnmt.support.devices import to_device
from mnmt.training.batch import BatchText
from mnmt.training.chosen import Methods, RecipeStage
from mnmt.training.examples import Example
from mnmt.training.forward import forward, output_layer
from mnmt.training.shapes import Shape
from mnmt.training.stage import Stage
from oracle import assert_near

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WIDTH, HEADS = 16, 2
PAIRS = [(3, [9, 8, 7, 6], [5, 21]), (4, [10, 22, 23], [11, 12, 13, 14, 15, 16]), (3, [17, 18], [19, 20])]
TRUE = [Example(0, tag, np.array(x), np.array(y), seed=i) for i, (tag, x, y) in enumerate(PAIRS)]
MEAN_LENGTH = 13 / 3  # of the targets, with </s>


class ByHand:
    """A pre-norm Transformer over a dictionary of float64 weights."""

    def __init__(self, weights, positions, dispos=0):
        self.weights, self.positions, self.dispos = weights, positions, dispos

    def constant(self):
        return ByHand({name: weight.detach() for name, weight in self.weights.items()}, self.positions)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        return F.layer_norm(x, [WIDTH], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def attention(self, name, x, memory=None, causal=False):
        x = self.norm(f"{name}.norm", x)
        if memory is None:
            parts = self.linear(f"{name}.qkv", x).chunk(3, 1)
        else:
            parts = self.linear(f"{name}.q", x), *self.linear(f"{name}.kv", memory).chunk(2, 1)
        q, k, v = (part.unflatten(1, (HEADS, -1)).transpose(0, 1) for part in parts)
        scores = q @ k.mT / (WIDTH / HEADS) ** 0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        return self.linear(f"{name}.out", (scores.softmax(2) @ v).transpose(0, 1).flatten(1))

    def ffn(self, name, x):
        return self.linear(f"{name}.out", self.linear(f"{name}.up", self.norm(f"{name}.norm", x)).relu())

    def embed(self, tokens):
        return WIDTH**0.5 * self.weights["embedding.weight"][list(map(int, tokens))] + self.positions[: len(tokens)]

    def encode(self, tag, sentence):
        x = self.embed([tag, *sentence, EOS])
        for i in range(2):
            attended = self.attention(f"encoder.{i}.attention", x)
            x = attended if self.dispos == i + 1 else x + attended
            x = x + self.ffn(f"encoder.{i}.ffn", x)
        return self.norm("encoder_norm", x)

    def log_p(self, memory, y):
        x = self.embed([EOS, *y])
        x = x + self.attention("decoder.0.attention", x, causal=True)
        x = x + self.attention("decoder.0.cross", x, memory)
        x = self.norm("decoder_norm", x + self.ffn("decoder.0.ffn", x))
        return (x @ self.weights["embedding.weight"].T + self.weights["output_bias"]).log_softmax(1)

    def source(self, e):
        return self.encode(e.target_tag, e.x)

    def target(self, e):
        return self.encode(e.target_tag, e.y)


def nll(log_p, y):
    return -log_p[range(len(y) + 1), [*y.tolist(), EOS]].sum()


def kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum()


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def ce(net):
    return sum(nll(net.log_p(net.source(e), e.y), e.y) for e in TRUE)


def crossconst(net):
    return sum(kl(net.log_p(net.source(e), e.y), net.log_p(net.target(e), e.y)) for e in TRUE)


def kl_softmax(net):
    decoder = net.constant()
    return sum(kl(decoder.log_p(net.source(e), e.y), decoder.log_p(net.target(e), e.y)) for e in TRUE)


def language_model(net):
    return sum(nll(net.log_p(net.encode(e.target_tag, []), e.y), e.y) for e in TRUE)


def alignment(net):
    return MEAN_LENGTH * sum(1 - cosine(net.source(e).amax(0), net.target(e).amax(0)) for e in TRUE)


def contrastive(net, temperature=0.1):
    total = 0
    for own, e in enumerate(TRUE):
        scores = torch.stack([cosine(net.source(e).mean(0), net.target(other).mean(0)) for other in TRUE])
        total = total - (scores / temperature).log_softmax(0)[own]
    return MEAN_LENGTH * total


def optimal_transport(net):
    def one_way(a, b):
        masses = (a.norm(dim=1) / a.norm(dim=1).sum()).detach()
        return masses @ (a[:, None] - b).norm(dim=2).amin(1)

    both = [(net.source(e), net.target(e).detach()) for e in TRUE]
    return MEAN_LENGTH * sum(one_way(x, y) + one_way(y, x) for x, y in both) / 2


def agreement_training(net):
    total = 0
    for e in TRUE:
        mix = agreement.mixed(e).y
        p, q = net.log_p(net.source(e), mix), net.log_p(net.target(e).detach(), mix)
        total = total + (kl(p, q) + kl(q, p)) / 2
    return total


MADE = [TRUE[0].with_source(np.array([24, 25, 26, 27, 28]), 0), TRUE[1], TRUE[2].with_target(np.array([29]), 4)]


SOURCES = [*MADE[:2], TRUE[2].with_source(np.array([29]), 0)]


def bridge(net, alpha):
    total = 0
    for true, made in zip(TRUE, SOURCES, strict=True):
        p, r = net.log_p(net.source(true), true.y), net.log_p(net.source(made), true.y)
        total = total + (nll(p, true.y) + nll(r, true.y)) / 2 + alpha * (kl(p, r) + kl(r, p)) / 2
    return total


def augmented(net, alpha):
    return ce(net) + alpha * sum(nll(net.log_p(net.source(e), e.y), e.y) for e in MADE)


# The weights are large, so that a mistake in a term is not lost beside the cross-entropy.
CASES = {
    "alignment": ({"terms": {"alignment": 30}}, lambda net: ce(net) + 30 * alignment(net)),
    "contrastive": (
        {"terms": {"contrastive": 5}, "contrastive_temperature": 0.2},
        lambda net: ce(net) + 5 * contrastive(net, 0.2),
    ),
    "transport": ({"terms": {"transport": 4}}, lambda net: ce(net) + 4 * optimal_transport(net)),
    "agreement": ({"terms": {"agreement": 90}}, lambda net: ce(net) + 90 * agreement_training(net)),
    "kl_softmax": ({"objective": "kl_softmax", "alpha": 90}, lambda net: ce(net) + 90 * kl_softmax(net)),
    "language_model": ({"objective": "language_model"}, language_model),
    "bridge": ({"objective": "bridge", "alpha": 9}, lambda net: bridge(net, 9)),
    "augmented": ({"objective": "augmented", "alpha": 0.7}, lambda net: augmented(net, 0.7)),
    "augmented_with_crossconst": (
        {"objective": "augmented", "alpha": 0.7, "augmented_crossconst": 90},
        lambda net: augmented(net, 0.7) + 90 * crossconst(net),
    ),
    "augmented_with_terms": (
        {"objective": "augmented", "alpha": 0.7, "terms": {"agreement": 40}},
        lambda net: augmented(net, 0.7) + 40 * agreement_training(net),
    ),
    "dispos": ({"dispos": 2}, ce),
    "together": (
        {"objective": "crossconst", "alpha": 9, "terms": {"contrastive": 2, "transport": 3, "agreement": 40}},
        lambda net: (
            ce(net)
            + 9 * crossconst(net)
            + 2 * contrastive(net)
            + 3 * optimal_transport(net)
            + 40 * agreement_training(net)
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name, monkeypatch):
    monkeypatch.setattr(transport, "_ROWS", 4)
    keys, formula = CASES[name]
    stage = RecipeStage(label_smoothing=0, **keys)
    sizes = {"width": WIDTH, "heads": HEADS, "ffn": 24, "encoder_layers": 2, "decoder_layers": 1}
    settings = ModelSettings(**sizes, dropout=0, output_bias=True, dispos=stage.dispos or 0)
    network = Transformer(settings, vocab_size=30, max_length=10).to(DEVICE)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    weights = {key: weight.detach().cpu().double().requires_grad_() for key, weight in network.named_parameters()}
    expected = formula(ByHand(weights, network.encoder_input.positions.cpu().double(), settings.dispos))
    expected_gradient = torch.cat([g.flatten() for g in torch.autograd.grad(expected, list(weights.values()))])

    examples = {"bridge": SOURCES, "augmented": MADE}.get(stage.objective, TRUE)
    passes = BatchText(examples, Methods(stage).translating, "target")
    output = output_layer(network.embedding.weight, network.output_bias, stage)
    # Packed and exact; packed with filler; padded with filler.
    for longest_unpadded, filler in [(99, 0), (99, 5), (0, 5)] if DEVICE.type == "cpu" else [(0, 5)]:
        network.backends = Backends("cpu", "cpu") if longest_unpadded else Backends("torch", "torch")
        least = passes.least_shape(longest_unpadded)
        rows = (tuple(count + filler if count else 0 for count in side) for side in least[:2])
        shape = Shape(*rows, *(size + filler if size else 0 for size in least[2:]))
        result = forward(network, output, to_device(passes.batch(shape, normalizer=1), DEVICE))
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(result.loss, network.parameters())])
        assert_near(result.loss.cpu(), expected, 1e-5)
        assert_near(gradient.cpu(), expected_gradient, 1e-5)
        assert set(result.figures) == set(passes.objective.figures)


def test_the_mix_takes_two_pieces_in_three_from_the_target():
    example = Example(0, 3, np.full(3000, 5), np.full(3100, 6), seed=1)
    mix = agreement.mixed(example).y
    assert len(mix) == 3000
    assert (mix == 6).mean() == pytest.approx(2 / 3, abs=0.03)
    assert not np.array_equal(mix, agreement.mixed(example._replace(seed=2)).y)


def test_terms_share_their_passes_with_the_objective():
    stage = Stage(objective="crossconst", terms={"contrastive": 1, "alignment": 1, "agreement": 0})
    assert list(Methods(stage).translating.passes) == ["translation", "copy"]
