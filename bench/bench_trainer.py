"""Embedding and beam search, beside a transformers model of the same size."""

import importlib.util

import numpy as np
import pytest
import torch

from measure import DEVICE, OURS, Contender
from mnmt.data.batching import cut_by_tokens
from mnmt.data.vocabulary import EOS, PAD
from mnmt.decoding.search import beam_search
from mnmt.devices import autocast, choose_device, choose_dtype
from mnmt.embedding.encoders import pooled_states
from mnmt.model.export import specification
from translation import ENCODER_SIZES, MAX_LENGTH, SIZES, make_models, padded
from updates import TAG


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
