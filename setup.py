"""Builds the native modules. They include no torch header, so one build serves every torch version."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NANOBIND = Path(nanobind.include_dir()).parent
# Linux builds of torch run on GNU OpenMP, and the kernels share its threads. Apple's compiler has no OpenMP.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
# No -ffast-math: infinities and NaN carry meaning. No -march: the instruction set is chosen at run time.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-strict-aliasing", "-fvisibility=hidden"]
CUDA = Path("csrc/mining/cuda")
NVCC = shutil.which("nvcc", path=f"{os.environ['CUDA_HOME']}/bin" if "CUDA_HOME" in os.environ else None)
# Machine code runs on later chips of its major version. The PTX is for any other later chip.
ARCHITECTURES = ["70", "75", "80", "90", "100", "120"]
MOST_COMPILERS = 8  # at once


def extension(name: str, sources: list[Path], flags: list[str], optional: bool = False) -> Extension:
    return Extension(
        f"mnmt_kernels.{name}",
        sources=sorted(map(os.fspath, sources)),
        depends=sorted(os.fspath(path) for path in Path("csrc").rglob("*") if path.suffix in (".h", ".cu", ".cuh")),
        include_dirs=["csrc", *(str(NANOBIND / part) for part in ("include", "src", "ext/robin_map/include"))],
        extra_compile_args=FLAGS + flags,
        extra_link_args=flags,
        language="c++",
        optional=optional,
    )


class BuildWithCuda(build_ext):
    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_side_by_side(sources: list[str], **options) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILERS)) as pool:
                objects = pool.map(lambda source: compile_in_turn([source], **options), sources)
            return [each for (each,) in objects]

        self.compiler.compile = compile_side_by_side
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        if ext.name.endswith("_cuda"):
            try:
                ext.extra_objects = [self.compile_kernels()]
            except subprocess.CalledProcessError as error:  # the extension is optional, so this only warns
                raise CompileError(str(error)) from error
            # The runtime is linked in, so that the module needs only the driver and suits any build of torch.
            ext.library_dirs = [str(toolkit_folder() / name) for name in ("lib64", "lib")]
            ext.libraries = ["cudart_static", "dl", "pthread", "rt"]
        super().build_extension(ext)

    def compile_kernels(self) -> str:
        known = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
        targets = [number for number in ARCHITECTURES if f"sm_{number}" in known]
        codes = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in targets]
        codes.append(f"-gencode=arch=compute_{targets[0]},code=compute_{targets[0]}")
        output = Path(self.build_temp, "cuda_kernels.o")
        output.parent.mkdir(parents=True, exist_ok=True)
        options = ["-std=c++17", "-O3", "-Icsrc", "-Xcompiler=-fPIC,-fvisibility=hidden", "--threads=0"]
        subprocess.run([NVCC, *options, *codes, "-c", CUDA / "mining.cu", "-o", output], check=True)
        return str(output)


def toolkit_folder() -> Path:
    """nvcc may be a link or a script that lives elsewhere, so it is asked."""
    steps = subprocess.run([NVCC, "--dryrun", "-c", CUDA / "mining.cu"], capture_output=True, text=True).stderr
    return Path(steps.partition("#$ TOP=")[2].partition("\n")[0])


modules = [extension("_native", [path for path in Path("csrc").rglob("*.cpp") if path.parent != CUDA], OPENMP)]
if NVCC and sys.platform == "linux":
    modules.append(extension("_cuda", [CUDA / "bindings.cpp", Path("csrc/nanobind_runtime.cpp")], [], optional=True))
else:
    print("mnmt: found no nvcc, so mining on a GPU will use plain torch. Set CUDA_HOME to build it.", file=sys.stderr)

setup(
    packages=[*find_packages(include=["mnmt", "mnmt.*"]), *find_packages("kernels")],
    package_dir={"mnmt": "mnmt", "mnmt_kernels": "kernels/mnmt_kernels"},
    package_data={"": ["py.typed", "*.pyi"], "mnmt.recipes": ["*.toml"]},
    ext_modules=modules,
    cmdclass={"build_ext": BuildWithCuda},
)
