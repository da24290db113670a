"""Reading recipes, and the recipes that come with mnmt."""

import collections
import gzip
import io
import itertools
import re
import subprocess
import sys
import tarfile

import pytest
import torch
from typer.testing import CliRunner

import mnmt
from manual import ROOT, read
from mnmt import MnmtError
from mnmt.cli.main import app
from mnmt.data.corpus import find_bitexts
from mnmt.recipes import built_in_recipes
from mnmt.training.optimizer import learning_rate
from mnmt.training.stage import Stage
from tiny import RECIPE, log, make_recipe

SMALL = [
    "model.width=16",
    "model.ffn=16",
    "training.updates=1",
    "training.warmup=1",
    "training.accumulate=2",
    "training.precision=fp32",
]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=8", "model: unknown key 'widht'; did you mean 'width'"),
        ("traning.warmup=8", "unknown key 'traning'; did you mean 'training'"),
        ("training.learning_rat=1", "training: unknown key 'learning_rat'; did you mean 'learning_rate'"),
        ("stages.second.alfa=1", "stages.second: unknown key 'alfa'; did you mean 'alpha'"),
        ("stages.secnod.alpha=1", "names no stage of this recipe, which has first, second"),
        ("stages.first.alpha=1", 'stages.first sets alpha, which objective = "ce" does not use'),
        ("stages.second.objective=ce training.stop_gradient=true", "training sets stop_gradient, which"),
        ("stages.first.start_from=second", "'second' is not an earlier stage"),
        ("stages.first.updates=many", r"stages.first.updates: .*integer.*\(got 'many'\)"),
        ("model.heads=3", "multiple of heads = 3"),
        ('data.train.0.pairs=["en-pt-BR"]', "data.train.0.pairs.0: a pair is two different languages"),
        ("data.train.0.files=train.en", "needs {lang}"),
        ("data.train.5.files=x", "names no key"),
        ("training.plain=graphs", r'plain: .*such as \["a", "b"\]'),
        ("stages.first.objective=simcut", "objective: unknown name; the names are .*ce, crossconst, .*rdrop"),
        ("stages.first.terms.alignmnet=1", "did you mean 'alignment'"),
        ("version=0", "version 0.*a whole number from 1"),
        ("version=4", "version 4"),
        ('stages.first.corpora=["news"]', "corpora has .news., which is not the name of a corpus in data.train or"),
        ("data.valid.0.weight=2", "valid and test take none"),
        ("stages.second=3", "stages.second: .*valid dictionary"),
        ("stages.first.denoising=0.5", "stages.first has denoising = 0.5, so it needs data.monolingual"),
        ("data.valid=[]", "stages.first trains on pairs, so it needs data.valid"),
        ("stages.first.denoising=true", "denoising: .*valid number"),
        ("data.train.0.pairs=en-de", r"valid list, such as \["),
        ("stages={}", "has no stages"),
        ("training.noise.maks=0.5", "noise: unknown key 'maks'; did you mean 'mask'"),
        ("seed", "is not key=value"),
    ],
)
def test_mistakes(override, message):
    with pytest.raises(MnmtError, match=message):
        make_recipe(".", *override.split(" "))


def test_a_stage_overrides_the_shared_settings_and_the_command_line_overrides_both(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_bytes(b"\xef\xbb\xbf" + (RECIPE + "warmup = 9\nupdates = 7").replace("\n", "\r\n").encode())
    stages = mnmt.load_recipe(path, ["training.updates=3"]).stages.values()
    assert [(stage.warmup, stage.updates) for stage in stages] == [(4, 3), (9, 3)]


def test_noise_settings_are_merged_key_by_key():
    recipe = make_recipe(".", "stages.second.noise={mask = 0.1, span = 9}", "training.noise.span=2")
    assert [(stage.noise.mask, stage.noise.span) for stage in recipe.stages.values()] == [(0.35, 2), (0.1, 2)]


def test_built_in_recipes_are_listed_printed_and_found_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "multi30k").mkdir()  # the data's folder may well have that name
    assert CliRunner().invoke(app, ["recipe"]).stdout.split() == sorted(x.stem for x in ROOT.glob("recipes/*.toml"))
    (tmp_path / "mine.toml").write_bytes(CliRunner().invoke(app, ["recipe", "multi30k"]).stdout_bytes)
    assert (
        mnmt.load_recipe("multi30k")
        == mnmt.load_recipe("mine.toml")
        == mnmt.load_recipe(ROOT / "recipes/multi30k.toml")
    )
    with pytest.raises(MnmtError, match=r"no file multi3k, and the built-in recipes are .*multi30k"):
        mnmt.load_recipe("multi3k")


def test_schedules():
    inverse = Stage(learning_rate=1.0, warmup=4, schedule="inverse_sqrt")
    assert learning_rate(inverse, torch.tensor([1, 4, 16, 400]).double()).tolist() == [0.25, 1, 0.5, 0.1]
    linear = Stage(learning_rate=1.0, warmup=2, updates=5)
    assert learning_rate(linear, torch.arange(1, 6).double()).tolist() == [0.5, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("name", ["multi30k", "pc32"])
def test_each_recipe_starts_on_stand_in_files(tmp_path, name):
    recipe = mnmt.load_recipe(ROOT / "recipes" / f"{name}.toml", [f"data.folder={tmp_path}", *SMALL])
    for bitext in find_bitexts([*recipe.data.train, *recipe.data.valid], tmp_path):
        for path in bitext.paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            text = f"one {path.name}\ntwo words {path.name}\n".encode()
            path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    mnmt.train(recipe, tmp_path / "run")
    assert log(tmp_path / "run" / "final")[0]["kl"] > 0
    assert mnmt.Translator.load(tmp_path / "run" / "final").languages


def test_the_built_in_recipes_keep_text_as_it_is_written():
    assert {mnmt.load_recipe(name).data.normalization for name in built_in_recipes()} == {"lossless"}


@pytest.mark.parametrize("name", ["iwslt17", "iwslt17-methods", "pc32", "criss-mbart"])
def test_the_papers_recipes_leave_nothing_to_be_fitted(name):
    recipe = mnmt.load_recipe(name)
    assert recipe.initial_model or recipe.first_weights == "xavier"
    for stage in recipe.stages.values() or [recipe.criss.training]:
        assert stage.optimizer == "torch"
        assert {"optimizer", "learning_rate", "schedule", "clip", "batch_tokens", "updates"} <= stage.model_fields_set


def directions_of(bitexts):
    forward = [f"{bitext.first}-{bitext.second}" for bitext in bitexts]
    return forward + [f"{bitext.second}-{bitext.first}" for bitext in bitexts if bitext.both_ways]


def test_pc32_has_the_papers_test_sets(tmp_path):
    opus = ["ar", "de", "fr", "nl", "ru", "zh"]
    for first, second in itertools.combinations(opus, 2):
        folder = tmp_path / f"opus-100-corpus/v1.0/zero-shot/{first}-{second}"
        folder.mkdir(parents=True)
        for language in (first, second):
            (folder / f"opus.{first}-{second}-test.{language}").write_text(language)
    sets = collections.defaultdict(list)
    for bitext in find_bitexts(mnmt.load_recipe("pc32").data.test, tmp_path):
        sets[bitext.name].append(bitext)

    assert sorted(directions_of(sets["opus"])) == [f"{x}-{y}" for x in opus for y in opus if y not in (x, "nl")]
    assert all(list(bitext) == [bitext.languages] for bitext in sets["opus"])
    assert [bitext.second for bitext in sets["wmt"]] == ["es", "fi", "fr", "tr"]
    assert directions_of(sets["wmt-ro"]) == ["en-ro", "ro-en"]


def as_tgz(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


def write_iwslt17_download(folder):
    """Archives within archives, laid out as the two downloads are. A sentence names its file."""

    def xml(sentence):
        return (
            f'<?xml version="1.0"?>\n<mteval>\n<title>x</title>\n<seg id="1"> {sentence} </seg>\n</mteval>\n'.encode()
        )

    talks = {}
    tests = {"2017-01-mted-test/texts/de/en/._de-en.tgz": b"\0"}  # as macOS leaves them
    for first, second in itertools.permutations(["en", "de", "it", "nl", "ro"], 2):
        pair = f"{first}-{second}"
        for language in (first, second):
            talk = f"<doc>\n<url>x</url>\n<talkid>1</talkid>\n train {pair} {language}\n</doc>\n"
            talks[f"DeEnItNlRo-DeEnItNlRo/train.tags.{pair}.{language}"] = talk.encode()
            for year in ("dev2010", "tst2010"):
                talks[f"DeEnItNlRo-DeEnItNlRo/IWSLT17.TED.{year}.{pair}.{language}.xml"] = xml(f"{year} {language}")
        source = {f"{pair}/IWSLT17.TED.tst2017.mltlng.{pair}.{first}.xml": xml(f"{first} into {second}")}
        tests[f"2017-01-mted-test/texts/{first}/{second}/{pair}.tgz"] = as_tgz(source)
    inner = "2017-01-trnmted/texts/DeEnItNlRo/DeEnItNlRo/DeEnItNlRo-DeEnItNlRo.tgz"
    (folder / "2017-01-trnmted.tgz").write_bytes(as_tgz({inner: as_tgz(talks)}))
    (folder / "2017-01-mted-test.tgz").write_bytes(as_tgz(tests))


def test_iwslt17_reads_the_download_as_its_notes_unpack_it(tmp_path, capsys):
    folder = tmp_path / "download"
    folder.mkdir()
    write_iwslt17_download(folder)
    recipe = mnmt.load_recipe("iwslt17", [f"data.folder={folder}", *SMALL])
    with pytest.raises(MnmtError, match="unpack any tar archive"):
        mnmt.prepare(recipe, tmp_path / "run")
    for command in re.findall(r"^#   (.*tar xzf.*)", read("recipes/iwslt17.toml"), re.MULTILINE):
        subprocess.run(command, shell=True, check=True, cwd=folder)

    mnmt.train(recipe, tmp_path / "run")
    assert "warning" not in capsys.readouterr().err
    assert log(tmp_path / "run" / "final")[0]["kl"] > 0
    train, valid, test = (find_bitexts(getattr(recipe.data, split), folder) for split in ("train", "valid", "test"))
    assert list(train[0]) == [("train en-de en", "train en-de de")]
    assert [x for bitext in valid if bitext.second == "ro" for _, x in bitext] == ["dev2010 ro", "tst2010 ro"]
    assert len(set(directions_of(test))) == 20
    for bitext in test:
        assert list(bitext) == [(f"{bitext.first} into {bitext.second}", f"{bitext.second} into {bitext.first}")]


def test_the_manuals_table_of_keys_is_up_to_date():
    subprocess.run([sys.executable, ROOT / "scripts" / "recipe_keys.py", "--check"], check=True)


def test_printing_a_recipe_does_not_load_torch():
    program = "import sys; sys.modules['torch'] = None; from mnmt.cli.main import main; main()"
    assert b"[stages.final]" in subprocess.check_output([sys.executable, "-c", program, "recipe", "multi30k"])
