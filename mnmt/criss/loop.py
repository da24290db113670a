"""The loop. A step that has left its files is not done again, so the same call resumes."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import cast

from mnmt import storage, world
from mnmt.criss import candidates, report, scoring, selection, text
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

_AFTER_SEARCH = {"pairs", "threshold", "max_pairs", "fill_to", "training"}  # a pair's candidates do not depend on these
_COPY = ".copy"  # marks a `start` that is no stage's own folder


def run_criss(recipe: Recipe, out: Path, device: str, allow_changes: bool) -> str | None:
    """Trains the recipe's stages into `out`, then mines, trains and scores each round. Called again, it resumes.

    The leading process returns the report's tables, as Markdown.
    """
    if recipe.criss is None:
        raise MnmtError("this recipe has no [criss]; add it, or run the recipe with `mnmt train`")
    with world.join(device) as processes, contextlib.ExitStack() as locks:
        with processes.together():
            loop = _Loop(run.with_initial_shape(recipe), recipe.criss, out.absolute(), processes, allow_changes)
        processes.lead(lambda: loop.begin(locks))
        if loop.read(1).mined is None:
            loop.train_start()
        processes.lead(lambda: loop.score(0))
        for number in range(1, recipe.criss.rounds + 1):
            if loop.read(number).mined is None:
                loop.mine(number)
            if loop.read(number).scores is None:
                loop.train(number)
            processes.lead(functools.partial(loop.score, number))
        with processes.together():
            return loop.finish() if processes.leads else None


class _Loop:
    """The steps of a run. Round 0 stands for the model that starts, and mines nothing."""

    def __init__(self, recipe: Recipe, criss: Criss, out: Path, processes: world.World, allow_changes: bool) -> None:
        self.criss = criss
        self.out = out
        self.world = processes
        self.allow_changes = allow_changes
        self.given = recipe.data  # the user's files
        self.data = text.cleaned(recipe.data, out)  # the run's own copy of them
        gold_corpora = [Corpus(pairs=criss.pairs, tsv=criss.gold)] if criss.gold else []
        self.gold = find_bitexts(gold_corpora, recipe.data.folder)
        self.recipe = recipe.model_copy(update={"data": self.data, "criss": None})

    def read(self, number: int) -> Record:
        """In step with the other processes, so that none reads what the leading one writes next."""
        with self.world.together():
            return Record.load(self.folder(number))

    def folder(self, number: int) -> Path:
        """Where a round keeps its files."""
        return self.out / f"round-{number}"

    def model(self, number: int) -> Path:
        """The folder of the model that a round ends with."""
        if number == 0:
            return self.out / "start"
        return self.folder(number) / "training" / "model"

    def begin(self, locks: contextlib.ExitStack) -> None:
        """Whatever can fail is made to fail now, and not after hours of pretraining."""
        self._check_languages()
        run_folder.claim(self.recipe, self.out)
        run_folder.check_same_run(self.recipe, self.out, self.allow_changes)
        locks.enter_context(storage.exclusively(self.folder(0)))  # preparing takes the lock of `out` itself
        gold_files = [path for bitext in self.gold for path in bitext.paths]
        text.write_text(self.given, self.out, in_use=run_folder.has_begun(self.out), other_inputs=gold_files)
        if Record.load(self.folder(1)).mined is not None:
            self._refuse_new_stages()
        run_folder.write_recipe(self.recipe, self.out)
        only_denoises = all(stage.denoising == 1 for stage in self.recipe.stages.values())
        if self.data.train and not self.criss.encoder and only_denoises:
            console.print("warning: no stage translates, so the first round will mine without having seen the seed")
        if self.criss.training.optimizer == "apex":
            check_apex(self.world.device)
        for number in range(1, self.criss.rounds + 1):
            self._check_round(number)
        if Record.load(self.folder(self.criss.rounds)).mined is None:
            self._check_mining()

    def train_start(self) -> None:
        """Until the first round has its pairs, `start` may still change."""
        start = self.model(0)
        stages = list(self.recipe.stages)

        def forget_copy() -> None:
            if "start" in stages and (start / _COPY).exists():
                storage.remove(start)

        def settle() -> None:
            if "start" not in stages:
                start.mkdir(exist_ok=True)
                (start / _COPY).touch()
                origin = self.out / stages[-1] if stages else cast(Path, self.recipe.initial_model)
                self._copy(origin, start)
            weights = weights_digest(start)
            if Record.load(self.folder(0)).weights != weights:
                Record(weights=weights).save(self.folder(0))

        self.world.lead(forget_copy)
        if stages:
            self._train(self.recipe, self.out)
        self.world.lead(settle)

    def mine(self, number: int) -> None:
        """Embeds the text, searches each language pair for candidates, and keeps the best of them."""
        folder = self.folder(number)
        self.world.lead(lambda: self._start_mining(number))
        criss = self.criss
        candidates.embed(folder, criss.pairs, lambda: self._encoder(number), self.world, whiten=criss.whiten)
        for pair in criss.pairs:
            if not candidates.file_of(folder, pair).exists():
                candidates.find(folder, pair, self.world, k=criss.k, approximate=criss.approximate)
        self.world.lead(lambda: candidates.forget_searches(folder))
        self.world.lead(lambda: self._select(number))

    def train(self, number: int) -> None:
        """Trains the round's model on the seed and the mined pairs."""
        record = self.read(number)
        record.settings["training"] = self.criss.training.model_dump(mode="json")
        self.world.lead(lambda: record.save(self.folder(number)))
        material = "the seed and its pairs" if self.data.train else "its pairs"
        self.world.lead(lambda: console.print(f"round {number}: training on {material}"))
        recipe = self._round_recipe(number, list(record.mined or ()))
        self._train(recipe, self.model(number).parent)

    def score(self, number: int) -> None:
        """Scores the round's model; again if the settings changed, so that a report's rows are all scored alike."""
        record = Record.load(self.folder(number))
        settings = Scoring(pooling=self.criss.pooling, whiten=self.criss.whiten, **self.recipe.decoding.model_dump())
        if record.scores is None or changes(record.scoring, settings, self.folder(number) / FILE_NAME):
            sets = {"valid": find_bitexts(self.data.valid, self.out), "test": find_bitexts(self.data.test, self.out)}
            precision = self.criss.training.precision
            record.scores = scoring.score(
                self.model(number), sets, settings, out=self.out, precision=precision, device=self.world.device
            )
            record.scoring = settings.model_dump()
            record.save(self.folder(number))
            self._report(number)

    def finish(self) -> str:
        """Copies the last round's model to `final`, and returns the report's tables."""
        self._copy(self.model(self.criss.rounds), self.out / "final")
        return self._report(self.criss.rounds)

    def _copy(self, origin: Path, to: Path) -> None:
        model = Model.load(origin)
        card = model.card.model_copy(update={"decoding": self.recipe.decoding})
        dataclasses.replace(model, card=card).save(to)

    def _refuse_new_stages(self) -> None:
        known = run_folder.read_recipe(self.out).stages
        for name in self.recipe.stages:
            if name not in known:
                raise MnmtError(f"stages.{name} is new, but the rounds have begun; remove their folders to train it")

    def _check_languages(self) -> None:
        trained = {language for corpus in self.data.monolingual for language in corpus.languages}
        for corpus in self.data.train:
            trained.update(corpus.all_languages)
        named = set(trained)
        for corpus in (*self.data.valid, *self.data.test):
            named.update(corpus.all_languages)

        if self.recipe.initial_model:
            vocabulary = Vocabulary.load(self.recipe.initial_model)
            for language in sorted(named - self.data.new_languages.keys()):
                vocabulary.tag(language)  # raises for a language that the model lacks
        elif lacking := named - trained:
            raise MnmtError(f"data.valid or data.test has {min(lacking)}, in which there is no text to train on")

    def _check_mining(self) -> None:
        for pair in self.criss.pairs:
            selection.keys_of(self.gold, pair)  # raises for a file that cannot be read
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
        finished = record.scores is not None
        # Once a round has mined, only its training can still take new settings.
        unused = [change for change in changed if finished or not change.startswith("criss.training.")]
        if unused:
            console.print(f"warning: round {number} stays as it is, despite {'; '.join(unused)}. Remove it to redo it.")
        run_path = self.model(number).parent
        if not finished and run_path.exists():
            old = stored.training
            new = self.criss.training
            if old.start_from != new.start_from or (old.denoising > 0) != (new.denoising > 0):
                raise MnmtError(f"round {number} has begun with another start_from or denoising; remove {run_path}")

    def _settings(self, number: int) -> RoundSettings:
        """Those of round `number`, from 1. The last value of a list holds for all later rounds."""
        values = self.criss.model_dump(include=set(EveryRound.model_fields))
        values["encoder"] = self.criss.encoder if number == 1 else None
        threshold = self.criss.threshold[:number][-1]
        max_pairs = self.criss.max_pairs[:number][-1] if self.criss.max_pairs else None
        return RoundSettings(**values, threshold=threshold, max_pairs=max_pairs)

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
        return load_encoder(name, self.world.device, self.criss.training.precision, self.criss.pooling, tag=None)

    def _select(self, number: int) -> None:
        folder = self.folder(number)
        settings = self._settings(number)
        cut = selection.Cut(threshold=settings.threshold, max_pairs=settings.max_pairs, fill_to=settings.fill_to)
        record = Record.load(folder)
        seed = find_bitexts(self.data.train, self.out)
        vocabulary = Vocabulary.load(self.model(0))
        max_length = self.data.max_length

        def fits(sentence: str) -> bool:
            return 0 < vocabulary.count(sentence) <= max_length

        training = selection.Training(seed=seed, fits=fits, has_valid=bool(self.data.valid))
        record.mined = {}
        for pair in self.criss.pairs:
            mined = selection.select(folder, pair, cut, training, gold=selection.keys_of(self.gold, pair))
            record.mined[pair] = mined
            if mined.pairs < self.criss.min_pairs:
                raise selection.too_few(
                    folder,
                    pair,
                    mined,
                    threshold=cut.threshold,
                    min_pairs=self.criss.min_pairs,
                    flags="--allow-changes" if number > 1 else "",
                    remedies=self._remedies(number),
                )
            console.print(f"round {number}: {mined.pairs:,} {pair} pairs, down to a score of {mined.lowest:.3f}")
        record.save(folder)

    def _remedies(self, number: int) -> list[str]:
        """What may help an encoder that does not align the languages."""
        remedies = []
        if not self.criss.whiten:
            remedies.append("set criss.whiten = true")
        if number == 1:
            remedies.append("give the first round a multilingual criss.encoder")
        if number == 1 and not self.criss.encoder:
            remedies.append("train a stage for longer, and remove the folders of the stages after it")
        if len(self.criss.pairs) > 1:
            remedies.append("take the pair out of criss.pairs")
        return [*remedies, "start a new run with a stage on a few hundred seed pairs"]

    def _round_recipe(self, number: int, mined: list[str]) -> Recipe:
        """An ordinary recipe of one stage, on the seed and the mined pairs."""
        stage = self.criss.training
        train = text.own_corpus(self.out, mined, f"round-{number}/train.{{pair}}.tsv")
        valid = text.own_corpus(self.out, mined, f"round-{number}/valid.{{pair}}.tsv")
        corpora = {
            "train": [*self.data.train, train],
            "valid": self.data.valid or [valid],
            "monolingual": self.data.monolingual if stage.denoising > 0 else [],
        }
        # The key counts as set, so that the trainer does not advise setting it in every round.
        validation = stage.validation.model_copy(update={"keep_start": stage.validation.keep_start})
        update = {
            "data": self.data.model_copy(update={**corpora, "new_languages": {}}),  # the stages have added them
            "initial_model": self.out / (stage.start_from or "start"),
            "stages": {"model": stage.model_copy(update={"start_from": None, "validation": validation})},
        }
        return self.recipe.model_copy(update=update)

    def _train(self, recipe: Recipe, out: Path) -> None:
        run.train(recipe, out, device=str(self.world.device), allow_changes=self.allow_changes)

    def _report(self, last: int) -> str:
        return report.write_report(self.out, [Record.load(self.folder(number)) for number in range(last + 1)])
