"""Fixtures that run mining on each of its backends, and one that watches its indexes."""

import importlib.util
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import filelock
import nanobind
import pytest

import mnmt_kernels
from mnmt.mining.search.approximate import Indexed
from mnmt_kernels.mining import backends, reference

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def emulated_cuda(tmp_path_factory, worker_id):
    """mnmt_kernels.mining.gpu, with its own kernels built for the CPU."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the emulation of CUDA needs Linux on x86")
    folder = tmp_path_factory.getbasetemp()
    library = (folder if worker_id == "master" else folder.parent) / "_cuda.so"
    includes = [Path(nanobind.include_dir()).parent / part for part in ("include", "src", "ext/robin_map/include")]
    includes += [ROOT / "csrc", sysconfig.get_path("include")]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    flags += ["-U_FORTIFY_SOURCE", "-fcf-protection=none"]  # both object to a jump between stacks
    sources = [ROOT / "tests/kernels/mining/emulated_cuda.cpp", ROOT / "csrc/nanobind_runtime.cpp"]
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            subprocess.run(["c++", *flags, *(f"-I{path}" for path in includes), *sources, "-o", library], check=True)
    module = _import_gpu_modules_with(_load("emulated._cuda", library))
    card = module.gpu_card
    card.stream = lambda device: card.Stream(device=0, handle=0)
    card.half_product = lambda x, y_transposed, out: out.copy_(x.float() @ y_transposed.float())
    card.cached_tile = lambda device: card.Shape(rows=72, columns=264)  # each is a block of the kernels and a patch
    return module


def _import_gpu_modules_with(extension):
    """A copy of each, so that the real ones can be tested in the same process."""
    package = mnmt_kernels.mining
    with mock.patch.object(mnmt_kernels, "_cuda", extension, create=True), mock.patch.dict(vars(package)):
        for name in ("gpu_card", "gpu_floats", "gpu_halves", "gpu"):  # each imports only those before it
            module = _load(f"emulated.{name}", Path(package.__file__).with_name(f"{name}.py"))
            setattr(package, name, module)
    return module


def _load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(params=["torch", "cpu-avx512_vnni", "cpu-avx512", "cpu-avx2", "cpu-portable", "emulated-cuda", "gpu"])
def miner(request, monkeypatch):
    """The options that select each backend, and each instruction set."""
    if request.param.startswith("cpu-"):
        monkeypatch.setenv("MNMT_CPU_ISA", request.param.removeprefix("cpu-"))
    elif request.param != "gpu":
        kernels = reference if request.param == "torch" else request.getfixturevalue("emulated_cuda")
        monkeypatch.setattr(backends, "choose", lambda device: kernels)
    return {"device": "cuda" if request.param == "gpu" else "cpu", "progress": False}


@pytest.fixture
def built(monkeypatch):
    """Lists the number of rows of each index that is trained."""
    counts = []
    build = Indexed._build

    def counted(self, rows, design):
        counts.append(len(rows))
        return build(self, rows, design)

    monkeypatch.setattr(Indexed, "_build", counted)
    return counts
