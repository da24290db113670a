"""The manual's recipes, commands and Python, run as they are written."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from manual import ROOT, blocks, read, section
from mnmt import MnmtError, losses, methods
from mnmt.cli.main import app
from mnmt.data.toy import write_toy_corpus
from mnmt.training import chosen
from tiny import log

WALKTHROUGH = "docs/walkthrough.md"
ARCHITECTURE = "docs/architecture.md"
#: Added to each `mnmt train`, so that it takes about a second.
SHRINK = [
    "data.vocab_size=500",
    "data.max_length=40",
    "model.width=16",
    "model.ffn=32",
    "training.batch_tokens=400",
    "training.precision=fp32",
    "training.updates=6",
    "training.warmup=2",
    "training.log_every=1",
]


def shell(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE).stdout


def run_line(line):
    """Runs a line of shell. `mnmt` runs in this process, which has already imported torch."""
    match = re.fullmatch(r"(?:(?P<feed>.*) \| )?mnmt (?P<arguments>.*?)(?: > (?P<file>\S+))?", line)
    if match is None:
        shell(line)
        return
    arguments = shlex.split(match["arguments"])
    if arguments[0] == "train":
        arguments += [f"--set={setting}" for setting in SHRINK]
    piped = shell(match["feed"]) if match["feed"] else None
    result = CliRunner().invoke(app, arguments, input=piped, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    if match["file"]:
        Path(match["file"]).write_bytes(result.stdout_bytes)


def run_commands(text):
    for block in blocks(text, "sh"):
        for line in block.splitlines():
            run_line(line)


def add_to_recipe(text):
    with Path("recipe.toml").open("a", encoding="utf-8") as recipe:
        recipe.writelines(blocks(text, "toml"))


def walkthrough_steps():
    """The numbered sections."""
    return re.split(r"^## \d+\. ", read(WALKTHROUGH), flags=re.MULTILINE)[1:]


def count_lines(path):
    return Path(path).read_bytes().count(b"\n")


@pytest.fixture
def _two_files(tmp_path, monkeypatch):
    """The reader's folder, with corpus.en and corpus.de."""
    write_toy_corpus(tmp_path, {"corpus": 300})
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_two_files")
def test_the_walkthrough():
    names = {}
    for step in walkthrough_steps():
        add_to_recipe(step)
        run_commands(step)
        for block in blocks(step, "python"):
            exec(block, names)

    assert [count_lines(f"text/{split}.de") for split in ("train", "valid", "test")] == [294, 3, 3]
    assert count_lines("translated.en") == 3
    assert len(names["translations"]) == 2
    assert read(Path("paragraph.de").absolute()) == " ".join(names["translations"]) + "\n"
    for stage in (Path("runs/mine/pretrained"), Path("runs/mine/final")):
        scores = json.loads((stage / "scores.json").read_text(encoding="utf-8"))
        assert {(score["source"], score["target"]) for score in scores["directions"]} == {("en", "de"), ("de", "en")}
        assert len(log(stage)) == 6  # the second `mnmt train` did not repeat the first stage
    assert all(line["kl"] > 0 for line in log(Path("runs/mine/final")))


@pytest.mark.usefixtures("_two_files")
def test_the_example_method(tmp_path):
    page = section(ARCHITECTURE, "Adding a method")
    (source,) = blocks(page, "python")
    (tmp_path / "pull.py").write_text(source, encoding="utf-8")
    run_commands(walkthrough_steps()[0])
    add_to_recipe(read(WALKTHROUGH))
    arguments = shlex.split(blocks(page, "sh")[0])[1:]
    with_only(tmp_path, *arguments, *(f"--set={each}" for each in SHRINK), others=methods.__path__).check_returncode()

    lines = log(Path("runs/pull/final"))
    assert len(lines) == 6
    for line in lines:
        assert line["pull"] > 0
        assert line["loss"] == pytest.approx(line["ce"] + 0.25 * line["kl"] + 0.1 * line["pull"], rel=1e-5)
    stages = json.loads(Path("runs/pull/run.json").read_bytes())["recipe"]["stages"]
    assert stages["final"]["pull_margin"] == 0.5
    assert chosen.RecipeStage(**stages["pretrained"]).terms == {}  # here there is no such method


def test_a_method_cannot_take_a_key_that_is_taken(tmp_path, monkeypatch):
    (source,) = blocks(section(ARCHITECTURE, "Adding a method"), "python")
    monkeypatch.setattr(methods, "__path__", [str(tmp_path), *methods.__path__])
    for key in ("power", "distill_beta"):
        (tmp_path / "pull.py").write_text(source.replace("pull_margin", key), encoding="utf-8")
        with pytest.raises(MnmtError, match=f"declares the key {key}, which a stage has already"):
            chosen._find()
        del sys.modules["mnmt.methods.pull"]


@pytest.mark.usefixtures("_two_files")
def test_the_trainer_runs_without_any_method_and_names_an_unfinished_one(tmp_path, monkeypatch):
    run_commands(walkthrough_steps()[0])
    add_to_recipe(read(WALKTHROUGH))
    with_only(tmp_path, "train", "recipe.toml", "--out=bare", *(f"--set={each}" for each in SHRINK)).check_returncode()
    assert all(line["kl"] > 0 for line in log(Path("bare/final")))

    (tmp_path / "draft.py").write_text("", encoding="utf-8")
    monkeypatch.setattr(methods, "__path__", [str(tmp_path)])
    with pytest.raises(MnmtError, match=r"draft\.py sets no METHOD\. Set it"):
        chosen._find()
    del sys.modules["mnmt.methods.draft"]


def with_only(folder, *arguments, others=()):
    """Runs mnmt in a new process, which finds its methods in these folders."""
    program = f"import mnmt.methods as m; m.__path__ = {[str(folder), *others]}; import mnmt.__main__"
    return subprocess.run([sys.executable, "-c", program, *arguments])


def test_the_architectures_files_and_functions_exist():
    page = read(ARCHITECTURE).replace("NAME", "add_norm")
    for path in re.findall(r"`((?:csrc|kernels|tests|mnmt)/[\w./]+)`", page):
        assert (ROOT / path).exists() or path.endswith("/pull.py"), path
    places = re.findall(r'^\| (?:`"\w+"`|\d+) \| `(\S+)` \| `(\w+)` \|', page, flags=re.MULTILINE)
    assert places
    for path, function in places:
        assert f" {function}(" in read(path)


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```$", "", read(page), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_resolves_and_the_readme_lists_every_page():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)
    for page in ROOT.glob("docs/*.md"):
        assert f"](docs/{page.name}) |" in read("README.md")


def loss_inputs():
    """Everything that the pages' Python takes as given."""
    embedding = torch.nn.Embedding(11, 8)
    hidden = torch.randn(2, 5, 8, requires_grad=True)
    copy_hidden = torch.randn(2, 5, 8, requires_grad=True)
    return {
        "embedding": embedding,
        "weight": embedding.weight,
        "bias": torch.zeros(11),
        "hidden": hidden,
        "copy_hidden": copy_hidden,
        "paired_hidden": copy_hidden,
        "logits": hidden @ embedding.weight.T,
        "copy_logits": copy_hidden @ embedding.weight.T,
        "teacher_logits": torch.randn(2, 5, 11),
        "teacher_hidden": torch.randn(2, 5, 12),
        "teacher_weight": torch.randn(11, 12),
        "target": torch.randint(11, (2, 5)),
        "pad": 0,
        "options": {"label_smoothing": 0.1},
    }


@pytest.mark.parametrize("page", ["README.md", "docs/losses.md"])
def test_the_losses_python(page):
    found = blocks(read(page), "python")
    assert found
    for block in found:
        names = loss_inputs()
        if "import" not in block:  # a list of signatures, with `...` for weights that have no default
            names |= {name: getattr(losses, name) for name in losses.__all__}
            block = block.replace("_weights=...", "_weights=(1.0, 0.5)")
        exec(block, names)
        if "loss" in names:
            names["loss"].backward()
            assert names["weight"].grad.isfinite().all()
