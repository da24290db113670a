"""`mnmt.evaluate`: from models' folders to a paper's tables."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from mnmt.data.bleu_tokenizers import Tokenizers
from mnmt.data.corpus import DataSettings, find_bitexts
from mnmt.data.metrics import Scorer
from mnmt.data.sources import Bitext
from mnmt.data.vocabulary import Vocabulary
from mnmt.evaluation import extras
from mnmt.evaluation.decoder import Decoder
from mnmt.evaluation.given import read_given
from mnmt.evaluation.outputs import Outputs
from mnmt.evaluation.patterns import find_files
from mnmt.evaluation.repertoire import Repertoire
from mnmt.evaluation.report import Evaluation
from mnmt.evaluation.results import Scored, compare
from mnmt.evaluation.scores import score_given, score_tasks, warn_of_cut_lines
from mnmt.evaluation.sets import (
    GROUPS,
    Task,
    all_directions,
    choose_directions,
    choose_sets,
    name_sets,
    read_tasks,
    translatable,
)
from mnmt.evaluation.systems import Origin, System, find_baseline, find_systems
from mnmt.model.folder import model_files, read_card
from mnmt.model.tags import tags_source
from mnmt.support import storage
from mnmt.support.devices import choose_device
from mnmt.support.errors import MnmtError
from mnmt.training import journal
from mnmt.training.folder import RunFolder
from mnmt.training.recipe_file import load_recipe

_Path = str | os.PathLike[str]


def evaluate(
    models: _Path | Sequence[_Path],
    *,
    recipe: _Path | None = None,
    files: _Path | Sequence[_Path] = (),
    data: _Path | None = None,
    valid: bool = False,
    sets: str | Sequence[str] = (),
    directions: str | Sequence[str] = (),
    baseline: _Path | None = None,
    pivot: str | None = None,
    tokenize: str | Sequence[str] = (),
    moses: bool = False,
    lowercase: bool = False,
    beam: int | None = None,
    length_penalty: float | None = None,
    max_output: int | None = None,
    no_repeat_ngram: int | None = None,
    split_sentences: bool | None = None,
    batch_tokens: int = 2048,
    device: str | torch.device = "auto",
    precision: str = "fp32",
    translations: _Path | None = None,
    json: _Path | None = None,
    output: _Path | Sequence[_Path] = (),
    similarity: bool = False,
    cost: bool = False,
    beside: _Path | None = None,
) -> Evaluation:
    """Scores models in every direction of some test sets, as `mnmt evaluate` does, and writes the same files.

    Args:
        models: folders. A string may be `NAME=MODEL@PIVOT`, where NAME and PIVOT are optional and MODEL may be a glob.
            Models of one name are seeds of one system, as are those of runs that differ only in their seed.
            A MODEL may also be another system's translations: a file, or a pattern such as "output.{pair}.txt".
        recipe: take the test sets from this recipe, not from the first model's run.
        files: or from these patterns, such as "test.{lang}" or "NAME=test.{pair}.{lang}".
        data: the folder with the text, in place of the recipe's.
        valid: score the validation sets.
        sets: only the test sets of these names.
        directions: only these, such as "de-fr", "*-en" or "zero-shot".
        baseline: the name of the system that the others are tested against.
        pivot: the zero-shot directions go through this language.
        tokenize: BLEU's tokenizer, as "NAME" or "LANGUAGE=NAME". By default it follows from the references' script.
        moses: BLEU over Moses-tokenised text, in the scripts that have spaces.
        lowercase: BLEU ignores case.
        beam, length_penalty, max_output, no_repeat_ngram, split_sentences, batch_tokens: as in `Translator.translate`.
        device, precision: as in `Translator.load`.
        translations: a folder to save translations in and reuse them from, in place of one in each model's.
        json: write the scores to this file, and not into each model's folder.
        output: files for the tables, whose names end in .md, .csv, .tex or .txt.
        similarity, cost: give the averages a column for similarity search, and for the time of a training update.
        beside: a CSV file with more columns for the averages, such as a paper's figures. Its first names the systems.
    """
    systems = find_systems(_several(models), pivot, _origin)
    baseline_name = None if baseline is None else find_baseline(systems, baseline).name
    trained = [system for system in systems if not system.is_given]
    folders = [model for system in trained for model in system.models]

    # Whatever is wrong with the last model, the text or an output is found before the first model decodes.
    patterns = _split_at_commas(directions)
    if files and (recipe is not None or valid):
        raise MnmtError("--files names the text itself, so it takes no --recipe or --valid")
    if files:
        settings = None
        bitexts = _from_patterns(_several(files), _path(data) or Path(), folders, patterns)
    else:
        settings = _data_settings(recipe, folders)
        bitexts = _from_recipe(settings, _path(data), valid)
    inputs = [*_inputs(folders, bitexts, recipe), _path(beside)]
    bitexts = choose_sets(name_sets(bitexts, "valid" if valid else "test"), _split_at_commas(sets))
    repertoire = _repertoire(folders, settings, bitexts)
    tasks = read_tasks(bitexts, _translatable_by_all(trained, choose_directions(bitexts, patterns, repertoire)))
    given = {path: read_given(path, tasks) for system in systems if system.is_given for path in system.models}
    outputs = Outputs(json=_path(json), tables=[Path(path).expanduser() for path in _several(output)], valid=valid)
    outputs.check(folders, [*inputs, *(each.path for of_seed in given.values() for each in of_seed)])
    scorers = _scorers(tasks, _split_at_commas(tokenize), moses, lowercase)
    if translations is not None:
        storage.check_output_file(Path(translations).expanduser() / "translation.txt")
    open_model = functools.partial(
        Decoder.open,
        chosen={
            "beam": beam,
            "length_penalty": length_penalty,
            "max_output": max_output,
            "no_repeat_ngram": no_repeat_ngram,
            "split_sentences": split_sentences,
        },
        device=device,
        precision=precision,
        batch_tokens=batch_tokens,
        translations=_path(translations),
    )
    columns = []
    if cost:
        seconds = {system: list(map(journal.seconds_per_update, system.models)) for system in trained}
        columns.append(extras.cost_column(seconds))
    if beside is not None:
        columns += extras.read_columns(Path(beside).expanduser(), systems)

    scored = []
    for system in systems:
        seeds = []
        for model in system.models:
            if system.is_given:
                scores = score_given(given[model], tasks, scorers, repertoire)
            else:
                scores = score_tasks(open_model(model), tasks, scorers, system.pivot, title=str(model))
            warn_of_cut_lines(scores, model)
            outputs.add_model(model, scores, tasks)
            seeds.append(scores)
        scored.append(Scored(system, seeds))
    if similarity:
        columns = [*extras.similarity_columns(systems, tasks, choose_device(device)), *columns]
    return outputs.finish(compare(scored, baseline_name)._replace(extras=columns))


def _from_patterns(
    patterns: Sequence[_Path], folder: Path, models: Sequence[Path], directions: Sequence[str]
) -> list[Bitext]:
    """Looks for the first model's languages, and for those that `directions` name."""
    typed = [code for each in directions if each not in GROUPS for code in each.split("-") if code.isidentifier()]
    if models:
        vocabulary = Vocabulary.load(models[0])
        untagged_sources = [direction.split("-")[0] for direction in read_card(models[0]).directions]
        languages = list(dict.fromkeys([*vocabulary.languages, *untagged_sources, *filter(vocabulary.knows, typed)]))
    elif len(languages := list(dict.fromkeys(typed))) < 2:
        raise MnmtError("without a model, --files needs to be told the languages, as in --directions en-de")
    return [bitext for pattern in patterns for bitext in find_files(os.fspath(pattern), folder, languages, directions)]


def _data_settings(recipe: _Path | None, models: Sequence[Path]) -> DataSettings:
    """Without a recipe, that of the first model that is in a run."""
    if recipe is not None:
        return load_recipe(recipe).data
    if runs := _runs(models):
        return runs[0].recipe().data
    problem = f"{models[0]} is not inside a run's folder" if models else "there is no model whose run has a recipe"
    raise MnmtError(f"{problem}; name the test sets with --recipe or --files")


def _from_recipe(settings: DataSettings, data: Path | None, valid: bool) -> list[Bitext]:
    if valid and not settings.valid:
        raise MnmtError("the recipe has no data.valid; use --files or another --recipe")
    if not valid and not settings.test:
        raise MnmtError("the recipe has no data.test; use --valid, --files or another --recipe")
    return find_bitexts(settings.valid if valid else settings.test, data or settings.folder)


def _repertoire(models: Sequence[Path], settings: DataSettings | None, bitexts: Sequence[Bitext]) -> Repertoire:
    """The first model's. Without a model, the recipe tells what is supervised; and without a recipe, everything is."""
    if models:
        return Repertoire(Vocabulary.load(models[0]).languages, read_card(models[0]).directions)
    taught = find_bitexts(settings.train, settings.folder) if settings and settings.train else bitexts
    targets = dict.fromkeys(language for bitext in taught for language in bitext.languages)
    return Repertoire(list(targets), all_directions(taught))


def _runs(models: Sequence[Path]) -> list[RunFolder]:
    return [run for model in models if (run := RunFolder.around(model)) is not None]


def _origin(model: Path) -> Origin:
    """Models are of one experiment if they have the same place in runs whose recipes differ only in the seed."""
    run = RunFolder.around(model)
    if run is None:
        return Origin(experiment=model.resolve(), seed=None)
    recipe = run.recipe()
    settings = recipe.model_dump_json(exclude={"seed": True, "data": {"test"}})
    return Origin(experiment=(model.resolve().relative_to(run.path), settings), seed=recipe.seed)


def _inputs(models: Sequence[Path], bitexts: Sequence[Bitext], recipe: _Path | None) -> list[Path | None]:
    """The files that no output may replace."""
    inputs = [_path(recipe), *(path for bitext in bitexts for path in bitext.paths)]
    inputs += [path for model in models for path in model_files(model)]
    return inputs + [run.file for run in _runs(models)]


def _translatable_by_all(systems: Sequence[System], directions: list[str]) -> list[str]:
    for system in systems:
        for model in system.models:
            vocabulary = Vocabulary.load(model)
            languages = vocabulary.languages
            if system.pivot is not None and not vocabulary.knows(system.pivot):
                raise MnmtError(f"{model} cannot go through {system.pivot!r}; it has {', '.join(languages)}")
            codes = [code for direction in directions for code in direction.split("-") if vocabulary.knows(code)]
            languages = list(dict.fromkeys(languages + codes))  # a test set may say deu_Latn for de
            directions = translatable(directions, model, languages, tags_source(read_card(model).model.tags))
    return directions


def _scorers(tasks: Sequence[Task], tokenize: Sequence[str], moses: bool, lowercase: bool) -> dict[str, Scorer]:
    tokenizers = Tokenizers.parse(tokenize, {task.target for task in tasks})
    if moses and tokenizers.every is not None:
        raise MnmtError(f"--moses and --tokenize {tokenizers.every} both choose for every language; give one of them")
    scorers = {task.target: Scorer(task.target, moses, tokenizers.of(task.target), lowercase) for task in tasks}
    for task in tasks:
        try:
            scorers[task.target].check(task.references)
        except MnmtError as error:
            raise MnmtError(f"{error}. Or choose another tokenizer, as in --tokenize {task.target}=char") from None
    return scorers


def _path(path: _Path | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _several(value: _Path | Sequence[_Path]) -> list[_Path]:
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def _split_at_commas(value: str | Sequence[str]) -> list[str]:
    return [part.strip() for text in _several(value) for part in os.fspath(text).split(",") if part.strip()]
