"""Detects whether the installed torch build supports the NVIDIA GPU, and which build would."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import torch

# CUDA 13 dropped the GPUs before Turing and the drivers before 580. The CUDA 12.6 build supports both.
CUDA_13_CAPABILITY, CUDA_13_DRIVER = 7.5, 580
CUDA_12_CAPABILITIES, CUDA_12_DRIVER = (5.0, 9.0), 528


@dataclass(frozen=True)
class Gpu:
    """A GPU as reported by nvidia-smi."""

    name: str
    capability: float  # such as 8.6
    driver: int  # its major version


def has_kernels_for(capability: tuple[int, int]) -> bool:
    """Return whether this torch build has kernels for `capability`. Otherwise operations raise "no kernel image"."""
    if torch.version.hip:
        return True
    major, minor = capability
    for kind, built_major, built_minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        is_no_newer = (int(built_major), int(built_minor)) <= (major, minor)
        if is_no_newer and (kind == "compute" or int(built_major) == major):  # "compute" code is compiled on loading
            return True
    return False


@cache
def detect_gpu() -> Gpu | None:
    """Return the first GPU that nvidia-smi lists, whether or not torch supports it; None if there is none."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        name, capability, driver = listing.splitlines()[0].rsplit(", ", 2)
        return Gpu(name, float(capability), int(driver.partition(".")[0]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None


def explain_missing_gpu() -> str:
    """Return a message that states why torch cannot use a GPU, with the fix if there is one."""
    gpu = detect_gpu()
    if gpu is None:
        return "no NVIDIA GPU with a working driver was found."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES hides the {gpu.name}; unset it to use the GPU."
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU-only build, so the {gpu.name} is unused; {_format_fix(gpu)}"
    if torch.cuda.is_available():
        return f"torch {torch.__version__} has no kernels for the {gpu.name}; {_format_fix(gpu)}"
    return f"torch {torch.__version__} cannot initialise the {gpu.name} with driver {gpu.driver}; {_format_fix(gpu)}"


def _format_fix(gpu: Gpu) -> str:
    min_capability, max_capability = CUDA_12_CAPABILITIES
    if gpu.capability < min_capability:
        return f"no current torch build supports compute capability {gpu.capability}."
    if gpu.capability >= CUDA_13_CAPABILITY and gpu.driver >= CUDA_13_DRIVER:
        build = "cu130"
    elif gpu.capability <= max_capability and gpu.driver >= CUDA_12_DRIVER:
        build = "cu126"
    else:
        return f"update NVIDIA's driver to {CUDA_13_DRIVER} or later."
    if build == "cu" + (torch.version.cuda or "").replace(".", ""):
        return "this is the right build, so check the driver and CUDA_VISIBLE_DEVICES."
    python = subprocess.list2cmdline([sys.executable])
    version = torch.__version__.partition("+")[0]
    reinstall = "--reinstall-package torch --reinstall-package torchvision"
    return (
        f"to use it, run `{python} -m pip install uv`, then "
        f"`{python} -m uv pip install {reinstall} --torch-backend {build} torch=={version} torchvision`."
    )
