"""Which backend is written for a device, and why it may not run there."""

import importlib
import subprocess

import torch

_MODULES = {"cpu": "mnmt_kernels.cpu", "triton": "mnmt_kernels.card"}
_NATIVE_TO = {"cpu": "cpu", "cuda": "triton"}


def native(device: torch.device) -> str:
    """The name of the backend that is written for this device."""
    return _NATIVE_TO.get(device.type, "torch")


def obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why "cpu" or "triton" cannot run on such tensors, or None if it can."""
    if dtype == torch.float64:
        return f"takes float32, float16 and bfloat16, not {dtype}"
    if name == "triton" and torch.version.hip:
        return "is written for NVIDIA's warps of 32 threads, and this is ROCm"
    try:
        module = importlib.import_module(_MODULES[name])
    except ImportError as error:
        remedy = "install Triton 3.6 or newer" if name == "triton" else "reinstall mnmt to build it"
        return f"did not load ({error}); {remedy}"
    interpreted = name == "triton" and device.type == "cpu" and module.INTERPRETED
    if _NATIVE_TO.get(device.type) != name and not interpreted:
        return f"needs {'CUDA' if name == 'triton' else 'CPU'} tensors, and these are on {device}"
    if name == "triton" and not interpreted:
        try:
            importlib.import_module("triton.runtime").driver.active.get_current_target()
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            return f"cannot launch ({error}); Triton builds its launcher with a C compiler and Python's headers"
    return None
