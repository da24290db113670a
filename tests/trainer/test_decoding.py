"""Beam search against searches that keep no cache, and translation from text to text."""

import itertools
import math

import pytest
import sentencepiece
import torch

import mnmt
from mnmt import MnmtError, Translator
from mnmt.data.text import read_lines
from mnmt.data.vocabulary import EOS
from mnmt.decoding.search import Decoder, beam_search
from mnmt.devices import autocast, choose_dtype
from mnmt.model.export import export
from mnmt.model.folder import Model, average
from mnmt.model.packing import Packed
from mnmt.model.transformer import ModelSettings, Transformer
from oracle import assert_near
from tiny import make_recipe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SOURCES, BANNED = [[3, 4, 5, EOS], [4, EOS], [5, 5, 3, 4, 3, EOS]], [0, 1]


def random_network(vocab_size, seed):
    torch.manual_seed(seed)
    settings = ModelSettings(width=16, heads=2, ffn=16, encoder_layers=1, decoder_layers=2)
    network = Transformer(settings, vocab_size, max_length=12).eval().requires_grad_(False)
    network.embedding.weight *= 0.6
    network.decoder_norm.weight.normal_()  # or tied embeddings would only repeat the last token
    return network.to(DEVICE)


def log_probabilities(network, source, prefix):
    logits = network(Packed.of([source], DEVICE), Packed.of([[EOS, *prefix]], DEVICE)) @ network.embedding.weight.T
    logits[:, BANNED] = -math.inf
    return logits.log_softmax(1).tolist()


def plain_beam_search(network, source, limit, beam, penalty):
    live, ended = [(0.0, [])], []
    for step in range(limit + 1):
        candidates = [
            (score + value, [*prefix, token])
            for score, prefix in live
            for token, value in enumerate(log_probabilities(network, source, prefix)[-1])
            if value > -math.inf and (token != EOS or step > 0) and (token == EOS or step < limit)
        ]
        candidates.sort(reverse=True)
        ended += [
            (score / len(tokens) ** penalty, tokens[:-1]) for score, tokens in candidates[:beam] if tokens[-1] == EOS
        ]
        live = [candidate for candidate in candidates if candidate[1][-1] != EOS][:beam]
        if not live or (len(ended) >= beam and max(ended)[0] >= live[0][0] / (step + 1) ** penalty):
            break
    return max(ended)[1]


@pytest.mark.usefixtures("_either_attention")
@pytest.mark.parametrize(("beam", "penalty"), [(1, 1.0), (2, 0.0), (3, 0.6), (5, 1.0), (12, 2.0)])
@pytest.mark.parametrize("seed", range(3))
def test_equals_a_plain_beam_search(seed, beam, penalty):
    network, limits = random_network(9, seed), [7, 3, 9]
    wanted = [plain_beam_search(network, x, limit, beam, penalty) for x, limit in zip(SOURCES, limits, strict=True)]
    assert beam_search(network, SOURCES, limits, BANNED, beam, penalty) == wanted


@pytest.mark.parametrize("penalty", [0.0, 1.0, 3.0])
def test_a_wide_beam_finds_the_best_of_all_sentences(penalty):
    network = random_network(6, 0)

    def score(source, y):
        rows = log_probabilities(network, source, y)
        return sum(row[token] for row, token in zip(rows, [*y, EOS], strict=True)) / (len(y) + 1) ** penalty

    everything = [list(y) for length in (1, 2, 3) for y in itertools.product([3, 4, 5], repeat=length)]
    wanted = [max(everything, key=lambda y: score(source, y)) for source in SOURCES]
    assert beam_search(network, SOURCES, [3] * 3, BANNED, 40, penalty) == wanted


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained / "first")


@pytest.fixture(scope="module")
def lines(corpus):
    return list(read_lines(corpus / "test.en"))


def test_neighbours_and_batch_size_change_nothing(translator, lines):
    together = translator.translate(lines, to="de")
    assert len(set(together)) > 3
    assert all(line.startswith("Der") for line in together)
    assert translator.translate(lines, to="de", batch_tokens=1) == together
    assert translator.translate([*lines[::-1], "a " * 30], to="de", batch_tokens=70)[-2::-1] == together


def test_blank_and_over_long_lines(translator, lines):
    with pytest.warns(UserWarning, match="line 4 has 60 pieces; only the first 40"):
        output = translator.translate(iter(["", lines[0], " \t", "the " * 60]), to="fr")
    assert output == ["", *translator.translate(lines[:1], to="fr"), "", *translator.translate(["the " * 40], to="fr")]


def test_pivot(translator, corpus):
    german = list(read_lines(corpus / "test.de"))
    assert translator.translate(german, to="fr", pivot="en") == translator.translate(
        translator.translate(german, to="en"), to="fr"
    )


def test_mistakes(translator, trained):
    with pytest.raises(MnmtError, match="unknown language 'xx'; this model has de, en, fr"):
        translator.translate([], to="xx")
    with pytest.raises(MnmtError, match=r"beam: .*\(got 1000\)"):
        translator.translate([], to="de", beam=1000)
    with pytest.raises(TypeError, match="list of strings"):
        translator.translate("The dog.", to="de")
    with pytest.raises(MnmtError, match=r"is not a model.*first or .*second"):
        Translator.load(trained)
    with pytest.raises(MnmtError, match="cannot use device 'gpu'"):
        Translator.load(trained / "first", device="gpu")


@pytest.mark.usefixtures("_either_attention")
@pytest.mark.parametrize("precision", ["fp16", "auto"])
def test_half_precision_follows_float32(trained, lines, precision):
    """By the logits along one path, since so small a model has near-ties that any rounding would turn."""
    model, dtype = Model.load(trained / "first"), choose_dtype(precision, DEVICE)
    source = Packed.of([[model.vocabulary.tag("de"), *x, EOS] for x in model.vocabulary.encode(lines)], DEVICE)
    tokens, beams = torch.full((len(lines),), EOS, device=DEVICE), torch.arange(len(lines), device=DEVICE)
    with torch.no_grad():
        exact = Decoder(model.network.to(DEVICE), source)
        with autocast(DEVICE, dtype):
            rounded = Decoder(model.network, source)
        for _ in range(5):
            wanted = exact.logits(tokens)
            with autocast(DEVICE, dtype):
                assert_near(rounded.logits(tokens), wanted, 2 * torch.finfo(dtype).eps)
            tokens = wanted.argmax(1)
            for decoder in (exact, rounded):
                decoder.cache.keep(beams, None)
    output = Translator.load(trained / "first", precision=precision).translate(lines, to="de")
    assert all(line.startswith("Der") for line in output)


def test_average(trained, tmp_path, corpus):
    folders = sorted((trained / "first" / "snapshots").iterdir())
    average(folders, tmp_path / "mean")
    first, second, mean = (Model.load(folder).network.state_dict() for folder in (*folders, tmp_path / "mean"))
    torch.testing.assert_close(mean, {name: (first[name] + second[name]) / 2 for name in first})
    with pytest.raises(MnmtError, match="not an empty folder"):
        average(folders, tmp_path / "mean")
    mnmt.train(make_recipe(corpus, "training.updates=1"), tmp_path / "other", stages=["first"])
    with pytest.raises(MnmtError, match=r"cannot average .* width: 32 → 16"):
        average([folders[0], tmp_path / "other" / "first"], tmp_path / "mixed")


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_ctranslate2_gives_our_greedy_output(corpus, trained, tmp_path, lines, norm):
    ctranslate2 = pytest.importorskip("ctranslate2")
    folder = trained / "first"
    if norm == "post":
        settings = ["model.norm=post", "training.updates=100", "training.validate_every=100", "training.save_every=100"]
        mnmt.train(make_recipe(corpus, *settings), tmp_path / "run", stages=["first"])
        folder = tmp_path / "run" / "first"
    export(folder, tmp_path / "exported")
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "exported" / "vocabulary.model"))
    sources = [["<de>", *pieces.encode(line, out_type=str)] for line in lines]
    results = ctranslate2.Translator(str(tmp_path / "exported")).translate_batch(sources, beam_size=1)
    ours = Translator.load(folder).translate(lines, to="de", beam=1)
    assert len(set(ours)) > 1
    limits = [min(3 * (len(source) - 1) + 10, 40) for source in sources]  # so small a model may never stop
    theirs = [pieces.decode(result.hypotheses[0][:n]) for result, n in zip(results, limits, strict=True)]
    assert [line.split() for line in theirs] == [line.split() for line in ours]
