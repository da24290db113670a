"""The examples and benchmarks run, as a user would run them, and need no download."""

import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest

from forked import run_python

ROOT = Path(__file__).parents[1]


def run(*arguments, env=None):
    result = run_python(*arguments, cwd=ROOT, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def example(monkeypatch):
    """Imports one, for a test that runs it in this process."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def losses(output):
    return [float(value) for value in re.findall(r"loss (\d+\.\d+)", output)]


def test_the_toy_task_is_learnt_with_lightning(example, capsys):
    example("with_lightning").main()
    before, after = losses(capsys.readouterr().out)
    assert after < 0.7 * before


def test_the_toy_task_is_learnt_with_accelerate():
    curve = losses(run("examples/with_accelerate.py"))
    assert curve[-1] < 0.7 * curve[0]


def test_mnmt_and_faiss_mine_the_same_pairs(tmp_path):
    files = [tmp_path / "x.npy", tmp_path / "y.npy"]
    for path, rows in zip(files, np.random.default_rng(0).normal(size=(2, 600, 32)), strict=True):
        np.save(path, rows)
    assert "\n0 pairs differ" in run("examples/mine_beside_faiss.py", *files)


def test_check_and_time(example, monkeypatch, capsys):
    script = example("check_and_time")
    monkeypatch.setattr(script, "ROWS", 128)  # those that it checks; the others are only timed
    script.main()
    assert "times as fast" in capsys.readouterr().out


BENCHMARKS = {
    "logits": "8000-torch.float32",
    "trainer": "Multi30k",
    "decoding": "Multi30k and fp32 and batched",
    "update": "(transformers and Multi30k) or noise",
    "linear": "(4096 and float32) or ten_times or cross_entropy",
    "mining": "not 400000",
    "calls": "8-1000",
}
TINY = ["--tiny", "--rounds", "1"]
NO_COMPILING = {"TORCHDYNAMO_DISABLE": "1"}  # compiling the peer would take most of the time


@pytest.fixture
def _as_outside_the_tests(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark turns itself off if it inherits this


def assert_has_a_table_and_a_plot(page):
    method, table = page.read_text(encoding="utf-8").split(", in ms:\n\n")[:2]
    header, _, first = table.splitlines()[:3]
    row = {name.strip(): cell for name, cell in zip(header.split("|"), first.split("|"), strict=True)}
    assert float(row["mnmt"]) > 0
    assert ("Spread" in row) == method.endswith("interleaved rounds")  # one run has none
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("_as_outside_the_tests")
def test_the_benchmarks_command(tmp_path):
    run("bench/run.py", "distillation", "--out", tmp_path, *TINY, "-k", "JSD and float32", env=NO_COMPILING)
    assert_has_a_table_and_a_plot(tmp_path / "distillation.md")


@pytest.mark.usefixtures("_as_outside_the_tests")
def test_the_other_benchmarks_write_a_table_and_a_plot(tmp_path, monkeypatch):
    """In one process, since importing the peers takes longer than these cases do."""
    results = tmp_path / "results.json"
    cases = " or ".join(f"(bench_{suite} and ({case}))" for suite, case in BENCHMARKS.items())
    run("-m", "pytest", "bench", *TINY, "-k", cases, f"--benchmark-json={results}", env=NO_COMPILING)
    measured = json.loads(results.read_text(encoding="utf-8"))

    monkeypatch.syspath_prepend(ROOT / "bench")
    for suite in BENCHMARKS:
        of_suite = [each for each in measured["benchmarks"] if f"bench_{suite}.py" in each["fullname"]]
        importlib.import_module("report").write([measured | {"benchmarks": of_suite}], tmp_path / f"{suite}.md")
        assert_has_a_table_and_a_plot(tmp_path / f"{suite}.md")
