"""Fine-tuning on text with characters that the initial model lacks never teaches `<unk>`."""

import functools
import re
import shutil

import ctranslate2
import pytest
import sentencepiece
import torch
import transformers
from small_checkpoints import WRITERS

import mnmt
from mnmt import MnmtError, Translator
from mnmt.conversion.ctranslate import export
from mnmt.conversion.exporting import export_model
from mnmt.conversion.importing import import_model
from mnmt.data.new_pieces import appended, unknown_in
from mnmt.data.prepared import PreparedData
from mnmt.data.text import read_lines, write_lines
from mnmt.data.vocabulary import Vocabulary
from mnmt.data.vocabulary_extras import model_proto
from mnmt.decoding.job import Job
from mnmt.methods.back_translation import BackTranslation
from mnmt.model.folder import Model
from tiny import state
from tuning import interrupted, tune, tuning_recipe

pytestmark = pytest.mark.filterwarnings("ignore:.*stopped at the limit")
ONE_WAY = [
    f"data.{each}=[{{pairs=['de-en'], both_ways=false, files='{each}.{{lang}}'}}]" for each in ("train", "valid")
]
MONOLINGUAL = "data.monolingual=[{languages=['en'], files='more.en', join=1}]"
FROZEN = "training.freeze=['embedding']"
#: The small Marian has a row for ☃, which neither of its splitters knows.
PAIRS = [("Der Hund.", "the’dog"), ("Der Hund ☃☃.", "the’’dog ☃☃"), ("Der ж.", "The dog."), ("Der Hund.", "The cat.")]


@pytest.fixture(scope="module")
def imported(corpus, tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("family")
        WRITERS[family](corpus, folder)
        import_model(str(folder), folder / "ours")
        return folder / "ours"

    return make


def write_pairs(folder, split, pairs):
    for language, lines in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
        write_lines(folder / f"{split}.{language}", lines, "utf-8")


@pytest.fixture
def text(tmp_path):
    folder = tmp_path / "text"
    folder.mkdir()
    write_pairs(folder, "train", PAIRS)
    write_pairs(folder, "valid", [("Der König.", "the’king"), ("Hund Hund.", "dog ∞"), ("König.", "dog dog")])
    write_lines(folder / "more.en", ["The dog §.", "The § king dog.", "The dog dog.", "The king king."], "utf-8")
    return folder


def prepared(start, text, out, *overrides):
    mnmt.prepare(tuning_recipe(start, text, *ONE_WAY, *overrides), out)
    data = PreparedData(out / "data")
    for split in ("train", "valid"):
        for stream in data.streams(split) + data.text_streams(split):
            assert data.vocabulary.unk not in stream.tokens
    return data


@pytest.mark.parametrize("family", ["mbart25", "nllb", "m2m100", "marian"])
def test_a_character_gets_a_piece_which_is_learnt_and_exported(family, imported, text, tmp_path, capsys):
    start = imported(family)
    old = Vocabulary.load(start)
    data = prepared(start, text, tmp_path / "prepared", MONOLINGUAL)
    assert re.search("would be <unk>: .*'’' × 3", capsys.readouterr().err)
    assert set("’ж§") <= set(data.vocabulary.pieces[len(old) :])
    assert [(shard.pairs, shard.unknown) for shard in data.manifest.shards] == [(4, 0), (2, 1)]  # only valid has ∞
    assert data.manifest.monolingual[0].examples == 4
    known = [line for line in read_lines(text / "more.en") if old.unk not in old.encode([line], target=True)[0]]
    assert data.vocabulary.encode(known, target=True) == old.encode(known, target=True)

    write_pairs(text, "train", PAIRS[:1])
    write_pairs(text, "valid", [("Der Hund Hund.", "the’dog dog")])
    settings = [*ONE_WAY, "model.dropout=0", "training.learning_rate=0.004", "training.validate_every=150"]
    settings += ["training.validation.best_by=update", "training.validation.keep_start=false"]
    stage = tune(start, text, tmp_path / "run", *settings, "training.updates=150", "training.save_every=150")
    assert Translator.load(stage, device="cpu").translate(["Der Hund."], source="de", to="en") == ["the’dog"]

    export_model(stage, tmp_path / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    ids = tokenizer(text_target="the’dog", add_special_tokens=False).input_ids if family == "marian" else None
    assert tokenizer.decode(ids or tokenizer.encode("the’dog"), skip_special_tokens=True) == "the’dog"
    assert import_model(str(tmp_path / "exported"), tmp_path / "again").vocabulary.knows("en")

    export(stage, tmp_path / "ct2")
    vocabulary = Vocabulary.load(stage)
    splitter = tmp_path / "ct2" / ("source.spm" if vocabulary.splitters else "vocabulary.model")
    pieces = sentencepiece.SentencePieceProcessor(str(splitter)).encode("Der Hund.", out_type=str)
    prefix = []
    if family != "marian":
        german, *prefix = (vocabulary.pieces[vocabulary.tag(language)] for language in ("de", "en"))
        pieces = [*pieces, "</s>", german] if family == "mbart25" else [german, *pieces, "</s>"]
    (result,) = ctranslate2.Translator(str(tmp_path / "ct2")).translate_batch([pieces], [prefix], beam_size=1)
    assert vocabulary.decode(list(map(vocabulary.pieces.index, result.hypotheses[0]))) == "the’dog"

    write_pairs(text, "train", [("Der Hund.", "the’dog‽")])
    twice = Vocabulary.load(tune(stage, text, tmp_path / "twice", *ONE_WAY, "training.updates=1"))
    assert twice.pieces == [*vocabulary.pieces, "‽"]
    assert twice.notes.first_added == len(old)


def test_marian_gains_what_either_splitter_makes_of_pairs_that_go_both_ways(imported, text, tmp_path):
    """The splitter of targets lacks H, which has a row. So a run of them is `<unk>` as a target alone."""
    start = imported("tagged marian")
    old = Vocabulary.load(start)
    assert [old.unk in old.encode(["HH"], target=target)[0] for target in (False, True)] == [False, True]
    write_pairs(text, "train", [("HH", "dog")])
    write_pairs(text, "valid", [("Hund", "king")])
    mnmt.prepare(tuning_recipe(start, text), tmp_path / "run")
    data = PreparedData(tmp_path / "run/data")
    assert [data.vocabulary.decode(stream.pair(0)[1].tolist()) for stream in data.streams("train")] == ["HH", "dog"]


def test_a_splitters_piece_that_gains_a_row_stays_out_of_the_other_splitter(imported):
    old = Vocabulary.load(imported("marian"))
    sources = [each.piece for each in model_proto(old.splitters.source).pieces if len(each.piece) > 3]
    piece = next(
        piece
        for piece in sources[3:]
        if piece[0] == "▁" and piece.islower() and not old.splitters.has(piece, target=True)
    )
    table = model_proto(old.serialized)
    table.pieces[old.pieces.index(piece)].piece += piece  # so it has no row, and its characters are still old
    old = Vocabulary(table.SerializeToString())
    word = [piece.replace("▁", " ")]
    assert list(unknown_in(word, old, is_target=False)) == [piece]
    grown = appended(old, {piece: 0.5})
    assert grown.encode(word) == [[len(old)]]
    assert grown.split(word, target=True) == old.split(word, target=True)


def test_an_untrained_piece_is_banned_in_an_export_and_in_its_import(imported, text, tmp_path):
    stage = tune(imported("m2m100"), text, tmp_path / "run", *ONE_WAY, "training.keep_best=9") / "best" / "00000000"
    export_model(stage, tmp_path / "exported")
    row = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported").convert_tokens_to_ids("’")
    assert row in transformers.GenerationConfig.from_pretrained(tmp_path / "exported").suppress_tokens
    again = import_model(str(tmp_path / "exported"), tmp_path / "again", trim_to=["The dog."])
    assert again.vocabulary.pieces.index("’") in again.never_output()


@pytest.mark.parametrize("reason", ["frozen", "teacher"])
def test_what_cannot_be_learnt_is_left_out_and_counted(reason, imported, text, tmp_path, capsys):
    start = imported("nllb")
    settings = [FROZEN] if reason == "frozen" else ["stages.tuned.objective=distill", f"stages.tuned.teacher={start}"]
    data = prepared(start, text, tmp_path / "run", MONOLINGUAL, *settings)
    assert data.vocabulary.pieces == Vocabulary.load(start).pieces
    assert [shard.unknown for shard in [*data.manifest.shards, *data.manifest.monolingual]] == [3, 2, 2]
    log = " ".join(capsys.readouterr().err.split())
    assert "3 for what the vocabulary lacks and this run cannot learn ('☃' × 4, '’' × 3, 'ж' × 1)" in log

    write_pairs(text, "train", PAIRS[:1])
    with pytest.raises(MnmtError, match=r"0 pairs kept.* 1 for what the vocabulary lacks"):
        prepared(start, text, tmp_path / "none", *settings)


def test_back_translation_splits_a_sentence_by_its_role_and_drops_one_with_unk(imported, corpus, tmp_path, monkeypatch):
    made = []
    translate = BackTranslation._translate

    def noted(self, orders):
        found = translate(self, orders)
        made.extend(found.values())
        return found

    monkeypatch.setattr(BackTranslation, "_translate", noted)
    monkeypatch.setattr(Job, "translate", lambda _, lines: [["the dog", "the ∞"][i % 2] for i in range(len(lines))])
    settings = ["data.train=[{pairs=['en-de', 'en-fr'], files='train.{lang}'}]", "training.updates=1"]
    settings += ["training.back_translation={share=0.5, forward_share=1, renew_every=30}"]
    vocabulary = Vocabulary.load(tune(imported("tagged marian"), corpus, tmp_path, *settings))
    wanted = {(role, *vocabulary.encode(["the dog"], target=role)[0]) for role in (False, True)}
    assert {(each.is_target, *each.pieces) for each in made} == wanted


def test_a_control_character_gets_no_piece(imported, text, tmp_path):
    write_pairs(text, "train", [*PAIRS, ("Der Hund Hund Hund.", "The\a dog.")])
    data = prepared(imported("m2m100"), text, tmp_path / "run")
    assert "\a" not in data.vocabulary.pieces
    assert data.manifest.shards[0].unknown == 1


def test_a_student_gains_the_pieces_that_its_teacher_did(imported, text, tmp_path):
    start = imported("nllb")
    teacher = tune(start, text, tmp_path / "teacher", *ONE_WAY)
    distilling = ["stages.tuned.objective=distill", f"stages.tuned.teacher={teacher}"]
    student = tune(start, text, tmp_path / "student", *ONE_WAY, *distilling)
    assert Vocabulary.load(student).pieces == Vocabulary.load(teacher).pieces != Vocabulary.load(start).pieces


def test_prepared_data_stays_as_it_is_and_its_new_pieces_are_never_frozen_untrained(
    imported, text, tmp_path, monkeypatch
):
    start = shutil.copytree(imported("nllb"), tmp_path / "start")
    run = functools.partial(tune, start, text)
    prepared(start, text, tmp_path / "small", FROZEN)
    assert len(Model.load(run(tmp_path / "small", *ONE_WAY)).vocabulary) == len(Vocabulary.load(start))

    prepared(start, text, tmp_path / "broken")
    with pytest.raises(MnmtError, match=r"stages\.tuned freezes the embedding, and the data has new pieces"):
        run(tmp_path / "broken", *ONE_WAY, FROZEN)
    with interrupted(monkeypatch, after=3):
        run(tmp_path / "broken", *ONE_WAY)
    assert torch.equal(state(run(tmp_path / "broken", *ONE_WAY)), state(run(tmp_path / "unbroken", *ONE_WAY)))
