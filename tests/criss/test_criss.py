"""The rounds of CRISS, on a toy corpus."""

import json

import numpy as np
import pytest
import torch

import mnmt
from forked import run_python
from mnmt.criss import candidates, selection
from mnmt.criss.record import Record
from mnmt.data.sources import Bitext
from mnmt.data.text import read_lines, write_lines
from mnmt.mining.embedding.encoders import Encoder, load_encoder
from mnmt.mining.embedding.similarity import accuracies
from mnmt.mining.embedding.whitening import whitened
from mnmt.model.folder import weights_digest
from mnmt.support import storage
from mnmt.support.world import World
from tiny import log
from toy_criss import RECIPE, criss, invoke, rows, until_round_1_has_mined


def test_the_report_scores_the_mining_against_gold_pairs(text, unbroken, tmp_path, plots):
    """Gold is every other one of the first 80 pairs, and ten more. The cap keeps the first 20."""
    gold = [*list(read_lines(unbroken / "round-1/train.en-de.tsv"))[:80:2], *(f"x{i}\ty{i}" for i in range(10))]
    write_lines(tmp_path / "gold", gold, "utf-8")
    settings = ["criss.pairs=['en-de']", "criss.max_pairs=[20, 25]", f"criss.gold={tmp_path / 'gold'}"]
    out = criss(text, tmp_path / "out", *settings, "criss.training.objective=crossconst")
    start, first, last = (Record.load(out / f"round-{number}") for number in range(3))
    mined = first.mined["en-de"]
    assert (mined.pairs, mined.precision, mined.recall, mined.f1) == pytest.approx((20, 50, 20, 200 / 7))
    assert last.mined["en-de"].pairs == 25
    assert log(out / "round-2/training/model")[0]["kl"] > 0
    report = (out / "report.md").read_text(encoding="utf-8")
    for figure in (mined.f1, last.scores["valid"].bleu["en-de"], start.scores["valid"].retrieval["de-en"]):
        assert f" {figure:.1f} |" in report
    assert [len(call.args[1]) for call in plots.call_args_list] == [1, 2, 3, 3]  # after each round, and at the end
    plots.draw(*plots.call_args.args)
    assert (out / "report.png").read_bytes().startswith(b"\x89PNG")


def test_each_round_mines_with_the_newest_model_and_trains_from_start(unbroken):
    start, first = (weights_digest(unbroken / name) for name in ("start", "round-1/training/model"))
    assert [Record.load(unbroken / f"round-{number}").weights for number in (1, 2)] == [start, first]
    assert storage.read_json(unbroken / "round-2/training/run.json", "run")["initial_weights"] == start
    assert start == weights_digest(unbroken / "pretrained")
    assert weights_digest(unbroken / "final") == weights_digest(unbroken / "round-2/training/model")
    assert mnmt.Translator.load(unbroken / "start").directions == ["de-en", "en-de"]
    assert mnmt.Translator.load(unbroken / "final").directions == ["de-en", "en-de", "en-fr", "fr-en"]


def test_the_other_commands_read_and_reproduce_its_files(unbroken, tmp_path):
    second, english, german = unbroken / "round-2", unbroken / "text/en.txt", unbroken / "text/de.txt"
    invoke(
        "embed",
        german,
        "--encoder",
        unbroken / "round-1/training/model",
        "--output",
        tmp_path / "de.npy",
        "--whiten",
        "--device=cpu",
    )
    assert np.array_equal(np.load(tmp_path / "de.npy"), np.load(second / "de.npy"))
    embeddings = "--src-embeddings", second / "en.npy", "--trg-embeddings", second / "de.npy"
    invoke("mine", english, german, *embeddings, "--output", tmp_path / "pairs", "--device=cpu", "--threshold=0")
    assert rows(tmp_path / "pairs") == rows(second / "candidates.en-de.tsv")
    invoke("evaluate", unbroken / "final", "--valid", "--json", tmp_path / "scores.json", "--device=cpu")
    scores = json.loads((tmp_path / "scores.json").read_text())["directions"]
    assert {f"{s['source']}-{s['target']}": s["bleu"] for s in scores} == Record.load(second).scores["valid"].bleu


def test_two_ranks_mine_the_same_pairs(text, unbroken, tmp_path):
    (tmp_path / "criss.toml").write_text(RECIPE[: RECIPE.index("[stages")] + RECIPE[RECIPE.index("[criss]") :])
    options = ["--data", text, "--out", tmp_path / "out", "--device=cpu", f"--set=initial_model={unbroken / 'start'}"]
    done = run_python("-m", "mnmt", "criss", tmp_path / "criss.toml", *options, ranks=2)
    assert done.returncode == 0, done.stderr
    ours, theirs = (sorted(rows(out / "round-1/train.en-fr.tsv")) for out in (tmp_path / "out", unbroken))
    assert ours == theirs
    assert done.stdout.count("Pairs mined") == 1


def test_a_languages_index_serves_all_its_pairs(tmp_path, built):
    folder = tmp_path / "round-1"
    folder.mkdir()
    for count, language in enumerate(("en", "de", "fr"), 1024):
        write_lines(tmp_path / f"text/{language}.txt", map(str, range(count)), "utf-8")
        np.save(folder / f"{language}.npy", np.random.default_rng(count).normal(size=(count, 4)).astype(np.float32))
    for pair in ("en-de", "en-fr"):
        candidates.find(folder, pair, World(torch.device("cpu")), k=4, approximate=True)
    assert built == [1024, 1025, 1026]
    candidates.forget_searches(folder)
    assert {path.suffix for path in folder.iterdir()} == {".npy", ".tsv", ".json"}


def test_with_no_threshold_only_the_first_round_goes_below_the_estimate(unbroken):
    first, second = (Record.load(unbroken / f"round-{number}").mined["en-de"] for number in (1, 2))
    assert first.pairs == sum(first.histogram.counts) // 3
    assert first.lowest < first.estimate.threshold
    scores = [candidate.score for candidate in candidates.read(unbroken / "round-2", "en-de")]
    assert second.pairs == max(40, sum(score > second.estimate.threshold for score in scores))


def test_a_round_prints_its_estimate_and_finds_one_that_is_missing(text, unbroken, tmp_path, capsys):
    until_round_1_has_mined(text, unbroken, tmp_path, "criss.threshold=0")
    assert "estimated" not in capsys.readouterr().err
    (tmp_path / "round-1/estimate.en-de.json").unlink()
    until_round_1_has_mined(text, unbroken, tmp_path)
    printed = capsys.readouterr().err
    assert f"threshold is {candidates.read_estimate(unbroken / 'round-1', 'en-de').threshold}." in printed
    assert rows(unbroken / "round-1/train.en-de.tsv")[-1][0] in printed


def test_selection(tmp_path):
    lines = [
        "1.5\tParis!\tparis",
        "1.4\ta\tb",
        "1.3\tc\td",
        "1.2\te\tf",
        "1.15\tlong\tz",
        "1.1\tg\th",
        "1.0\ti\tj",
    ]
    write_lines(candidates.file_of(tmp_path, "en-de"), lines, "utf-8")
    write_lines(tmp_path / "seed", ["D\tC"], "utf-8")
    seed = [Bitext("de", "en", (tmp_path / "seed",), True)]

    def kept(threshold, most, validates=False, fill_to=0):
        training = selection.Training(seed, lambda sentence: sentence != "long", not validates)
        mined, _ = selection.select(tmp_path, "en-de", selection.Cut(threshold, most, fill_to), training, set())
        assert (mined.copies, sum(mined.histogram.counts)) == (2, 7)
        return "".join(x for x, _ in rows(tmp_path / "train.en-de.tsv")), mined.lowest

    assert [kept(1.0, None), kept(0, 2), kept(1.15, 3)] == [("aeg", 1.1), ("ae", 1.2), ("ae", 1.2)]
    assert kept(1.25, None, fill_to=3) == ("aeg", 1.1)  # copies and long pairs do not count towards it
    assert kept(1.15, None, fill_to=1) == ("ae", 1.2)
    assert kept(9, 2, fill_to=3) == ("ae", 1.2)
    assert (kept(0, None, validates=True), rows(tmp_path / "valid.en-de.tsv")) == (("egi", 1.0), [["a", "b"]])


def test_pooling_and_whitening_reach_the_mining_and_the_scores_even_when_set_late(text, unbroken, tmp_path):
    assert "set criss.whiten = true" in until_round_1_has_mined(text, unbroken, tmp_path, "criss.whiten=false")
    until_round_1_has_mined(text, unbroken, tmp_path, "criss.pooling=max")
    cpu = torch.device("cpu")
    plain = load_encoder(str(unbroken / "start"), cpu, "fp32", "max", tag=None)
    sentences = {language: list(read_lines(tmp_path / f"text/{language}.txt")) for language in ("en", "de")}
    encoders = {language: whitened(plain, lines) for language, lines in sentences.items()}
    assert np.load(tmp_path / "round-1/de.npy") == pytest.approx(encoders["de"].encode(sentences["de"]), abs=1e-4)

    valid = {language: list(read_lines(text / f"valid.{language}")) for language in encoders}
    embeddings = {language: encoders[language].encode(lines) for language, lines in valid.items()}
    wanted = {"-".join(direction): share for direction, share in accuracies(valid, embeddings, cpu).items()}
    assert Record.load(tmp_path / "round-0").scores["valid"].retrieval == wanted


def test_no_parallel_text_at_all(text, tmp_path, capsys):
    settings = ["data.train=[]", "data.valid=[]", "stages.pretrained.denoising=1", "criss.pairs=['en-de']"]
    settings += ["criss.training.denoising=0.3", "criss.training.back_translation={}"]
    criss(text, tmp_path, *settings, "criss.lexical=[1, 0]", "criss.warm_start=true")
    printed = capsys.readouterr().err
    assert "round 2: training on its pairs" in printed
    assert "warning" not in printed  # although the pairs that validate have sentences of the monolingual text
    train, valid = (rows(tmp_path / f"round-2/{split}.en-de.tsv") for split in ("train", "valid"))
    assert len(valid) == -(-(len(train) + len(valid)) // 100)
    assert not any(pair in train for pair in valid)
    assert mnmt.Translator.load(tmp_path / "start").directions == []
    assert log(tmp_path / "round-2/training/model", "valid")
    origins = [storage.read_json(tmp_path / f"round-{n}/training/run.json", "run")["initial_weights"] for n in (1, 2)]
    assert origins == [weights_digest(tmp_path / name) for name in ("start", "round-1/training/model")]
    assert "round before (round 1: with an induced dictionary)" in (tmp_path / "report.md").read_text("utf-8")


def test_a_warm_start_holds_out_the_same_pairs_whatever_their_ranks(tmp_path):
    training = selection.Training([], bool, has_valid=False, warm_start=True)

    def held_out(numbers):
        write_lines(candidates.file_of(tmp_path, "en-de"), (f"1.5\tx{i}\ty{i}" for i in numbers), "utf-8")
        selection.select(tmp_path, "en-de", selection.Cut(1, None), training, set())
        return sorted(rows(tmp_path / "valid.en-de.tsv"))

    first = held_out(range(300))
    assert len(first) == 3
    assert held_out(reversed(range(300))) == first


def test_an_outside_encoder_mines_the_first_round_only(text, unbroken, tmp_path):
    out = criss(
        text, tmp_path / "out", f"criss.encoder={unbroken / 'start'}", "model.width=16", "criss.pairs=['en-de']"
    )
    assert [np.load(out / f"round-{number}/en.npy").shape for number in (1, 2)] == [(600, 32), (600, 16)]
    assert f"round 1: with {unbroken / 'start'}" in (out / "report.md").read_text(encoding="utf-8")


def test_whitening_removes_the_mean_and_takes_the_root_of_each_variance():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    table = (rng.normal(size=(4000, 3)) * (9, 4, 1) @ rotation + 50).astype(np.float32)
    lines = list(map(str, range(4000)))
    result = whitened(Encoder(3, lambda lines, _: table[list(map(int, lines))]), lines).encode(lines)
    assert abs(result.mean(0)).max() < 1e-3
    assert np.cov(result @ rotation.T, rowvar=False) == pytest.approx(np.diag([9, 4, 1]), rel=0.05, abs=0.1)
