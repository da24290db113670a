import dataclasses
import gc
import importlib.util
import os
from unittest import mock

import filelock
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are defined

import sampling
from mnmt_kernels import backends, cpu
from mnmt_kernels.loss import backends as loss_backends
from mnmt_kernels.matmul import products

_KERNEL_TESTS = {"kernels", "losses", "mining"}  # however few threads the process has, these must share work

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    phases=[Phase.explicit, Phase.generate],  # shrinking takes minutes in the interpreter, and the cases are small
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    device: str

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"


@pytest.fixture(params=["torch", "cpu-avx512", "cpu-avx2", "cpu-portable", "triton"])
def backend(request, monkeypatch):
    """Every backend, and every instruction set of "cpu". Triton and torch run on a GPU when there is one."""
    name, _, isa = request.param.partition("-")
    if name == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    if isa:
        monkeypatch.setenv("MNMT_CPU_ISA", isa)
    return Backend(name, "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def pytest_collection_modifyitems(config, items):
    """Leaves out the instruction sets that this CPU lacks, and a GPU if there is none; the header says what ran."""
    absent = {f"cpu-{isa}" for isa in ("avx512_vnni", "avx512", "avx2") if isa not in cpu.ISAS}
    absent |= set() if torch.cuda.is_available() else {"gpu"}
    chosen = (item.callspec.params if hasattr(item, "callspec") else {} for item in items)
    items[:] = [item for item, p in zip(items, chosen, strict=True) if not {p.get("backend"), p.get("miner")} & absent]
    if not torch.cuda.is_available():
        for item in sampling.left_out(items):
            item.add_marker("exhaustive")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector away from the millions of objects that the imports make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at the exit


def pytest_report_header():
    triton = torch.cuda.get_device_name() if torch.cuda.is_available() else "the interpreter"
    return f"torch {torch.__version__}; CPU paths: {', '.join(cpu.ISAS)}; Triton on {triton}"


@pytest.fixture(autouse=True, scope="session")
def _mended_interpreter():
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        yield
        return
    import interpreter

    with interpreter.mended():
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """A tiny run syncs 150 times, which only a power cut could show. Subprocesses still sync."""
    with mock.patch.object(os, "fsync", os.fstat):
        yield


@pytest.fixture(autouse=True)
def _no_tuning(request, monkeypatch):
    """On a card, every vocabulary of every test would be timed."""
    if torch.cuda.is_available() and importlib.util.find_spec("triton") and "tuning" not in request.node.name:
        monkeypatch.setattr("mnmt_kernels.loss.gpu_tuning._can_time", lambda _: False)


@pytest.fixture
def half_products(monkeypatch):
    """Half-precision chunks, as on a GPU or a CPU with bfloat16 instructions, whatever this machine has."""
    monkeypatch.setattr(products, "product_dtype", lambda device, wanted: wanted)


@pytest.fixture
def as_on_a_card(monkeypatch):
    """`backend="auto"` means Triton, which has not been checked yet. Returns the device to use."""
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        monkeypatch.setitem(backends._NATIVE_TO, "cpu", "triton")
    monkeypatch.setattr(loss_backends, "_passed", set())
    monkeypatch.setattr(loss_backends, "_failed", set())
    loss_backends.choose.cache_clear()
    yield "cuda" if torch.cuda.is_available() else "cpu"
    loss_backends.choose.cache_clear()


@pytest.fixture(autouse=True)
def set_threads(request):
    """Restored after every test: CTranslate2 sets OpenMP's thread count too, and training's last bits depend on it."""
    before = torch.get_num_threads()
    is_of_kernels = _KERNEL_TESTS & {request.path.parent.name, request.path.parent.parent.name}
    backend = request.node.callspec.params.get("backend") if hasattr(request.node, "callspec") else None
    if is_of_kernels and backend not in ("torch", "triton"):  # those have no threads of mnmt's
        torch.set_num_threads(max(before, 2))
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def _much_gpu_memory(tmp_path_factory):
    """One such test at a time among the workers, and its memory is given back."""
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
