"""CrossConST updates and beam search, beside a transformers model of the same size."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import peers
from measure import DEVICE, OURS, Contender
from mnmt.data.batching import Position, training_batches
from mnmt.data.prepared import Stream
from mnmt.data.vocabulary import EOS, PAD
from mnmt.decoding.search import beam_search
from mnmt.model.devices import autocast, choose_device, choose_dtype
from mnmt.training.objective import Objective, make_batch
from mnmt.training.optimizer import Optimizer
from mnmt.training.recipe import Stage
from translation import MAX_LENGTH, SIZES, make_models

TAG = 3


def make_batches(size, batch_tokens, count):
    """Random tokens, bucketed as in training. Lengths are log-normal, and a pair's two differ by about a fifth."""
    rng = np.random.default_rng(0)
    lengths = size.mean_length * np.exp(rng.normal(0, 0.3, (50_000, 1)) + rng.normal(0, 0.15, (50_000, 2)))
    offsets = np.concatenate([[0], lengths.clip(1, MAX_LENGTH).astype(np.int64).cumsum()])
    stream = Stream("x", "y", TAG, rng.integers(4, size.vocab, offsets[-1]), offsets, 0)
    batches = itertools.islice(training_batches([stream], batch_tokens, 1.0, 0, Position()), count)
    return [[(TAG, *stream.pair(i)) for i in selection.pairs] for _, selection in batches]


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
        return objective(make_batch(batch, "crossconst", device), count)[0]

    def theirs(batch, _):
        source = padded([([TAG], x, [EOS]) for _, x, _ in batch] + [([TAG], y, [EOS]) for *_, y in batch])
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


@pytest.mark.parametrize("name", SIZES)
def test_decoding(race, shrink, name):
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
    case = f"{name}, float32, {sentences} sentences of {steps} tokens"
    race("Beam-5 decoding", case, {OURS: ours, "transformers": Contender(theirs)}, tokens=sentences * steps)
