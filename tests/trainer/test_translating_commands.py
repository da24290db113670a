"""`mnmt translate` and `mnmt score`, and the manual's page on them."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from manual import blocks, without
from mnmt import MnmtError, Sampling, Translator
from mnmt.cli.main import app
from mnmt.data import text
from mnmt.decoding import files
from test_docs import run_commands
from tiny import MNMT, run

pytestmark = pytest.mark.filterwarnings("ignore:translating .* stopped at the limit")


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained / "first")


@pytest.fixture(autouse=True)
def _own_folder(trained, corpus, tmp_path, monkeypatch):
    """It holds the model, and input.txt and reference.de, whose lines are pairs."""
    shutil.copytree(trained / "first", tmp_path / "model")
    shutil.copy(corpus / "test.en", tmp_path / "input.txt")
    shutil.copy(corpus / "test.de", tmp_path / "reference.de")
    monkeypatch.chdir(tmp_path)


def lines_of(name):
    return list(text.read_lines(Path(name)))


def mnmt(command, *flags, piped=None):
    arguments = [command, "model", "--to", "de", *flags]
    result = CliRunner().invoke(app, arguments, input=piped, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--max-output 3", {"max_output": 3}),
        ("--no-repeat-ngram 1", {"no_repeat_ngram": 1}),
        ("--no-split-sentences", {"split_sentences": False}),
        ("--sample", {"sample": Sampling()}),
        ("--sample --seed 3 --temperature 2 --top-k 9 --top-p 0.9", {"sample": Sampling(3, 2, 9, 0.9)}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_each_flag_is_its_argument(translator, flags, options):
    lines = [*lines_of("input.txt"), "The dog sees the king. The cook calls the wolf."]
    output = mnmt("translate", *flags.split(), piped="\n".join(lines))
    assert output == translator.translate(lines, to="de", **options)
    assert output != translator.translate(lines, to="de")


def test_lines_keep_their_numbers_from_block_to_block(translator, monkeypatch):
    lines = ["", *lines_of("input.txt")]
    monkeypatch.setattr(files, "read_file_blocks", lambda _: [lines[:5], [], lines[5:]])
    output = mnmt("translate", "--input", "input.txt", "--nbest", "3", "--sample")
    wanted = translator.hypotheses(lines, to="de", n=3, sample=Sampling())
    for number, (line, hypotheses) in enumerate(zip(output, wanted, strict=True), 1):
        records = [
            {
                "text": each.text,
                "score": pytest.approx(each.score, 1e-5),
                "log_prob": pytest.approx(each.log_prob, 1e-5),
            }
            for each in hypotheses
        ]
        assert json.loads(line) == {"line": number, "hypotheses": records}


def test_score(translator, monkeypatch):
    monkeypatch.setattr(files, "_PAIRS_IN_A_BLOCK", 5)
    wanted = translator.score(lines_of("input.txt"), lines_of("reference.de"), to="de", length_penalty=0.5)
    output = mnmt("score", "input.txt", "reference.de", "--length-penalty", "0.5")
    assert list(map(json.loads, output)) == [
        pytest.approx({"line": number, "score": each.score, "log_prob": each.log_prob}, rel=1e-5)
        for number, each in enumerate(wanted, 1)
    ]
    assert mnmt("score", "input.txt", "reference.de", "--tokens", "--output", "scores.jsonl") == []
    last = json.loads(lines_of("scores.jsonl")[-1])
    assert last["tokens"] == list(wanted[-1].tokens)
    assert last["token_log_probs"] == pytest.approx(wanted[-1].token_log_probs, abs=1e-5)


def test_files_of_unequal_length_are_refused_before_any_score(monkeypatch):
    monkeypatch.setattr(files, "_PAIRS_IN_A_BLOCK", 1)
    Path("short.de").write_text("Der Hund.\nDer Wolf.\n")
    for names in (["input.txt", "short.de"], ["short.de", "input.txt"]):
        result = CliRunner().invoke(app, ["score", "model", *names, "--to", "de"])
        assert all(count in str(result.exception) for count in ("input.txt has 12", "short.de has 2"))
        assert result.stdout == ""


def test_score_reads_a_pipe():
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as pipe:
        pipe.write(Path("input.txt").read_bytes())
    with os.fdopen(reader):
        assert mnmt("score", f"/dev/fd/{reader}", "reference.de") == mnmt("score", "input.txt", "reference.de")


def test_a_file_as_windows_saves_it_into_a_compressed_output():
    lines = lines_of("input.txt")
    Path("windows.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert mnmt("translate", "--input", "windows.txt", "--output", "new/output.gz") == []
    assert gzip.decompress(Path("new/output.gz").read_bytes()).decode().splitlines() == mnmt(
        "translate", "--input", "input.txt"
    )


@pytest.mark.parametrize("flags", [["--input", "bad.txt"], []], ids=["a file", "standard input"])
def test_bad_input_leaves_the_earlier_output(flags):
    Path("bad.txt").write_bytes(b"The dog.\n\xff\n")
    Path("output.txt").write_text("earlier\n")
    with pytest.raises(MnmtError, match="line 2, is not UTF-8"):
        mnmt("translate", *flags, "--output", "output.txt", piped=Path("bad.txt").read_bytes())
    assert lines_of("output.txt") == ["earlier"]


@pytest.mark.parametrize("command", ["translate --input input.txt", "score reference.de input.txt"])
def test_the_output_is_never_an_input_or_a_pipe(command):
    Path("link").symlink_to("input.txt")
    os.mkfifo("pipe")
    for name in ("input.txt", "link", "model/weights.safetensors"):
        with pytest.raises(MnmtError, match="is also an input"):
            mnmt(*command.split(), "--output", name)
    for name in ("pipe", "model", "-"):
        with pytest.raises(MnmtError, match="is not a regular file"):
            mnmt(*command.split(), "--output", name)


def test_the_output_is_never_the_file_on_standard_input():
    with Path("input.txt").open("rb") as file:
        result = run(*MNMT, "translate", "model", "--to", "de", "--output", "input.txt", stdin=file)
    assert (result.returncode, result.stderr) == (1, b"error: input.txt is also an input; choose another output file\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--top-k 5", "--top-k is a setting of sampling, so add --sample"),
        ("--seed 0", "--seed is a setting of sampling"),
        ("--sample --beam 5", "leave out the beam of 5"),
        ("--nbest 2 --split-sentences", "leave out --split-sentences"),
        ("--nbest 65", "from 1 to 64"),
    ],
)
def test_flags_that_do_not_go_together(flags, message):
    with pytest.raises(MnmtError, match=message):
        mnmt("translate", *flags.split())


def test_the_manuals_page():
    pytest.importorskip("ctranslate2")
    Path("runs/first").mkdir(parents=True)
    Path("model").rename("runs/first/final")
    page = without("docs/translating.md", "Evaluating")
    run_commands(page.replace(" < input.txt", " --input input.txt"))
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)

    assert len(lines_of("output.txt")) == len(lines_of("input.txt"))
    assert names["translations"][0].startswith("Der")
    assert names["exported"].startswith("Der")
    shown = [json.loads(block) for block in blocks(page, "json")]
    written = [json.loads(lines_of(name)[0]) for name in ("nbest.jsonl", "scores.jsonl")]
    assert list(map(list, shown)) == list(map(list, written))
    assert list(shown[0]["hypotheses"][0]) == list(written[0]["hypotheses"][0])
