"""A CRISS run that is stopped, changed or entered twice."""

import dataclasses
import shlex
import shutil

import pytest

from mnmt import MnmtError
from mnmt.criss import checks
from mnmt.criss.record import Record
from mnmt.model.folder import Model, weights_digest
from mnmt.support import storage
from mnmt.training import capacity
from mnmt.training.footprint import footprint
from toy_criss import criss, invoke, rows


def test_a_run_that_is_cut_off_at_each_step_resumes_there(text, unbroken, tmp_path, monkeypatch):
    cuts = ["fr.txt", "report.md", "round-1/de.npy", "round-1/candidates.en-fr.tsv"]
    cuts += ["round-2/train.en-fr.tsv", "final/model.json"]
    replacing = storage.replacing
    written = []

    def cut_off(path):
        if cuts and path.match(cuts[0]):
            del cuts[0]
            raise KeyboardInterrupt
        written.append(path)
        return replacing(path)

    monkeypatch.setattr(storage, "replacing", cut_off)
    while cuts:
        with pytest.raises(KeyboardInterrupt):
            criss(text, tmp_path)
    criss(text, tmp_path)
    assert weights_digest(tmp_path / "final") == weights_digest(unbroken / "final")
    assert (tmp_path / "report.md").read_bytes() == (unbroken / "report.md").read_bytes()
    costly = [path for path in written if path.suffix == ".npy" or path.match("candidates.*")]
    assert len(costly) == len(set(costly)) == 2 * (3 + 2)
    assert sum(path.name == "last.safetensors" for path in written) == 3 * 4 + 2  # a round saves its start too


def test_a_second_command_cannot_enter_a_run_that_is_going(text, tmp_path, monkeypatch):
    def meanwhile(*_, **__):
        with pytest.raises(MnmtError, match="another process is writing"):
            criss(text, tmp_path, "criss.rounds=5")
        raise KeyboardInterrupt

    monkeypatch.setattr("mnmt.training.run.train_stages", meanwhile)
    with pytest.raises(KeyboardInterrupt):
        criss(text, tmp_path)


def test_too_few_pairs_stop_the_run_and_its_advice_works(text, unbroken, tmp_path):
    with pytest.raises(MnmtError, match=r"(?s)round-2 mined 0 en-de pairs above 9.*#{40}.*lower criss.threshold"):
        criss(text, tmp_path, "criss.threshold=['auto', 9]", "criss.fill_to=0")
    assert not (tmp_path / "round-2/training").exists()
    assert not (tmp_path / "final").exists()
    before = (tmp_path / "round-2/en.npy").stat().st_mtime_ns
    with pytest.raises(MnmtError, match="round-2 mined 7 en-de pairs"):
        criss(text, tmp_path, "criss.threshold=['auto', 9]", "criss.fill_to=7", allow_changes=True)
    criss(text, tmp_path, allow_changes=True)
    assert weights_digest(tmp_path / "final") == weights_digest(unbroken / "final")
    assert (tmp_path / "round-2/en.npy").stat().st_mtime_ns == before


def test_longer_pretraining_after_too_few_pairs_is_mined_afresh(text, unbroken, tmp_path):
    with pytest.raises(MnmtError, match="round-1 mined 0"):
        criss(text, tmp_path, "criss.threshold=9", "criss.fill_to=0", "stages.pretrained.updates=2")
    criss(text, tmp_path, "criss.rounds=1", allow_changes=True)
    for name in ("round-0", "round-1"):
        assert Record.load(tmp_path / name) == Record.load(unbroken / name)


def test_a_start_stage_that_is_added_later_is_trained_but_not_once_the_rounds_have_begun(text, tmp_path):
    with pytest.raises(MnmtError, match="round-1 mined 0"):
        criss(text, tmp_path, "criss.threshold=9", "criss.fill_to=0")
    stages = "pretrained = {denoising = 0.5}, %sstart = {start_from = 'pretrained'}"
    criss(text, tmp_path, f"stages={{{stages % ''}}}", "criss.rounds=1")
    assert Record.load(tmp_path / "round-1").weights != weights_digest(tmp_path / "pretrained")
    with pytest.raises(MnmtError, match=r"stages\.more is new"):
        criss(text, tmp_path, f"stages={{{stages % 'more = {}, '}}}")


def test_changes_to_a_run(text, unbroken, tmp_path):
    out, changed = shutil.copytree(unbroken, tmp_path / "moved"), shutil.copytree(text, tmp_path / "text")
    with pytest.raises(MnmtError, match=r"round 1 .* other settings. Changed: criss.k: 4 → 3"):
        criss(text, out, "criss.k=3")
    (changed / "mono.fr").write_text("Autre chose.\nEncore.\n")
    with pytest.raises(MnmtError, match=r"another run. Changed: the text of .*mono\.fr"):
        criss(changed, out)
    criss(tmp_path / "gone", out, "criss.rounds=3", "criss.max_pairs=20", allow_changes=True)
    assert [len(rows(out / f"round-{number}/train.en-de.tsv")) > 20 for number in (1, 2, 3)] == [True, True, False]
    assert weights_digest(out / "final") == weights_digest(out / "round-3/training/model")
    moved = out.rename(tmp_path / "again")
    invoke("evaluate", moved / "round-1/training/model", "--valid", "--device=cpu")
    out = criss(text, moved, "criss.rounds=1", "decoding.beam=2")
    assert Model.load(out / "final").card.decoding.beam == Record.load(out / "round-0").scoring["beam"] == 2
    shutil.rmtree(out / "round-1")
    with pytest.raises(MnmtError, match="round-2 was made from a round that is gone"):
        criss(text, out)


@pytest.mark.parametrize(("table", "gone"), [("stages.pretrained", "round-*"), ("criss.training", "round-2")])
def test_a_recipe_that_training_refuses_leaves_no_trace(text, unbroken, tmp_path, table, gone):
    out = shutil.copytree(unbroken, tmp_path / "run")
    record = Record.load(out / "round-1")
    record.scores = None
    record.save(out / "round-1")
    for folder in out.glob(gone):
        shutil.rmtree(folder)
    with pytest.raises(MnmtError, match="gives only"):
        criss(text, out, f"{table}.validation.best_by=loss/xx", allow_changes=True)
    criss(text, out)
    assert weights_digest(out / "final") == weights_digest(unbroken / "final")


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_round_that_cannot_fit_is_told_a_way_out_before_it_mines(text, tmp_path, monkeypatch, is_foreseen):
    check = capacity.check_stage_fits
    if not is_foreseen:  # as where a method keeps more than can be known before it has its pairs
        monkeypatch.setattr(checks, "check_rounds_fit", lambda *_: None)

    def with_room_for_half_a_batch(job, machine, *others, **options):
        half = dataclasses.replace(job, stage=job.stage.model_copy(update={"batch_tokens": 1024}))
        check(job, machine._replace(memory=footprint(half, machine).total), *others, **options)

    monkeypatch.setattr(capacity, "check_stage_fits", with_room_for_half_a_batch)
    monkeypatch.setattr(capacity, "_DOUBT", 0)
    settings = ["criss.rounds=1", "criss.training.batch_tokens=2048"]
    with pytest.raises(MnmtError, match=r"--set criss\.training\.batch_tokens=1024") as refusal:
        criss(text, tmp_path, *settings)
    assert (tmp_path / "round-1").exists() != is_foreseen
    advised = shlex.split(str(refusal.value).splitlines()[1])[1::2]
    criss(text, tmp_path, *settings, *advised, allow_changes="--allow-changes" in str(refusal.value))
    assert (tmp_path / "final" / "model.json").exists()
