"""`mnmt doctor`, on this machine and on stand-ins for those with the usual traps."""

import os
import sys

import pytest
import torch
from typer.testing import CliRunner

from mnmt.cli.main import app
from mnmt.doctor import findings as doctor
from mnmt_kernels import backends, cpu
from mnmt_kernels.mining import backends as miners


def test_every_path_of_this_cpu_is_checked(monkeypatch):
    monkeypatch.setenv("MNMT_CPU_ISA", "portable")
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0, result.stdout
    assert result.stdout.count("matches float64: losses, mining, attention, beam") == len(cpu.ISAS)
    assert "portable (in use)" in result.stdout
    assert os.environ["MNMT_CPU_ISA"] == "portable"


def test_a_wrong_kernel_fails_it(monkeypatch):
    backward = cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda rows, saved, scale, *out: backward(rows, saved, scale * 1.001, *out))
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1
    assert "crossconst_loss in torch.float32 is off by 1.0e-03" in result.stdout


def v100_findings(monkeypatch, targets):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
    return {each.subject: (each.state, each.detail) for each in doctor._gpu("V100", torch.device("cuda"))}


def test_a_v100_with_a_torch_that_lacks_it(monkeypatch):
    ((state, detail),) = v100_findings(monkeypatch, ["sm_75", "sm_80", "sm_90a", "compute_120"]).values()
    assert state == "FAILED"
    assert "no code for sm_70; install torch's cu126 build" in detail


def test_a_v100_with_no_compiler_and_no_extension(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    runtime = pytest.importorskip("triton.runtime")
    monkeypatch.setattr(type(runtime.driver), "active", property(lambda _: no_compiler()))
    monkeypatch.setitem(sys.modules, miners._CUDA, None)
    monkeypatch.setitem(sys.modules, "mnmt_kernels._cuda", None)
    findings = v100_findings(monkeypatch, ["sm_70"])
    assert [state for state, _ in findings.values()] == ["ok", "off", "off", "off"]
    assert '"fp16"' in findings["bfloat16"][1]
    assert "C compiler and Python's headers" in findings["Triton"][1]
    assert "nvcc on the PATH" in findings["CUDA extension"][1]
    with pytest.warns(RuntimeWarning, match="slow"):
        assert backends.choose.__wrapped__("auto", torch.device("cuda"), torch.float16) is backends.reference


@pytest.mark.parametrize(("chip", "runs"), [(70, False), (80, True), (89, True), (90, False), (120, True)])
def test_which_code_runs_on_which_chip(chip, runs):
    assert doctor._has_code_for(chip, ["sm_75", "sm_80", "compute_100"]) == runs


@pytest.mark.parametrize("source", ["", "raise AttributeError('a web toolkit of another age')"])
def test_the_wrong_apex(tmp_path, monkeypatch, source):
    (tmp_path / "apex.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "apex", None)  # so that the stand-in is forgotten afterwards
    del sys.modules["apex"]
    assert "is another project" in doctor._apex().detail
