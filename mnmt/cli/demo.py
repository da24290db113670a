"""`mnmt demo`: the whole method on a toy corpus."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from mnmt import storage
from mnmt.cli.tables import print_averages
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
version = 1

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
updates = 600

[stages.final]
start_from = "pretrained"
objective = "crossconst"
alpha = 0.5
updates = 900
"""


def run_demo(out: Path, device: str) -> None:
    corpus = out / "corpus"
    text = RECIPE.format(folder=json.dumps(str(corpus.absolute()), ensure_ascii=False))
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

    tests, sentence = find_bitexts(recipe.data.test, corpus), next(read_lines(corpus / "test.de"))
    rows: dict[str, tuple[Scores, bool]] = {}
    samples = []
    for stage, label in (("pretrained", "before CrossConST"), ("final", "after CrossConST")):
        translator = Translator.load(out / stage, device=device)
        scores = evaluate(translator, tests, recipe.decoding)
        rows |= {f"supervised, {label}": (scores, True), f"zero-shot, {label}": (scores, False)}
        samples.append(f"  {label + ':':<20}{translator.translate([sentence], to='fr')[0]}")
    print("\nOn the toy corpus, whose scores say nothing about real text:")
    print_averages(dict(sorted(rows.items(), key=lambda row: not row[1][1])))
    print("German to French, which was never trained:", f"  {'':<20}{sentence}", *samples, sep="\n")
    program = sys.argv[0] if Path(sys.argv[0]).name == "mnmt" and not shutil.which("mnmt") else "mnmt"
    command = shlex.join([program, "translate", str(out / "final"), "--to", "es"])
    print(f"\nTry it: echo {shlex.quote(sentence)} | {command}")
