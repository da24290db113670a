"""The manual's command for several machines, on two network namespaces. SILENCE=60 runs it at the real pace."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from forked import run_python
from mnmt.training.stage_folder import StageFolder
from tiny import assert_same_run, train_arguments

HERE = Path(__file__).parent
SILENCE = float(os.environ.get("SILENCE", "3"))


def on_two_machines(folder, *command):
    """What each machine has printed."""
    script = ["unshare", "-Urnmpf", "--mount-proc", "--kill-child", "bash", HERE / "two_machines.sh", folder]
    subprocess.run([*script, *command], check=True, timeout=120, env=os.environ | {"SILENCE": str(SILENCE)})
    return [" ".join((folder / f"{name}.log").read_text().split()) for name in ("one", "two")]


def manuals_command():
    """With one process for each machine, and without what it trains."""
    page = (HERE.parents[1] / "docs" / "training.md").read_text(encoding="utf-8")
    variables, options = re.search(r"export (NCCL_SOCKET.*)\ntorchrun (--nnodes .*) \\\n", page).groups()
    options = options.replace("HOST", "one").replace("--nproc-per-node 8", "--nproc-per-node 1")
    return ["env", *variables.split(), sys.executable, "-m", "torch.distributed.run", *shlex.split(options)]


def test_a_machine_is_lost_in_the_middle_of_an_update_and_the_run_resumes(corpus, tmp_path):
    try:
        on_two_machines(tmp_path, "true")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("it needs iproute2, and the right to make namespaces")
    assert run_python("-m", "mnmt", *train_arguments(corpus, tmp_path / "unbroken"), ranks=2).returncode == 0
    arguments = train_arguments(corpus, tmp_path / "run")

    logs = on_two_machines(tmp_path, *manuals_command(), HERE / "faulty.py", "lose_a_machine", *arguments)
    lost_at = float(re.search(r"lost at (\S+)", " ".join(logs))[1])
    for said, other in zip(logs, ["10.0.0.2", "10.0.0.1"], strict=True):
        assert f"has heard nothing from the machine at {other}" in said
        ended_at = float(re.search(r"ended with 1 at (\S+)", said)[1])
        print(f"a rank ended {ended_at - lost_at:.1f} seconds after the loss")
    assert StageFolder(tmp_path / "run" / "first").header().progress.update == 2

    logs = on_two_machines(tmp_path, *manuals_command(), "-m", "mnmt", *arguments)
    assert [(tmp_path / f"{name}.status").read_text() for name in ("one", "two")] == ["0\n", "0\n"], logs
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
