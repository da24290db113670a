"""Updates, embedding and beam search, beside a transformers model of the same size."""

import importlib.util
import itertools
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import peers
from measure import DEVICE, OURS, Contender
from mnmt.data.batching import Position, cut_by_tokens, training_batches
from mnmt.data.noise import NoiseSettings, add_noise
from mnmt.data.prepared import Stream
from mnmt.data.vocabulary import EOS, PAD, UNK
from mnmt.decoding.search import beam_search
from mnmt.devices import autocast, choose_device, choose_dtype
from mnmt.mining._encoders import pooled_states
from mnmt.model.export import specification
from mnmt.training.objective import Objective, make_batch
from mnmt.training.optimizer import Optimizer
from mnmt.training.recipe import Stage
from translation import ENCODER_SIZES, MAX_LENGTH, SIZES, make_models

TAG = 3


def make_batches(size, batch_tokens, count):
    """Random tokens, bucketed as in training. Lengths are log-normal, and a pair's two differ by about a fifth."""
    rng = np.random.default_rng(0)
    lengths = size.mean_length * np.exp(rng.normal(0, 0.3, (50_000, 1)) + rng.normal(0, 0.15, (50_000, 2)))
    offsets = np.concatenate([[0], lengths.clip(1, MAX_LENGTH).astype(np.int64).cumsum()])
    stream = Stream("x", "y", rng.integers(4, size.vocab, offsets[-1]), offsets, 0)
    batches = itertools.islice(training_batches([stream], batch_tokens, 1.0, 0, Position()), count)
    return [[(TAG, TAG, *stream.pair(i)) for i in selection.pairs] for _, selection in batches]


def padded(rows, fill=PAD):
    return pad_sequence([torch.from_numpy(np.concatenate(row)) for row in rows], True, fill).to(DEVICE)


@pytest.mark.parametrize("name", SIZES)
def test_training(race, shrink, name):
    size, device = SIZES[name], choose_device()
    small = size.settings.width < 512
    batch_tokens = shrink(4096 if DEVICE == "cuda" else 2048 if small else 1024)
    batches = make_batches(size, batch_tokens, 8 if small or DEVICE == "cuda" else 1)
    tokens = [sum(len(y) + 1 for *_, y in batch) for batch in batches]
    stage, dtype = Stage(objective="crossconst", alpha=peers.ALPHA, smoothing="torch"), choose_dtype("auto", device)
    network, model = make_models(size)
    objective, optimizers = Objective(network, stage), [Optimizer(each, stage, dtype) for each in (network, model)]

    def ours(batch, count):
        return objective(make_batch(batch, "crossconst", "target", device), count)[0]

    def theirs(batch, _):
        source = padded([([TAG], x, [EOS]) for *_, x, _ in batch] + [([TAG], y, [EOS]) for *_, y in batch])
        previous, target = (
            padded([([EOS], y) for *_, y in batch] * 2),
            padded([(y, [EOS]) for *_, y in batch], peers.IGNORE),
        )
        logits = model(source, source != PAD, previous, use_cache=False).logits
        return peers.textbook(*logits.flatten(0, 1).chunk(2), target.flatten())

    def updates(loss_of, optimizer):
        def run():
            for batch, count in zip(batches, tokens, strict=True):
                with autocast(device, dtype):
                    loss = loss_of(batch, count)
                optimizer.backward(loss)
                optimizer.step(1)

        return Contender(run)

    contenders = {OURS: updates(ours, optimizers[0]), "transformers": updates(theirs, optimizers[1])}
    case = f"{name}, {str(dtype)[6:]}, {len(batches)} × {batch_tokens} tokens"
    race("CrossConST updates", case, contenders, tokens=sum(tokens))


def test_noise(race, shrink):
    """The smallest model, whose update hides the least."""
    size, device, rng = SIZES["Multi30k size"], choose_device(), np.random.default_rng(0)
    batches, dtype = make_batches(size, shrink(2048), 8), choose_dtype("auto", device)
    vocabulary = types.SimpleNamespace(mask=UNK, starts_word=rng.random(size.vocab) < 0.7)
    objective = Objective(make_models(size)[0], Stage())
    optimizer = Optimizer(objective.network, objective.stage, dtype)

    def noised():
        rng = np.random.default_rng(1)  # the same shapes each time, as the peer has: oneDNN compiles each new one
        for batch in batches:
            clean = [y for *_, y in batch]
            pairs = zip(add_noise(clean, NoiseSettings(), vocabulary, rng), clean, strict=True)
            yield [(TAG, TAG, x, y) for x, y in pairs]

    def updates(examples):
        for batch in examples:
            with autocast(device, dtype):
                loss = objective(make_batch(batch, "ce", "target", device), 2048)[0]
            optimizer.backward(loss)
            optimizer.step(1)

    ready = list(noised())
    contenders = {
        OURS: Contender(lambda: updates(noised())),
        "noised beforehand": Contender(lambda: updates(ready)),
        "the noise alone": Contender(lambda: list(noised())),
    }
    race("Denoising updates", f"Multi30k size, {str(dtype)[6:]}, 8 × {shrink(2048)} tokens", contenders)


@pytest.mark.parametrize("name", SIZES)
def test_decoding(race, shrink, name, tmp_path):
    """The weights are random, so `</s>` is ruled out and both decode the same number of steps."""
    size = SIZES[name]
    sentences, steps = shrink(128 if DEVICE == "cuda" else 100 if size.settings.width < 512 else 32), size.mean_length
    network, model = (each.eval() for each in make_models(size))
    sources = [[TAG, *np.random.default_rng(i).integers(4, size.vocab, steps), EOS] for i in range(sentences)]
    source = torch.tensor(sources, device=DEVICE)

    def theirs():
        with torch.inference_mode():
            return model.generate(
                source, attention_mask=source != PAD, num_beams=5, min_new_tokens=steps, max_new_tokens=steps
            )

    ours = Contender(lambda: beam_search(network, sources, [steps - 1] * sentences, [EOS], 5, 1.0))
    contenders = {OURS: ours, "transformers": Contender(theirs)}
    if importlib.util.find_spec("ctranslate2"):
        contenders["CTranslate2"] = ctranslate2_decoder(network, sources, steps, tmp_path)
    case = f"{name}, float32, {sentences} sentences of {steps} tokens"
    race("Beam-5 decoding", case, contenders, tokens=sentences * steps)


def ctranslate2_decoder(network, sources, steps, folder):
    import ctranslate2

    pieces = ["<pad>", "<unk>", "</s>", *map(str, range(3, network.embedding.num_embeddings))]
    spec = specification(network, pieces, [PAD])
    spec.optimize()
    spec.save(str(folder))
    translator = ctranslate2.Translator(
        str(folder), DEVICE, compute_type="float32", intra_threads=torch.get_num_threads()
    )
    batch = [[pieces[token] for token in source[:-1]] for source in sources]
    return Contender(
        lambda: translator.translate_batch(batch, beam_size=5, min_decoding_length=steps, max_decoding_length=steps)
    )


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("name", ENCODER_SIZES)
def test_embedding(race, shrink, name, precision):
    size, device, rng = ENCODER_SIZES[name], choose_device(), np.random.default_rng(0)
    count, dtype = (
        shrink(4096 if DEVICE == "cuda" or size.settings.width < 512 else 128),
        choose_dtype(precision, device),
    )
    lengths = (size.mean_length * np.exp(rng.normal(0, 0.4, count))).clip(3, MAX_LENGTH).astype(np.int64)
    sources = [rng.integers(4, size.vocab, length) for length in lengths]
    network, model = (each.eval() for each in make_models(size))
    encoder, order = model.get_encoder(), lengths.argsort()

    @torch.inference_mode()
    def theirs(batches):
        for batch in batches:
            source = padded([(sources[i],) for i in batch])
            with autocast(device, dtype):
                states = encoder(source, source != PAD).last_hidden_state.float()
            mask = (source != PAD)[..., None]
            ((states * mask).sum(1) / mask.sum(1)).cpu()

    batch_tokens = 32_768 if DEVICE == "cuda" else 1024
    by_length = [order[run] for run in cut_by_tokens(lengths[order], batch_tokens)]
    contenders = {
        OURS: Contender(lambda: pooled_states(network, sources, dtype, "mean")),
        "transformers, sorted by length": Contender(lambda: theirs(by_length)),
        "transformers, in file order": Contender(lambda: theirs(np.array_split(np.arange(count), len(by_length)))),
    }
    race("Embedding", f"{name}, {str(dtype)[6:]}, {count} sentences", contenders)
