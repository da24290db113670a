"""Each loss as weights on the terms that the kernels compute."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mnmt.losses import _values


class Divergences(NamedTuple):
    """Weights of KL(p‖q), KL(q‖p) and the Jensen-Shannon divergence."""

    k0: float = 0.0
    k1: float = 0.0
    js: float = 0.0


class Weights(NamedTuple):
    """loss = w0·CE(p) + w1·CE(q) + the `trained` divergences."""

    second: Literal["paired", "teacher", "top_k"] | None  # q: another pass, a teacher, or a teacher's best classes
    w0: float
    w1: float = 0.0
    trained: Divergences = Divergences()
    reported: Divergences = Divergences(k0=1.0)  # as `LossStats.divergence`
    beta: float = 0.0  # q's share of the Jensen-Shannon mixture; 0 where there is none
    temperature: float = 1.0


_CROSS_ENTROPY = Weights(second=None, w0=1.0)


def cross_entropy() -> Weights:
    """CE(p)."""
    return _CROSS_ENTROPY


def crossconst(alpha: float) -> Weights:
    """CE(p) + alpha·KL(p‖q)."""
    return Weights(second="paired", w0=1.0, trained=Divergences(k0=_values.number("alpha", alpha)))


def rdrop(alpha: float) -> Weights:
    """CE(p) + CE(q) + alpha·(the mean of both KLs)."""
    half = _values.number("alpha", alpha) / 2
    return Weights(second="paired", w0=1.0, w1=1.0, trained=Divergences(half, half), reported=Divergences(0.5, 0.5))


def consistency(ce_weights: Sequence[float], kl_weights: Sequence[float]) -> Weights:
    """Any weights on both cross-entropies and both KLs."""
    w0, w1 = _values.pair("ce_weights", ce_weights)
    k0, k1 = _values.pair("kl_weights", kl_weights)
    total = k0 + k1
    reported = Divergences(k0 / total, k1 / total) if total else Divergences(k0=1.0)
    return Weights(second="paired", w0=w0, w1=w1, trained=Divergences(k0, k1), reported=reported)


def distillation(alpha: float, temperature: float, beta: float, has_target: bool = True) -> Weights:
    """(1 − alpha)·CE(p) + alpha·T²·D, where beta chooses D. With no target it is T²·D."""
    alpha = _values.share("alpha", alpha)
    temperature = _values.positive("temperature", temperature)
    beta = _values.share("beta", beta)
    if not has_target:
        alpha = 1.0

    squared = temperature * temperature
    return Weights(
        second="teacher",
        w0=1 - alpha,
        trained=_chosen_by(beta, alpha * squared),
        reported=_chosen_by(beta, squared),
        beta=beta if beta < 1 else 0.0,
        temperature=temperature,
    )


def top_k_distillation(alpha: float, temperature: float, beta: float, has_target: bool = True) -> Weights:
    """`distillation`, from a teacher's best classes."""
    return distillation(alpha, temperature, beta, has_target)._replace(second="top_k")


def _chosen_by(beta: float, weight: float) -> Divergences:
    if beta == 0:
        return Divergences(k1=weight)  # KL(teacher‖student)
    if beta == 1:
        return Divergences(k0=weight)
    return Divergences(js=weight)
