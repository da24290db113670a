"""The whole method on a toy corpus: two stages of training, and the scores of each."""

import dataclasses
import json
from pathlib import Path

from mnmt.data.corpus import find_bitexts
from mnmt.data.text import read_lines
from mnmt.data.toy import write_toy_corpus
from mnmt.decoding.translator import Translator
from mnmt.evaluation.scores import Scores, evaluate
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.terminal import console
from mnmt.training import run
from mnmt.training.folder import RunFolder
from mnmt.training.recipe_file import load_recipe, parse_recipe

RECIPE = """\
# Written by `mnmt demo`, for its toy corpus. Only the directions from and into English are trained.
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
updates = 400

[stages.final]
start_from = "pretrained"
objective = "crossconst"
alpha = 0.5
updates = 500
"""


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


def run_demo(out: Path, device: str) -> Demo:
    """Writes the corpus into `out`, trains there, and scores both stages. Called again, it resumes."""
    corpus = out / "corpus"
    quoted = json.dumps(str(corpus.absolute()), ensure_ascii=False)
    text = RECIPE.format(folder=quoted)
    own = corpus / "recipe.toml"  # a demo that has begun goes on with the recipe that it wrote
    recipe = (
        load_recipe(own, [f"data.folder={quoted}"]) if own.exists() else parse_recipe(text, [], "the demo's recipe")
    )
    folder = RunFolder(out)
    folder.claim(recipe)
    if folder.recipe().data.train != recipe.data.train:
        raise MnmtError(f"{out} holds another run; choose another output folder")
    if not corpus.exists():
        with storage.replacing(corpus) as partial:
            partial.mkdir()
            write_toy_corpus(partial, {"train": 10_000, "valid": 100, "test": 200})
            (partial / own.name).write_text(text, encoding="utf-8")
    console.print(f"A toy corpus in English, German, French and Spanish, with its recipe, is in {corpus}")
    run.train(recipe, out, device=device)

    tests = find_bitexts(recipe.data.test, corpus)
    german = next(read_lines(corpus / "test.de"))

    def outcome(folder: Path) -> Outcome:
        translator = Translator.load(folder, device=device)
        (french,) = translator.translate([german], to="fr")
        return Outcome(folder=folder, scores=evaluate(translator, tests, recipe.decoding), french=french)

    return Demo(german=german, before=outcome(out / "pretrained"), after=outcome(out / "final"))
