"""The first half of a round: from the text to the pairs that it trains on."""

import functools
from pathlib import Path

from mnmt.criss import candidates, selection
from mnmt.criss.plan import Plan
from mnmt.criss.record import FILE_NAME, Record, RoundSettings
from mnmt.data.corpus import find_bitexts
from mnmt.data.vocabulary import Vocabulary
from mnmt.mining.bitext import estimates
from mnmt.model.folder import weights_digest
from mnmt.support import storage
from mnmt.support.settings import changes
from mnmt.support.terminal import console
from mnmt.support.world import World

#: A pair's candidates do not depend on these.
_AFTER_SEARCH = {"pairs", "threshold", "max_pairs", "fill_to", "training", "warm_start"}


def mine_round(plan: Plan, number: int, world: World) -> None:
    """Embeds the text, searches each language pair for candidates, and keeps the best of them."""
    folder = plan.folder(number)
    settings = plan.settings(number)
    world.lead(lambda: _begin(plan, number))
    if settings.lexical < 1:
        load = functools.partial(plan.encoder, number, world.device)
        candidates.embed(folder, settings.pairs, load, world, whiten=settings.whiten)
    with world.together():  # so that all processes see the same files
        is_auto = settings.threshold == "auto"
        missing = [pair for pair in settings.pairs if not candidates.are_found(folder, pair, with_estimate=is_auto)]
    if settings.lexical > 0:
        candidates.find_by_words(folder, missing, world, k=settings.k, weight=settings.lexical)
    else:
        for pair in missing:
            candidates.find(folder, pair, world, k=settings.k, approximate=settings.approximate)
        world.lead(lambda: candidates.forget_searches(folder))
    world.lead(lambda: _select(plan, number))


def _begin(plan: Plan, number: int) -> None:
    folder = plan.folder(number)
    model = plan.model(number - 1)
    settings = plan.settings(number)
    old = plan.record(number)
    new = Record(settings=settings.model_dump(mode="json"), weights=weights_digest(model))
    if old.weights != new.weights or changes(old.settings, settings, folder / FILE_NAME, free=_AFTER_SEARCH):
        storage.remove(folder)  # it holds only embeddings and candidates, of another model or other settings
    new.save(folder)
    console.print(f"round {number}: mining with {settings.miner(model=str(model))}")


def _select(plan: Plan, number: int) -> None:
    folder = plan.folder(number)
    settings = plan.settings(number)
    vocabulary = Vocabulary.load(plan.model(0))

    def fits(sentence: str) -> bool:
        return 0 < vocabulary.count(sentence) <= plan.data.max_length

    training = selection.Training(
        seed=find_bitexts(plan.data.train, plan.out),
        fits=fits,
        has_valid=bool(plan.data.valid),
        warm_start=settings.warm_start,
    )
    record = plan.record(number)
    record.mined = {}
    # Under a model that has hardly translated, most translations score like chance. It learns from them all the same.
    takes_off = number == 1 and settings.lexical == 0 and not settings.encoder
    for pair in settings.pairs:
        cut = _cut(folder, pair, settings, takes_off=takes_off)
        mined, examples = selection.select(folder, pair, cut, training, gold=selection.keys_of(plan.gold, pair))
        record.mined[pair] = mined
        if cut.estimate:
            advice = "To choose another, set criss.threshold."
            if takes_off:
                advice = f"To take off, this round keeps at least the best third of its candidates. {advice}"
            console.print(f"round {number}, {pair}: {estimates.describe(cut.estimate, examples, advice)}")
        if mined.pairs < plan.criss.min_pairs:
            raise selection.too_few(
                folder,
                pair,
                mined,
                threshold=cut.threshold,
                min_pairs=plan.criss.min_pairs,
                flags="--allow-changes" if number > 1 else "",
                remedies=_remedies(plan, number),
            )
        console.print(f"round {number}: {mined.pairs:,} {pair} pairs, down to a score of {mined.lowest:.3f}")
    record.save(folder)


def _cut(folder: Path, pair: str, settings: RoundSettings, *, takes_off: bool) -> selection.Cut:
    if settings.threshold != "auto":
        return selection.Cut(settings.threshold, settings.max_pairs, settings.fill_to)
    estimate = candidates.read_estimate(folder, pair)
    fill_to = settings.fill_to
    if takes_off:
        fill_to = max(fill_to, sum(1 for _ in candidates.read(folder, pair)) // 3)
    return selection.Cut(estimate.threshold, settings.max_pairs, fill_to, estimate)


def _remedies(plan: Plan, number: int) -> list[str]:
    """What may help a round that does not align the languages."""
    settings = plan.settings(number)
    embeds = settings.lexical < 1
    remedies = []
    if settings.lexical == 0:
        remedies.append("mine by words, with criss.lexical")
    if embeds and not settings.whiten:
        remedies.append("set criss.whiten = true")
    if number == 1:
        instead = "" if embeds else " in place of criss.lexical"
        remedies.append(f"give the first round a multilingual criss.encoder{instead}")
    if number == 1 and embeds and not settings.encoder:
        remedies.append("train a stage for longer, and remove the folders of the stages after it")
    if len(settings.pairs) > 1:
        remedies.append("take the pair out of criss.pairs")
    return [*remedies, "start a new run with a stage on a few hundred seed pairs"]
