"""The loop. A step that has left its files is not done again, so the same call resumes."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import cast

from mnmt import storage, world
from mnmt.criss import pairs, report, text
from mnmt.criss.record import FILE_NAME, Record, RoundSettings, Scoring
from mnmt.data.corpus import Corpus, find_bitexts
from mnmt.data.vocabulary import Vocabulary
from mnmt.embedding.encoders import Encoder, load_encoder
from mnmt.errors import MnmtError, import_extra
from mnmt.model.folder import Model, weights_digest
from mnmt.settings import changes, validate
from mnmt.terminal import console
from mnmt.training import run, run_folder
from mnmt.training.adam import check_apex
from mnmt.training.recipe import Criss, EveryRound, Recipe

_AFTER_SEARCH = {"pairs", "threshold", "max_pairs", "training"}  # a pair's candidates do not depend on these
_COPY = ".copy"  # marks a `start` that is no stage's own folder


def run_criss(recipe: Recipe, out: Path, device: str, allow_changes: bool) -> None:
    if recipe.criss is None:
        raise MnmtError("this recipe has no [criss]; add it, or run the recipe with `mnmt train`")
    with world.join(device) as processes, contextlib.ExitStack() as locks:
        loop = _Loop(run.with_initial_shape(recipe), recipe.criss, out.absolute(), processes, allow_changes)
        processes.lead(lambda: loop.begin(locks))
        if loop.read(1).mined is None:
            loop.train_start()
        for number in range(recipe.criss.rounds + 1):
            if number and loop.read(number).mined is None:
                loop.mine(number)
            if number and loop.read(number).scores is None:
                loop.train(number)
            processes.lead(functools.partial(loop.score, number))
        processes.lead(loop.finish)


class _Loop:
    def __init__(self, recipe: Recipe, criss: Criss, out: Path, processes: world.World, allow_changes: bool) -> None:
        self.criss, self.out, self.world, self.allow_changes = criss, out, processes, allow_changes
        self.given, self.data = recipe.data, text.cleaned(recipe.data, out)
        self.recipe = recipe.model_copy(update={"data": self.data, "criss": None})

    def read(self, number: int) -> Record:
        """In step with the other processes, so that none reads what the leading one writes next."""
        with self.world.together():
            return Record.load(self.folder(number))

    def folder(self, number: int) -> Path:
        return self.out / f"round-{number}"

    def model(self, number: int) -> Path:
        return self.folder(number) / "training" / "model" if number else self.out / "start"

    def begin(self, locks: contextlib.ExitStack) -> None:
        """Whatever can fail is made to fail now, and not after hours of pretraining."""
        self._check_languages()
        run_folder.claim(self.recipe, self.out)
        run_folder.check_same_run(self.recipe, self.out, self.allow_changes)
        locks.enter_context(storage.exclusively(self.folder(0)))  # preparing takes the lock of `out` itself
        text.write_text(self.given, self.out, run_folder.has_begun(self.out))
        if Record.load(self.folder(1)).mined is not None:
            known = run_folder.read_recipe(self.out).stages
            if new := [name for name in self.recipe.stages if name not in known]:
                raise MnmtError(f"stages.{new[0]} is new, but the rounds have begun; remove their folders to train it")
        run_folder.write_recipe(self.recipe, self.out)
        if (
            self.data.train
            and not self.criss.encoder
            and all(stage.denoising == 1 for stage in self.recipe.stages.values())
        ):
            console.print("warning: no stage translates, so the first round will mine without having seen the seed")
        if self.criss.training.optimizer == "apex":
            check_apex(self.world.device)
        for number in range(1, self.criss.rounds + 1):
            self._check_round(number)
        if Record.load(self.folder(self.criss.rounds)).mined is None:
            self._check_mining()

    def train_start(self) -> None:
        """Until the first round has its pairs, `start` may still change."""
        start, stages = self.model(0), list(self.recipe.stages)

        def forget_copy() -> None:
            if "start" in stages and (start / _COPY).exists():
                storage.remove(start)

        def settle() -> None:
            if "start" not in stages:
                start.mkdir(exist_ok=True)
                (start / _COPY).touch()
                self._copy(self.out / stages[-1] if stages else cast(Path, self.recipe.initial_model), start)
            if Record.load(self.folder(0)).weights != (weights := weights_digest(start)):
                Record(weights=weights).save(self.folder(0))

        self.world.lead(forget_copy)
        if stages:
            self._train(self.recipe, self.out)
        self.world.lead(settle)

    def mine(self, number: int) -> None:
        folder = self.folder(number)
        self.world.lead(lambda: self._start_mining(number))
        pairs.embed(folder, self.criss, lambda: self._encoder(number), self.world)
        for pair in self.criss.pairs:
            if not pairs.candidates_file(folder, pair).exists():
                pairs.find_candidates(folder, pair, self.criss, self.world)
        self.world.lead(lambda: self._select(number))

    def train(self, number: int) -> None:
        record = self.read(number)
        record.settings["training"] = self.criss.training.model_dump(mode="json")
        self.world.lead(lambda: record.save(self.folder(number)))
        self.world.lead(
            lambda: console.print(f"round {number}: training on {'the seed and ' * bool(self.data.train)}its pairs")
        )
        self._train(self._round_recipe(number, list(record.mined or ())), self.model(number).parent)

    def score(self, number: int) -> None:
        """All of a report's rows are scored alike."""
        record = Record.load(self.folder(number))
        scoring = Scoring(pooling=self.criss.pooling, whiten=self.criss.whiten, **self.recipe.decoding.model_dump())
        if record.scores is None or changes(record.scoring, scoring, self.folder(number) / FILE_NAME):
            record.scores = report.score(self.model(number), self.recipe, self.criss, self.world.device)
            record.scoring = scoring.model_dump()
            record.save(self.folder(number))
            self._report(number)

    def finish(self) -> None:
        self._copy(self.model(self.criss.rounds), self.out / "final")
        print(self._report(self.criss.rounds))
        console.print(f"The model is in {self.out / 'final'}, and the report in {self.out / report.TABLE}")

    def _copy(self, origin: Path, to: Path) -> None:
        model = Model.load(origin)
        dataclasses.replace(model, card=model.card.model_copy(update={"decoding": self.recipe.decoding})).save(to)

    def _check_languages(self) -> None:
        data, initial = self.data, self.recipe.initial_model
        trained = {x for each in data.monolingual for x in each.languages}.union(*(c.all_languages for c in data.train))
        named = trained.union(*(corpus.all_languages for corpus in (*data.valid, *data.test)))
        if initial:
            list(map(Vocabulary.load(initial).tag, sorted(named)))
        elif lacking := named - trained:
            raise MnmtError(f"data.valid or data.test has {min(lacking)}, in which there is no text to train on")

    def _check_mining(self) -> None:
        for pair in self.criss.pairs:
            pairs.gold_keys(self.criss.gold, self.given.folder, pair)
        if self.criss.approximate:
            import_extra("faiss", "faiss")
        if self.criss.encoder and Record.load(self.folder(1)).mined is None:
            self._encoder(1)

    def _check_round(self, number: int) -> None:
        record = Record.load(self.folder(number))
        if record.mined is None:
            if self.folder(number + 1).exists():
                raise MnmtError(f"{self.folder(number + 1)} was made from a round that is gone; remove it too")
            return
        origin = self.folder(number) / FILE_NAME
        stored = validate(RoundSettings, record.settings, origin)
        changed = changes(stored, self._settings(number), origin, path="criss", free={"training": run_folder.HARMLESS})
        if changed and not self.allow_changes:
            raise MnmtError(
                f"round {number} in {self.out} has other settings. Changed: {'; '.join(changed)}. Choose another "
                "output folder, or pass --allow-changes to keep what is done and go on with the new settings."
            )
        if unused := [x for x in changed if record.scores is not None or not x.startswith("criss.training.")]:
            console.print(f"warning: round {number} stays as it is, despite {'; '.join(unused)}. Remove it to redo it.")
        if record.scores is None and (run_path := self.model(number).parent).exists():
            old, new = stored.training, self.criss.training
            if (old.start_from, old.denoising > 0) != (new.start_from, new.denoising > 0):
                raise MnmtError(f"round {number} has begun with another start_from or denoising; remove {run_path}")

    def _settings(self, number: int) -> RoundSettings:
        values = self.criss.model_dump(include=set(EveryRound.model_fields))
        values["encoder"] = self.criss.encoder if number == 1 else None
        return RoundSettings(**values, **dataclasses.asdict(pairs.Cut.of(self.criss, number)))

    def _start_mining(self, number: int) -> None:
        folder = self.folder(number)
        model = self.model(number - 1)
        settings = self._settings(number)
        old = Record.load(folder)
        new = Record(settings=settings.model_dump(mode="json"), weights=weights_digest(model))
        if old.weights != new.weights or changes(old.settings, settings, folder / FILE_NAME, free=_AFTER_SEARCH):
            storage.remove(folder)  # it holds only embeddings and candidates, of another model or other settings
        new.save(folder)
        console.print(f"round {number}: mining with {settings.encoder or model}")

    def _encoder(self, number: int) -> Encoder:
        name = self._settings(number).encoder or str(self.model(number - 1))
        return load_encoder(name, self.world.device, self.criss.training.precision, self.criss.pooling, None)

    def _select(self, number: int) -> None:
        folder, cut = self.folder(number), pairs.Cut.of(self.criss, number)
        record, seed = Record.load(folder), find_bitexts(self.data.train, self.out)
        count, longest = Vocabulary.load(self.model(0)).count, self.data.max_length
        training = pairs.Training(seed, lambda sentence: 0 < count(sentence) <= longest, bool(self.data.valid))
        record.mined = {}
        for pair in self.criss.pairs:
            gold = pairs.gold_keys(self.criss.gold, self.given.folder, pair)
            mined = record.mined[pair] = pairs.select(folder, pair, cut, training, gold)
            if mined.pairs < self.criss.min_pairs:
                raise pairs.too_few(folder, pair, mined, cut, self.criss)
            console.print(f"round {number}: {mined.pairs:,} {pair} pairs, down to a score of {mined.lowest:.3f}")
        record.save(folder)

    def _round_recipe(self, number: int, mined: list[str]) -> Recipe:
        """An ordinary recipe of one stage, on the seed and the mined pairs."""
        data, stage = self.data, self.criss.training
        train, valid = (Corpus(pairs=mined, tsv=f"round-{number}/{x}.{{pair}}.tsv") for x in ("train", "valid"))
        sets = {"train": [*data.train, train], "valid": data.valid or [valid]}
        return self.recipe.model_copy(update={
            "data": data.model_copy(update=sets | {"monolingual": data.monolingual * (stage.denoising > 0)}),
            "initial_model": self.out / (stage.start_from or "start"),
            "stages": {"model": stage.model_copy(update={"start_from": None})},
        })  # fmt: skip

    def _train(self, recipe: Recipe, out: Path) -> None:
        run.train(recipe, out, device=str(self.world.device), allow_changes=self.allow_changes)

    def _report(self, last: int) -> str:
        return report.write_report(self.out, [Record.load(self.folder(number)) for number in range(last + 1)])
