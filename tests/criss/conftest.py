from unittest import mock

import pytest

from miners import built  # noqa: F401
from mnmt.criss import report
from mnmt.data.text import read_lines, write_lines
from mnmt.data.toy import write_toy_corpus
from toy_criss import criss


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Of 600 sentences a language, 300 have a translation in another."""
    folder = tmp_path_factory.mktemp("text")
    write_toy_corpus(folder, {"all": 900, "seed": 150, "valid": 40, "test": 10})
    lines = {language: list(read_lines(folder / f"all.{language}")) for language in ("en", "de", "fr")}
    for third, (language, own) in enumerate(lines.items()):
        write_lines(folder / f"mono.{language}", sorted(x for i, x in enumerate(own) if i % 3 != third), "utf-8")
    return folder


@pytest.fixture(scope="session")
def unbroken(text, tmp_path_factory):
    with mock.patch.object(report, "_draw"):
        return criss(text, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(autouse=True)
def plots(monkeypatch):
    """Drawing takes longer than all else in a toy run, so the calls are only recorded. `plots.draw` really draws."""
    recorded = mock.Mock(draw=report._draw)
    monkeypatch.setattr(report, "_draw", recorded)
    return recorded
