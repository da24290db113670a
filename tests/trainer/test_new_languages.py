"""Adding a language to a finished model of each family."""

import collections
import functools
import itertools
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from small_checkpoints import WRITERS

import mnmt
from mnmt import MnmtError, Translator
from mnmt.conversion.exporting import export_model
from mnmt.conversion.importing import import_model
from mnmt.criss.loop import run_criss
from mnmt.data.merges import learn_merges
from mnmt.data.prepared import PreparedData
from mnmt.data.text import read_lines, write_lines
from mnmt.data.vocabulary import Vocabulary
from mnmt.model.folder import Model
from tiny import log, state
from tuning import interrupted, tune, tuning_recipe

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
LATIN = "abcdefghijklmnopqrstuvwxyz"
#: Two made-up languages: Spanish in Armenian letters, and German with some Czech ones.
SPELLINGS = {
    "xa": ("es", str.maketrans(LATIN, "աբգդեզէըթժիլխծկհձղճմյնշոչպ")),
    "xb": ("de", str.maketrans("ers", "ěřš")),
}
QUICK = ["training.updates=1", "training.keep_best=2", "training.batch_tokens=200"]
START = Path("best", "00000000")


@pytest.fixture(scope="module")
def text(corpus, tmp_path_factory):
    folder = shutil.copytree(corpus, tmp_path_factory.mktemp("new") / "text")
    for split, (language, (origin, letters)) in itertools.product(("train", "valid", "test"), SPELLINGS.items()):
        spelt = [line.lower().translate(letters).rstrip(".") for line in read_lines(folder / f"{split}.{origin}")]
        write_lines(folder / f"{split}.{language}", spelt, "utf-8")
    return folder


@pytest.fixture(scope="module")
def start(trained):
    return trained / "first"


def lines(text, language, split="test"):
    return list(read_lines(text / f"{split}.{language}"))


def adding(*pairs, both_ways=True, **languages):
    """Each language has its keys, in TOML."""
    corpus = f"pairs={list(pairs)}, both_ways={str(both_ways).lower()}"
    overrides = [f"data.{split}=[{{{corpus}, files='{split}.{{lang}}'}}]" for split in ("train", "valid")]
    return [*overrides, *(f"data.new_languages.{code}={{{keys}}}" for code, keys in languages.items())]


def prepared(start, text, out, *overrides):
    mnmt.prepare(tuning_recipe(start, text, *overrides), out)
    return Vocabulary.load(out / "data")


@pytest.mark.filterwarnings("ignore:translating line .* stopped at the limit")
@pytest.mark.parametrize("family", ["own", "mbart25", "nllb", "m2m100", "marian"])
def test_a_model_gains_a_script_and_is_as_it_was_until_it_trains(family, start, text, corpus, tmp_path):
    if family != "own":
        WRITERS[family](corpus, tmp_path)
        start = tmp_path / "imported"
        import_model(str(tmp_path), start)
    stage = tune(start, text, tmp_path / "run", *QUICK, *adding("de-xa", both_ways=False, xa="like='en'"))
    old, new = Model.load(start), Model.load(stage / START)
    vocabulary = new.vocabulary
    assert set(vocabulary.languages) == {*old.vocabulary.languages, "xa"}

    german, armenian = lines(text, "de"), lines(text, "xa")
    for target in (False, True):
        known = german + lines(text, "en")
        for before, after in zip(
            *(each.encode(known, target=target) for each in (old.vocabulary, vocabulary)), strict=True
        ):
            assert [row if row < len(old.vocabulary) else vocabulary.unk for row in after] == before
    encoded = vocabulary.encode(armenian, target=True)
    assert list(map(vocabulary.decode, encoded)) == armenian
    assert sum(map(len, encoded)) < 1.5 * len(" ".join(armenian).split())

    def best_three(folder, to):
        found = Translator.load(folder).hypotheses(german[:3], source="de", to=to, n=3, max_output=30)
        return [each.text for three in found for each in three], [each.log_prob for three in found for each in three]

    texts, log_probs = best_three(start, "en")
    for to in ["en"] if family == "marian" else ["en", "xa"]:  # Marian has no tag for English to start from
        assert best_three(stage / START, to) == (texts, pytest.approx(log_probs, rel=1e-5))
    trained = Model.load(stage / "snapshots" / "00000001")
    commonest = vocabulary.pieces.index("▁ել")
    assert commonest in set(new.never_output()) - set(trained.never_output())

    export_model(stage, tmp_path / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert list(map(tokenizer.tokenize, armenian)) == vocabulary.split(armenian)
    import_model(str(tmp_path / "exported"), tmp_path / "again")
    again = Vocabulary.load(tmp_path / "again")
    assert again.knows("xa")
    assert again.split(armenian, target=True) == vocabulary.split(armenian, target=True)


def test_two_languages_are_learnt_by_a_run_that_resumes(start, text, tmp_path, monkeypatch):
    settings = [*adding("en-xa", "en-xb", xa="pieces=40", xb="like='de'"), "training.learning_rate=0.01"]
    settings += ["training.keep_best=3"]
    unbroken = tune(start, text, tmp_path / "unbroken", *settings)
    with interrupted(monkeypatch, after=3):
        tune(start, text, tmp_path / "broken", *settings)
    with pytest.raises(MnmtError, match=r"data\.new_languages\.xb\.like: de → fr"):
        tune(start, text, tmp_path / "broken", *settings, "data.new_languages.xb.like=fr")
    assert torch.equal(state(tune(start, text, tmp_path / "broken", *settings)), state(unbroken))
    first, *_, last = log(unbroken, "valid")
    assert all(last[name] < first[name] for name in ("loss/en-xa", "loss/en-xb"))

    old, new = Model.load(start), Model.load(unbroken / START)
    added = new.vocabulary.pieces[len(old.vocabulary) :]
    assert added[:2] == ["<xa>", "<xb>"]
    assert all(set(piece) & set("ěřš") for piece in added[2 + 40 :])
    assert "▁děř" in added[2 + 40 :]
    tags = old.network.embedding.weight[list(old.vocabulary.codes.values())]
    assert torch.equal(new.network.embedding.weight[new.vocabulary.tag("xa")], tags.mean(0))


def test_a_source_gets_pieces_and_no_tag(start, text, tmp_path):
    stage = tune(start, text, tmp_path, *QUICK, *adding("xa-en", both_ways=False, xa=""))
    translator = Translator.load(stage)
    assert translator.languages == ["de", "en", "fr"]
    assert translator.score(lines(text, "xa")[:1], lines(text, "en")[:1], source="xa", to="en")[0].log_prob < 0
    assert "ա" in Vocabulary.load(stage).pieces


def test_criss_mines_for_a_language_that_came_as_monolingual_text(start, text, tmp_path):
    monolingual = "data.monolingual=[{languages=['en', 'xa'], files='train.{lang}', join=1}]"
    settings = [monolingual, "data.new_languages.xa={}", "stages.tuned.denoising=1", "training.updates=1"]
    settings += ["criss={pairs=['en-xa'], rounds=1, threshold=0, min_pairs=2}", "decoding.beam=1"]
    run_criss(tuning_recipe(start, text, *settings), tmp_path, "cpu", False)
    final = Model.load(tmp_path / "final")
    assert "xa-en" in final.card.directions
    assert final.vocabulary.pieces == Vocabulary.load(tmp_path / "tuned").pieces


def test_a_character_of_the_old_text_or_a_rare_one_stays_as_its_bytes(start, text, tmp_path):
    folder = shutil.copytree(text, tmp_path / "text")
    write_lines(folder / "train.en", [f"{line} 7" for line in lines(text, "en", "train")[:-1]] + ["ř"], "utf-8")
    write_lines(folder / "train.xb", [f"{line} 7" for line in lines(text, "xb", "train")[:-1]] + ["ž"], "utf-8")
    vocabulary = prepared(start, folder, tmp_path / "run", *adding("en-xb", xb=""))
    assert [character in vocabulary.pieces for character in "7žř"] == [False, False, True]


def test_the_advice_on_an_unknown_language_works_and_no_character_stays_unknown(text, tmp_path):
    run = functools.partial(prepared, FIXTURES / "m2m100", text, tmp_path / "run")
    short = tmp_path / "short"
    short.mkdir()
    for split, language in itertools.product(("train", "valid"), ("en", "xa")):
        write_lines(short / f"{split}.{language}", [line[:7] for line in lines(text, language, split)], "utf-8")
    with pytest.raises(MnmtError, match=r"unknown language 'xa'.*To add it, write \[data\.new_languages\.xa\]"):
        run(f"data.folder={short}", *adding("en-xa"))
    vocabulary = run(f"data.folder={short}", *adding("en-xa", xa="pieces=3"))
    shard = PreparedData(tmp_path / "run/data").manifest.shards[0]
    assert (shard.unknown, "ե" in vocabulary.pieces) == (0, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (adding("en-de", xa=""), "new_languages has xa, but neither train nor monolingual has text in it"),
        (adding("en-xa", xa="like='es'"), r"new_languages\.xa\.like: unknown language 'es'"),
        (adding("en-de", de="like='fr'"), "de has a tag already"),
        (adding("xa-en", both_ways=False, xa="like='fr'"), "xa is only a source, and so gets no tag"),
        (adding("en-xa", xa="piece=3"), "did you mean 'pieces'"),
        ([*adding("en-xa", xa=""), "training.freeze=['embedding']"], 'take "embedding" out of freeze'),
        ([*adding("en-xa", xa=""), "stages={}"], "needs a stage to train them"),
    ],
)
def test_what_cannot_be_added_is_refused(start, text, tmp_path, overrides, message):
    with pytest.raises(MnmtError, match=message):
        prepared(start, text, tmp_path, *overrides)
    assert not (tmp_path / "data").exists()


def test_new_languages_need_an_initial_model(text):
    with pytest.raises(MnmtError, match="adds languages to an initial_model, and there is none"):
        tuning_recipe(None, text, *adding("en-xa", xa=""))


def plain_merges(words, characters):
    """BPE as the textbook has it, counting afresh for each merge."""
    words = [(list(word), count) for word, count in words.items()]
    while True:
        counts = collections.Counter()
        for word, count in words:
            for piece in map("".join, itertools.pairwise(word)):
                if characters & set(piece):
                    counts[piece] += count
        if not counts:
            return
        best = min(counts, key=lambda piece: (-counts[piece], piece))
        yield best, counts[best]
        for word, _ in words:
            for place in range(len(word)):
                if "".join(word[place : place + 2]) == best and place + 1 < len(word):
                    word[place : place + 2] = [best]


@pytest.mark.parametrize("seed", range(10))
def test_merges_are_the_textbooks(seed):
    rng = random.Random(seed)
    words = {tuple(rng.choices(["a", "b", "ab", "ž", "ř"], k=rng.randint(1, 8))): rng.randint(1, 5) for _ in range(20)}
    assert list(learn_merges(words, set("žř"))) == list(plain_merges(words, set("žř")))
