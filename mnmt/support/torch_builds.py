"""Which build of torch runs on a card, and the command that installs it. scripts/install makes the same choice."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

_OLDEST_FOR_CUDA_13 = 75  # sm_75; a V100 is sm_70
_FIRST_DRIVER_FOR_CUDA_13 = 580
_FIRST_WITHOUT_CU126 = 100  # Blackwell


class Card(NamedTuple):
    """What decides the build of torch. Cards sort by their chips, the oldest first."""

    chip: int  # 70 for sm_70
    driver: int = _FIRST_DRIVER_FOR_CUDA_13  # its major version


def find_card() -> Card | None:
    """The oldest that the driver reports, whether or not torch can see it."""
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        report = subprocess.check_output(query, text=True, timeout=30)
        return min(_read_card(line) for line in report.splitlines())
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _read_card(line: str) -> Card:
    """From a line such as `7.0, 580.65.06`."""
    capability, driver_version = line.split(",")
    chip = int(capability.replace(".", ""))
    driver = int(driver_version.partition(".")[0])
    return Card(chip, driver)


def install_command(card: Card) -> str:
    """For this Python and this version of torch. The suffix makes pip replace another build of the same version."""
    is_old = card.chip < _OLDEST_FOR_CUDA_13 or card.driver < _FIRST_DRIVER_FOR_CUDA_13
    build = "cu126" if is_old and card.chip < _FIRST_WITHOUT_CU126 else "cu130"
    version = torch.__version__.partition("+")[0]
    requirement = f"torch=={version}+{build}"
    index = f"https://download.pytorch.org/whl/{build}"
    return shlex.join([sys.executable, "-m", "pip", "install", requirement, "--index-url", index])


def missing_code(device: torch.device) -> str | None:
    """What to do, if the installed torch has no code for this card."""
    major, minor = torch.cuda.get_device_capability(device)
    chip = 10 * major + minor
    if torch.version.hip or has_code_for(chip, torch.cuda.get_arch_list()):
        return None
    return f"this build of torch has no code for sm_{chip}; run: {install_command(Card(chip))}"


def has_code_for(chip: int, targets: Sequence[str]) -> bool:
    """Whether any of a build's targets, such as `sm_80`, `sm_90a` or `compute_120`, runs on the chip."""
    return any(_runs_on(chip, target) for target in targets)


def _runs_on(chip: int, target: str) -> bool:
    """Machine code (`sm`) runs on later chips of its major version, and PTX (`compute`) on any later chip."""
    kind, number = target.split("_")
    built_for = int(number.rstrip("af"))
    if built_for > chip:
        return False
    return kind == "compute" or built_for // 10 == chip // 10
