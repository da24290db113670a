"""Runs a Python program in processes of its own, without the seconds that importing torch takes in each.

They are forked from a server that has imported torch and nothing of mnmt's. A test of the start or the end of a
process, of its standard input, or of torchrun itself needs a real subprocess.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

_TIMEOUT = 300  # seconds
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "torch._dynamo"])  # every optimizer imports the second


def run_python(*arguments, ranks=1, cwd=".", env=None):
    """Like `python SCRIPT ...` or `python -m MODULE ...`, under torchrun if there are several `ranks`.

    `env` is added to the environment. The result has all ranks' output as text, and the first exit status that is
    not 0. The modules of tests/ can be imported.
    """
    arguments = list(map(str, arguments))
    environment = os.environ | (env or {})
    if ranks > 1:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        environment |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",  # so rank 0 does not start a store of its own
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
        }
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        processes = []
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            processes.append(_SERVER.Process(target=_be_python, args=(arguments, environment | own, cwd, outputs)))
        statuses = _exit_statuses(processes)
        stdout, stderr = (path.read_text(encoding="utf-8") for path in outputs)
    assert None not in statuses, f"still running after {_TIMEOUT} s:\n{stderr}"
    return subprocess.CompletedProcess(arguments, next(filter(None, statuses), 0), stdout, stderr)


def _exit_statuses(processes):
    """None for one that ran out of time."""
    deadline = time.monotonic() + _TIMEOUT
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


def _be_python(arguments, environment, cwd, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")
