"""Embedding, beside a transformers model of the same size."""

import numpy as np
import pytest
import torch

from measure import DEVICE, OURS, Contender
from mnmt.data.batching import cut_by_tokens
from mnmt.data.vocabulary import PAD
from mnmt.mining.embedding.encoders import pooled_states
from mnmt.support.devices import autocast, choose_device, choose_dtype
from translation import ENCODER_SIZES, MAX_LENGTH, make_models, padded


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
