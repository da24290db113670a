"""The whole method on a toy corpus: two stages of training, and the scores of each."""

import dataclasses
import json
from pathlib import Path

from mnmt import storage
from mnmt.data.corpus import find_bitexts
from mnmt.data.text import read_lines
from mnmt.data.toy import write_toy_corpus
from mnmt.decoding.translator import Translator
from mnmt.errors import MnmtError
from mnmt.evaluation.scores import Scores, evaluate
from mnmt.terminal import console
from mnmt.training import run, run_folder
from mnmt.training.recipe import parse_recipe

RECIPE = """\
# Written by `mnmt demo`, for its toy corpus. Only the directions from and into English are trained.
version = {version}

[data]
folder = {folder}
vocab_size = 1000
max_length = 48
train = [{{ pairs = ["en-de", "en-fr", "en-es"], files = "train.{{lang}}" }}]
valid = [{{ pairs = ["en-de", "en-fr", "en-es"], files = "valid.{{lang}}" }}]
test = [{{ languages = ["en", "de", "fr", "es"], files = "test.{{lang}}" }}]

[model]
width = 64
heads = 4
ffn = 128
encoder_layers = 2
decoder_layers = 2

[training]
batch_tokens = 768
learning_rate = 5e-3
schedule = "polynomial"
warmup = 100
validate_every = 300
save_every = 300
log_every = 300

[stages.pretrained]
updates = {pretrained_updates}

[stages.final]
start_from = "pretrained"
objective = "crossconst"
alpha = 0.5
updates = {final_updates}
"""
_CURRENT = {"version": 2, "pretrained_updates": 400, "final_updates": 500}
_FIRST = {"version": 1, "pretrained_updates": 600, "final_updates": 900}  # a run that began with these resumes


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one stage's model can do."""

    folder: Path
    scores: Scores
    french: str  # its translation of the demo's German sentence


@dataclasses.dataclass(frozen=True)
class Demo:
    """The models before and after CrossConST."""

    german: str  # a sentence of the test set
    before: Outcome
    after: Outcome


def _began_as_first(out: Path) -> bool:
    """A stored recipe has no version, but only version 1 sets no limit on the vocabulary's memory."""
    return (out / run_folder.FILE_NAME).exists() and run_folder.read_recipe(out).data.vocab_memory is None


def run_demo(out: Path, device: str) -> Demo:
    """Writes the corpus into `out`, trains there, and scores both stages. Called again, it resumes."""
    corpus = out / "corpus"
    quoted = json.dumps(str(corpus.absolute()), ensure_ascii=False)
    text = RECIPE.format(folder=quoted, **(_FIRST if _began_as_first(out) else _CURRENT))
    recipe = parse_recipe(text, [], "the demo's recipe")
    run_folder.claim(recipe, out)
    if run_folder.read_recipe(out).data.train != recipe.data.train:
        raise MnmtError(f"{out} holds another run; choose another output folder")
    if not corpus.exists():
        with storage.replacing(corpus) as partial:
            partial.mkdir()
            write_toy_corpus(partial, {"train": 10_000, "valid": 100, "test": 200})
            (partial / "recipe.toml").write_text(text, encoding="utf-8")
    console.print(f"A toy corpus in English, German, French and Spanish, with its recipe, is in {corpus}")
    run.train(recipe, out, device=device)

    tests = find_bitexts(recipe.data.test, corpus)
    german = next(read_lines(corpus / "test.de"))

    def outcome(folder: Path) -> Outcome:
        translator = Translator.load(folder, device=device)
        (french,) = translator.translate([german], to="fr")
        return Outcome(folder=folder, scores=evaluate(translator, tests, recipe.decoding), french=french)

    return Demo(german=german, before=outcome(out / "pretrained"), after=outcome(out / "final"))
