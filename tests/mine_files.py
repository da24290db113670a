"""Runs the mining commands in the current folder, and reads what they write."""

from pathlib import Path

from typer.testing import CliRunner

from mnmt.cli.main import app

MODEL = Path(__file__).parent / "fixtures" / "v1" / "run" / "only"


def invoke(*arguments):
    """Run `mnmt` in this process, and return what it printed."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def write(name, lines):
    """Write `lines` as UTF-8, each ended by LF."""
    Path(name).write_bytes("".join(f"{line}\n" for line in lines).encode())


def table():
    """The output's lines, cut into columns."""
    return [line.split("\t") for line in Path("out").read_text(encoding="utf-8").splitlines()]
