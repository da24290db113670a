"""Outputs appear whole, whoever else is writing, and never in the place of a device or an input."""

import os
import shutil

import pytest

from mnmt import MnmtError
from mnmt.support import storage


def test_two_writers_of_one_file_each_leave_it_whole(tmp_path):
    path = tmp_path / "pairs [1].tsv"
    with storage.replacing(path) as slow, slow.open("w") as file:
        print("the first half", file=file, flush=True)
        with storage.replacing(path) as quick:
            quick.write_text("another")
        assert path.read_text() == "another"
        print("the second half", file=file)
    assert path.read_text() == "the first half\nthe second half\n"
    assert list(tmp_path.iterdir()) == [path]


def test_of_two_makers_of_one_folder_the_later_fails(tmp_path):
    def make(name, meanwhile):
        with storage.replacing(tmp_path / "model") as partial:
            partial.mkdir()
            (partial / name).touch()
            meanwhile()

    with pytest.raises(MnmtError, match="model exists and is not an empty folder"):
        make("slow", meanwhile=lambda: make("quick", meanwhile=lambda: None))
    assert {path.name for path in tmp_path.rglob("*")} == {"model", "quick"}


def test_what_a_killed_writer_left_is_cleared_away(tmp_path):
    path = tmp_path / ("long [name] " * 21)
    with storage.replacing(path) as partial:
        partial.touch()
        shutil.copytree(partial.parent, partial.parent.with_suffix(".dead.partial"))  # the copy's lock is free
    assert len(list(tmp_path.iterdir())) == 2
    storage.write_json(path, "scores", {})
    assert list(tmp_path.iterdir()) == [path]


def test_a_pipe_is_never_replaced_even_through_a_link(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    for name in ("pipe", "link"):
        with pytest.raises(MnmtError, match="not a regular file"):
            storage.write_json(tmp_path / name, "scores", {})
    assert (tmp_path / "link").is_fifo()


def test_an_output_is_checked_before_the_work(tmp_path):
    text = tmp_path / "test.de"
    text.touch()
    (tmp_path / "link").symlink_to(text)
    with pytest.raises(MnmtError, match="also an input"):
        storage.check_output_file(tmp_path / "link", [None, text])
    with text.open() as file, pytest.raises(MnmtError, match="not a regular file"):
        storage.check_output_file(tmp_path / f"/dev/fd/{file.fileno()}")
    with pytest.raises(MnmtError, match="not a folder that you may write to"):
        storage.check_output_folder(text / "model")
