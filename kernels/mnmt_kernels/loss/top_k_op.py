"""`mnmt::linear_top_k`: each row's best classes and their log-probabilities, a chunk of logits at a time."""

import torch
from torch import Tensor

from mnmt_kernels.dispatch import Operator
from mnmt_kernels.loss import backends, chunks, reference
from mnmt_kernels.loss.output_layer import OutputLayer
from mnmt_kernels.loss.terms import Rows, Saved, Terms, Variant, empty_results, loss_dtype


def _empty(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int, dtype: torch.dtype, *_: float
) -> tuple[Tensor, Tensor]:
    shape = (*hidden.shape[:-1], k)
    return hidden.new_empty(shape, dtype=torch.int64), hidden.new_empty(shape, dtype=loss_dtype(dtype))


def _linear_top_k(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, k: int, dtype: torch.dtype, gain: float, squash: float
) -> tuple[Tensor, Tensor]:
    """The indices and the log-probabilities [..., k], best first. `dtype` is the precision asked of the product."""
    indices, log_probs = _empty(hidden, weight, bias, k, dtype)
    vocab, width = weight.shape
    terms = Terms(1.0, 0.0, 0.0, 0.0, 0.0, gain_a=gain, squash_a=squash)
    budget = chunks.default_budget(weight)
    layer = OutputLayer(weight, bias, dtype, budget)
    name = "torch" if dtype == torch.float64 else "auto"
    kernels = backends.choose_checked(name, weight.device, layer.dtype, Variant(vocab, terms.work()))

    per_logit = layer.dtype.itemsize
    if kernels is reference:
        per_logit += reference.temporaries(terms.work()) * log_probs.itemsize
    states = hidden.reshape(-1, width)
    size = max(1, min(len(states), (budget - layer.scratch_bytes) // (per_logit * vocab)))
    room = layer.room(size)
    kernels.prepare_output(room)
    with chunks.without_autocast(weight.device):
        for start in range(0, len(states), size):
            span = slice(start, start + size)
            logits = room[: len(states[span])]
            layer.forward(states[span].to(layer.dtype), logits)
            loss, saved = empty_results(len(logits), logits)
            kernels.forward(Rows(logits, None, indices.new_zeros(len(logits)), terms, terms.work()), None, loss, saved)
            best, indices.view(-1, k)[span] = logits.topk(k)
            x = gain * (reference.squashed(best, squash, saved.dtype) - saved[:, Saved.MAX_A, None])
            log_probs.view(-1, k)[span] = x - saved[:, Saved.LOG_SUM_A, None]
    return indices, log_probs


linear_top_k = Operator("mnmt::linear_top_k", _linear_top_k, fake=_empty)
