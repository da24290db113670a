"""bench/losses_on_a_card.py, where nothing but torch and Triton can be imported."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
BENCH = Path(__file__).parents[2] / "bench"
ABSENT = ["pytest", "pydantic", "rich", "matplotlib", "typer", "mnmt_kernels._native", "mnmt_kernels._cuda"]
WRONG_KERNEL = """
from mnmt_kernels.loss import gpu
forward = gpu.forward
gpu.forward = lambda rows, *others: forward(rows._replace(terms=rows.terms._replace(w0=1.0)), *others)
"""


def run_script(before=""):
    code = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); sys.path.insert(0, {str(BENCH)!r})\n"
    code += f"{before}\nimport losses_on_a_card; losses_on_a_card.main()"
    return subprocess.run([sys.executable, "-c", code, "--tiny"], capture_output=True, text=True)


def test_it_checks_and_prints_both_tables():
    result = run_script()
    assert result.returncode == 0, result.stderr
    assert "match float64" in result.stdout
    assert "| 1 × 37, " in result.stdout
    assert "| eager |" in result.stdout
    assert "failed" not in result.stdout


@pytest.mark.parametrize(
    ("before", "message"),
    [("sys.modules['triton'] = None", "did not load"), (WRONG_KERNEL, "the loss is off by")],
    ids=["absent", "wrong"],
)
def test_it_fails_before_any_timing(before, message):
    result = run_script(before)
    assert result.returncode != 0
    assert message in result.stderr
    assert "|" not in result.stdout
