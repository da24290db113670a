"""The commands and the Python of docs/mining.md, run in order with a tiny model for every encoder."""

import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from manual import blocks, without
from mnmt.cli.main import app
from mnmt.data import cleaning
from mnmt.data.text import read_lines, write_lines
from mnmt.data.toy import write_toy_corpus
from mnmt.mining import threshold
from mnmt.mining.embedding import picture

MODEL = Path(__file__).parents[1] / "fixtures" / "v1" / "run" / "only"
#: What the tiny model needs in place of the page's words. It is 16 wide.
STAND_INS = {"sentence-transformers/LaBSE": "runs/multi30k/final", "768": "16", "\\\n": ""}


@pytest.fixture(autouse=True)
def _readers_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_toy_corpus(tmp_path, {"news": 20, "corpus": 5, "test": 20})
    for language in ("de", "en"):
        lines = enumerate(read_lines(Path(f"news.{language}")))
        write_lines(Path(f"sample.{language}"), (f"{language}{i}\t{line}" for i, line in lines), "utf-8")
    write_lines(Path("sample.gold"), ["de0\ten0"], "utf-8")
    for stage in ("control", "final"):
        shutil.copytree(MODEL, f"runs/multi30k/{stage}")
    # The tiny model aligns nothing, so an estimate would keep nothing.
    monkeypatch.setattr(threshold, "_threshold_after", lambda scores, kept: 0.5)
    # These two take seconds, and have their own tests.
    monkeypatch.setattr(picture, "draw", lambda path, panels: path.write_text(str(list(panels))))
    monkeypatch.setattr(cleaning, "is_clearly_not", lambda sentence, language: False)
    monkeypatch.setattr(cleaning, "is_identifiable", lambda language: True)


def test_the_mining_page():
    page = without("docs/mining.md", "CRISS")
    for words, stand_in in STAND_INS.items():
        page = page.replace(words, stand_in)
    for command in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(command)
        result = CliRunner().invoke(app, words[words.index("mnmt") + 1 :], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        (written,) = (words[place + 1] for place, word in enumerate(words) if word in ("--output", "--plot"))
        assert Path(written).stat().st_size > 0, command

    names = {}
    (program,) = blocks(page, "python")
    exec(program, names)
    assert len(names["pairs"]) > 0
    assert names["scores"].shape == (20,)
    assert names["forward"].index.shape == (20, 4)
