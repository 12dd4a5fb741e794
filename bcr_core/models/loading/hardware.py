"""Selection of the compute device and precision, and memory estimates."""

import gc
import os
import platform
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import transformers

from bcr_core.errors import InputError, ModelError, is_out_of_memory
from bcr_core.models.loading import cuda_build
from bcr_core.models.loading.specs import SMALLEST_MODEL, Checkpoint

PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}
LARGE_GPU_GB = 23.5  # "24 GB" cards report less
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))

# Torch caches a CPU kernel per tensor shape, and each image adds shapes. The default capacity of 1,024 fragments the
# heap, so memory grows with every image. One image needs far fewer than 160 entries.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "160")
os.environ.setdefault("LRU_CACHE_CAPACITY", "160")
# ZeroGPU emulates CUDA on the calling thread alone, so transformers must not copy weights to it from other threads.
os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
# On a GPU transformers would fetch compiled kernels from the Hub, which fails offline, and pick ones for inference.
os.environ.setdefault("USE_HUB_KERNELS", "0")
# For a repository without safetensors, transformers would ask the Hub to convert it, even with `local_files_only`.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
# cuDNN's attention builds a new plan for each sequence length, and so for each decoded token.
torch.backends.cuda.enable_cudnn_sdp(False)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def get_device() -> torch.device:
    """Return this process's GPU if torch supports it, otherwise the CPU.

    `accelerate launch` and `torchrun` set LOCAL_RANK. The device has an explicit index, because CUDA's current device
    is thread-local.
    """
    if not torch.cuda.is_available() or _is_cpu_launch():
        return torch.device("cpu")
    index = max(0, int(os.environ.get("LOCAL_RANK", 0))) % torch.cuda.device_count()
    if not cuda_build.has_kernels_for(torch.cuda.get_device_capability(index)):
        return torch.device("cpu")
    return torch.device("cuda", index)


def is_on_gpu() -> bool:
    """Return whether `get_device` is a GPU. Torch may detect a GPU that it does not support."""
    return get_device().type == "cuda"


def get_precision() -> str:
    """Return BCR_PRECISION, or "bf16" if the hardware supports it, else "fp32". Emulated bf16 is 100 times slower."""
    if precision := os.environ.get("BCR_PRECISION"):
        if precision not in PRECISIONS:
            raise InputError(f"BCR_PRECISION is {precision!r}; set it to bf16 or fp32.")
        if precision == "bf16" and not is_on_gpu() and not _has_cpu_bf16_kernels():
            raise InputError("BCR_PRECISION is 'bf16', but this CPU has no bf16 kernels; unset it or set it to fp32.")
        return precision
    if is_on_gpu():
        return "bf16" if torch.cuda.get_device_capability(get_device())[0] >= 8 else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def get_dtype() -> torch.dtype:
    """Return the dtype of model weights."""
    return PRECISIONS[get_precision()]


def enable_autocast() -> torch.autocast:
    """Return an autocast context that runs a model with fp32 weights at `get_precision`."""
    return torch.autocast(get_device().type, torch.bfloat16, get_precision() == "bf16")


def get_memory_gb() -> float:
    """Return the total memory of the compute device in GB."""
    return torch.cuda.get_device_properties(get_device()).total_memory / 1e9 if is_on_gpu() else get_host_memory_gb()


def get_host_memory_gb() -> float:
    """Return the host's total memory in GB, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())]) / 1e9


def has_large_gpu() -> bool:
    """Return whether the device is a bf16 GPU with enough memory to default to a 7B model."""
    return is_on_gpu() and get_memory_gb() >= LARGE_GPU_GB and get_precision() == "bf16"


def describe_device() -> str:
    """Return the device name and precision, as shown in reports."""
    if is_on_gpu():
        return f"{torch.cuda.get_device_name(get_device())}, {get_precision()}"
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads, {get_precision()}"


def explain_device() -> str:
    """Return a message that states which device is used and why, with the fix if a GPU is unused."""
    if is_on_gpu():
        return f"Running on the GPU ({describe_device()}, {get_memory_gb():.0f} GB)."
    reason = "accelerate was launched for the CPU." if _is_cpu_launch() else cuda_build.explain_missing_gpu()
    return f"Running on the CPU ({describe_device()}, {get_memory_gb():.0f} GB): {reason}"


def estimate_weights_gb(spec: Checkpoint) -> float:
    """Return the size in GB of the weights of `spec` at `get_precision`."""
    return spec.gb * get_dtype().itemsize / 2


def estimate_required_gb(spec: Checkpoint) -> float:
    """Return the GB needed to run `spec`: weights, activations, libraries and auxiliary models."""
    return estimate_weights_gb(spec) * 1.3 + 2


def check_memory(spec: Checkpoint) -> str | None:
    """Return a message fragment if the device has too little memory for `spec`, otherwise None."""
    if estimate_required_gb(spec) <= get_memory_gb():
        return None
    kind = "GPU memory" if is_on_gpu() else "memory"
    return f"needs about {estimate_required_gb(spec):.0f} GB of {kind} and this machine has {get_memory_gb():.0f}"


def release_memory() -> None:
    """Collect garbage and empty the CUDA cache."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextmanager
def translate_memory_errors(model: str, error_class: type[ModelError] = ModelError) -> Iterator[None]:
    """Convert a GPU or host out-of-memory error within the context to `error_class`, and release the memory."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # the frames reference the activations
        release_memory()
        subject = "The GPU" if "CUDA" in str(error) else "This machine"
        alternative = "" if model == SMALLEST_MODEL else f", or {SMALLEST_MODEL}"
        suggestion = f"close other programs, or use a smaller image or box{alternative}"
        raise error_class(f"{subject} ran out of memory with {model}; {suggestion}.") from None


def _has_cpu_bf16_kernels() -> bool:
    """Return whether oneDNN has bf16 forward and backward kernels. AVX-512 emulates them; AVX2 lacks the backward."""
    if not torch.backends.mkldnn.is_available():  # a build without oneDNN uses torch's own kernels
        return True
    return torch.backends.cpu.get_cpu_capability() != "AVX2" and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _is_cpu_launch() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
