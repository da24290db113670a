"""`mnmt doctor`, on this machine and on stand-ins for those with the usual traps."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from mnmt import MnmtError
from mnmt.cli.main import app
from mnmt.doctor import findings as doctor
from mnmt.support import devices, torch_builds
from mnmt_kernels import cpu
from mnmt_kernels.decode import cpu as decode_cpu
from mnmt_kernels.loss import backends
from mnmt_kernels.loss import cpu as loss_cpu
from mnmt_kernels.mining import backends as miners


def test_every_path_of_this_cpu_is_checked(monkeypatch):
    monkeypatch.setenv("MNMT_CPU_ISA", "portable")
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 0, result.stdout
    kernels = "losses, mining, attention, beam, add_norm, products, decoder"
    assert result.stdout.count(f"matches float64: {kernels}") == len(cpu.ISAS)
    assert "portable (in use)" in result.stdout
    assert os.environ["MNMT_CPU_ISA"] == "portable"


def test_a_wrong_kernel_fails_it(monkeypatch):
    backward = loss_cpu.backward
    monkeypatch.setattr(
        loss_cpu, "backward", lambda rows, saved, scale, *out: backward(rows, saved, scale * 1.001, *out)
    )
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1
    assert "crossconst_loss in torch.float32 is off by 1.0e-03" in result.stdout


@pytest.mark.parametrize(("wrong_in_int8", "named"), [(False, "the decoder"), (True, "a product in int8")])
def test_a_wrong_decoder_fails_it(monkeypatch, wrong_in_int8, named):
    pack = decode_cpu.Packer.linear

    def pack_wrongly(packer, weight, bias):
        return pack(packer, weight * 1.001 if packer._int8 == wrong_in_int8 else weight, bias)

    monkeypatch.setattr(decode_cpu.Packer, "linear", pack_wrongly)
    finding = doctor._check("CPU", [doctor.checks.check_decoder])
    assert finding.state == "FAILED"
    assert f"{named} is off by" in finding.detail


def test_an_instruction_set_that_this_cpu_lacks_fails_it(monkeypatch):
    monkeypatch.setattr(doctor, "_check", lambda subject, _: doctor.Finding(subject, "ok", ""))
    monkeypatch.setenv("MNMT_CPU_ISA", "sve")
    assert list(doctor._cpu())[-1] == doctor.Finding("MNMT_CPU_ISA", "FAILED", "'sve' does not run here; unset it")
    monkeypatch.delenv("MNMT_CPU_ISA")
    assert "FAILED" not in [finding.state for finding in doctor._cpu()]


def test_the_first_card_of_each_kind_is_examined(monkeypatch):
    names = ["V100", "A100", "V100", "A100"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", names.__getitem__)
    monkeypatch.setattr(doctor, "_gpu", lambda name, device: [(name, device.index)])
    assert list(doctor._gpus()) == [("V100", 0), ("A100", 1)]


@pytest.mark.parametrize(
    ("capability", "halves", "kernels"),
    [
        ((7, 0), [torch.float16], "losses, add_norm"),
        ((8, 0), [torch.float16, torch.bfloat16], "losses, add_norm, attention"),
    ],
)
def test_a_card_is_checked_in_the_dtypes_that_it_computes_in(monkeypatch, capability, halves, kernels):
    checked = {}

    def record(name, device, backend, dtypes):
        checked[name] = dtypes
        return name

    for name in ("losses", "add_norm", "attention"):
        monkeypatch.setattr(doctor.checks, f"check_{name}", functools.partial(record, name))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch_builds, "missing_code", lambda _: None)
    monkeypatch.setattr(doctor.backends, "obstacle", lambda name, *_: None if name == "triton" else "is left out")
    *_, triton = doctor._gpu("a card", torch.device("cuda"))
    assert triton == doctor.Finding("Triton", "ok", f"matches float64: {kernels}")
    assert checked["losses"] == checked["add_norm"] == [torch.float32, *halves]
    assert checked.get("attention", halves) == halves


def test_every_extra_for_users_is_looked_for(monkeypatch):
    pyproject = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    (everything,) = re.findall(r'^all = \["mnmt\[(.*)\]"\]', pyproject, re.MULTILINE)
    assert set(doctor._EXTRAS) == set(everything.split(",")) - {"bench"}
    monkeypatch.setattr(doctor.importlib.util, "find_spec", lambda module: module != "sklearn")
    assert doctor._extras() == doctor.Finding("extras", "off", "not installed: plots")


def v100_findings(monkeypatch, targets):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
    return {each.subject: (each.state, each.detail) for each in doctor._gpu("V100", torch.device("cuda"))}


def test_a_v100_with_a_torch_that_lacks_it(monkeypatch):
    ((state, detail),) = v100_findings(monkeypatch, ["sm_75", "sm_80", "sm_90a", "compute_120"]).values()
    assert state == "FAILED"
    problem, command = detail.split("; run: ")
    assert problem.endswith("no code for sm_70")
    wanted = f"torch=={torch.__version__.split('+')[0]}+cu126 --index-url https://download.pytorch.org/whl/cu126"
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", *wanted.split()]

    monkeypatch.setattr(torch, "empty", lambda *_, device: types.SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    with pytest.raises(MnmtError) as refusal:
        devices.choose_device("cuda")
    assert str(refusal.value) == f"cannot use V100: {detail}"


def stand_in(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("cards", "build"),
    [
        ("7.0, 580.65.06", "cu126"),
        ("10.0, 580.65.06\n7.0, 580.65.06", "cu126"),
        ("8.0, 535.104.05", "cu126"),
        ("7.5, 580.65.06", "cu130"),
        ("12.0, 575.51.03", "cu130"),
        ("No devices were found", None),
    ],
)
def test_the_installer_and_the_doctor_choose_one_build_of_torch(tmp_path, monkeypatch, cards, build):
    root = Path(__file__).parents[1]
    stand_in(tmp_path / "bin" / "nvidia-smi", f"echo '{cards}'")
    stand_in(tmp_path / ".venv" / "bin" / "pip", 'echo "$@"')
    shutil.copytree(root / "scripts", tmp_path / "scripts")
    for name in ("constraints.txt", "setup.py", "pyproject.toml"):
        shutil.copy(root / name, tmp_path)
    (tmp_path / "csrc").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    *first, last = subprocess.check_output([tmp_path / "scripts" / "install"], text=True).splitlines()
    assert last.endswith("--editable .")
    pinned = next(line for line in (root / "constraints.txt").read_text().splitlines() if line.startswith("torch=="))
    special = f"install --quiet {pinned}+cu126 --index-url https://download.pytorch.org/whl/cu126"
    assert first == ([special] if build == "cu126" else [])
    assert subprocess.check_output([tmp_path / "scripts" / "install"]) == b""

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (finding,) = doctor._gpus()
    assert finding.detail.endswith(f"/whl/{build}") if build else "run:" not in finding.detail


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
    assert torch_builds.has_code_for(chip, ["sm_75", "sm_80", "compute_100"]) == runs


@pytest.mark.parametrize("source", ["", "raise AttributeError('a web toolkit of another age')"])
def test_the_wrong_apex(tmp_path, monkeypatch, source):
    (tmp_path / "apex.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "apex", None)  # so that the stand-in is forgotten afterwards
    del sys.modules["apex"]
    assert "is another project" in doctor._apex().detail
