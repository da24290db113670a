"""The examples and benchmarks run, as a user would run them, and need no download."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def run(script, *arguments):
    result = subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def losses(output):
    return [float(value) for value in re.findall(r"loss (\d+\.\d+)", output)]


@pytest.mark.parametrize("host", ["lightning", "accelerate"])
def test_the_toy_task_is_learnt(host):
    curve = losses(run(f"examples/with_{host}.py"))
    assert curve[-1] < 0.7 * curve[0]


def test_mnmt_and_faiss_mine_the_same_pairs(tmp_path):
    files = [tmp_path / "x.npy", tmp_path / "y.npy"]
    for path, rows in zip(files, np.random.default_rng(0).normal(size=(2, 600, 32)), strict=True):
        np.save(path, rows)
    assert "\n0 pairs differ" in run("examples/mine_beside_faiss.py", *files)


def test_check_and_time():
    assert "times as fast" in run("examples/check_and_time.py")


BENCHMARKS = {
    "logits": "8000-torch.float32",
    "trainer": "Multi30k",
    "decoding": "Multi30k and fp32 and batched",
    "update": "(transformers and Multi30k) or noise",
    "linear": "(4096 and float32) or ten_times or cross_entropy",
    "mining": "not 400000 and not earlier",
}
TINY = ["--tiny", "--rounds", "1"]


@pytest.fixture
def _as_outside_the_tests(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling the peer would take most of the time
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark turns itself off if it inherits this


def assert_has_a_table_and_a_plot(page):
    assert re.search(r"\| +mnmt \| Spread \|", page.read_text(encoding="utf-8"))
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("_as_outside_the_tests")
def test_the_benchmarks_command(tmp_path):
    run("bench/run.py", "distillation", "--out", tmp_path, *TINY, "-k", "JSD and float32")
    assert_has_a_table_and_a_plot(tmp_path / "distillation.md")


@pytest.mark.usefixtures("_as_outside_the_tests")
def test_the_other_benchmarks_write_a_table_and_a_plot(tmp_path, monkeypatch):
    """In one process, since importing the peers takes longer than these cases do."""
    results = tmp_path / "results.json"
    cases = " or ".join(f"(bench_{suite} and ({case}))" for suite, case in BENCHMARKS.items())
    command = [sys.executable, "-m", "pytest", ROOT / "bench", *TINY, "-k", cases, f"--benchmark-json={results}"]
    subprocess.run(command, check=True)
    measured = json.loads(results.read_text(encoding="utf-8"))

    monkeypatch.syspath_prepend(ROOT / "bench")
    for suite in BENCHMARKS:
        of_suite = [each for each in measured["benchmarks"] if f"bench_{suite}.py" in each["fullname"]]
        importlib.import_module("report").write([measured | {"benchmarks": of_suite}], tmp_path / f"{suite}.md")
        assert_has_a_table_and_a_plot(tmp_path / f"{suite}.md")
