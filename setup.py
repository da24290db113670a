"""Builds the native module. It includes no torch header, so one build serves every torch version."""

import os
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, find_packages, setup

NANOBIND = Path(nanobind.include_dir()).parent
# Linux builds of torch run on GNU OpenMP, and the kernels share its threads. Apple's compiler has no OpenMP.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []

native = Extension(
    "mnmt_kernels._native",
    sources=sorted(map(os.fspath, Path("csrc").rglob("*.cpp"))),
    depends=sorted(map(os.fspath, Path("csrc").rglob("*.h"))),
    include_dirs=["csrc", *(str(NANOBIND / part) for part in ("include", "src", "ext/robin_map/include"))],
    # No -ffast-math: infinities and NaN carry meaning. No -march: the instruction set is chosen at run time.
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-ffp-contract=fast",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
        *OPENMP,
    ],
    extra_link_args=OPENMP,
    language="c++",
)

setup(
    packages=find_packages(include=["mnmt", "mnmt.*"]) + find_packages("kernels"),
    package_dir={"mnmt": "mnmt", "mnmt_kernels": "kernels/mnmt_kernels"},
    package_data={"": ["py.typed", "*.pyi"]},
    ext_modules=[native],
)
