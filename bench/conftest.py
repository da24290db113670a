import importlib.metadata
import os

import pytest
import torch

from measure import DEVICE, Race


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=25 if DEVICE == "cuda" else 5, help="timed turns of each contender")
    parser.addoption("--tiny", action="store_true", help="shrink every size, to check that the benchmarks run")
    parser.addoption("--embeddings", action="append", default=[], metavar="X.npy,Y.npy", help="real ones, to mine")
    parser.addoption("--multi30k", metavar="FOLDER", help="its data/task1/raw, for that recipe, and as real text")
    parser.addoption("--layers", type=int, default=12, help="in each stack of the model with NLLB's width")
    parser.addoption("--model", metavar="FOLDER", help="a model of Multi30k's languages, to decode with")


def pytest_generate_tests(metafunc):
    if "embeddings" in metafunc.fixturenames:
        metafunc.parametrize("embeddings", metafunc.config.getoption("--embeddings"))


def pytest_benchmark_update_machine_info(machine_info):
    installed = {dist.name.lower().replace("_", "-"): dist.version for dist in importlib.metadata.distributions()}
    if DEVICE == "cuda":
        hardware = torch.cuda.get_device_name()
        packages = ["torch", "triton", "liger-kernel", "quack-kernels", "cut-cross-entropy"]
    else:
        from mnmt_kernels.cpu import isa_name

        chip, packages = machine_info["cpu"], ["torch"]
        model = f" (family {chip['family']}, model {chip['model']})" if "family" in chip and "model" in chip else ""
        hardware = f"{chip.get('brand_raw', chip['arch'])}{model}, {torch.get_num_threads()} threads, {isa_name()} path"
    packages += ["faiss-cpu", "faiss-gpu", "transformers", "ctranslate2"]
    machine_info["hardware"] = hardware
    machine_info["versions"] = {name: installed[name] for name in packages if name in installed}


@pytest.fixture
def shrink(request):
    return (lambda size: max(size // 64, 8)) if request.config.getoption("--tiny") else (lambda size: size)


@pytest.fixture
def multi30k(request):
    if not (folder := request.config.getoption("--multi30k")):
        pytest.skip("needs --multi30k=FOLDER")
    return folder


@pytest.fixture
def race(benchmark, request):
    torch.manual_seed(0)
    torch.compiler.reset()
    huge_pages = os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
    benchmark.extra_info["allocator"] = "" if DEVICE == "cuda" else "huge pages" if huge_pages else "default allocator"
    return Race(benchmark, request.config.getoption("--rounds"))
