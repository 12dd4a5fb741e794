"""Expected errors. Each message is one sentence: the cause, then the remedy."""

import errno
import re

# Allocation failures of torch, C++, OpenCV, safetensors, Pillow and the dynamic loader. None raises MemoryError.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|insufficient memory|bad_alloc|ALLOC_FAILED"
    r"|failed to map segment|can't start new thread",
    re.IGNORECASE,
)


class InputError(ValueError):
    """An image, region, option or file is invalid."""


class ModelError(RuntimeError):
    """A model ran out of memory on one input, or returned a zero or non-finite gradient."""


class LoadError(ModelError):
    """A model cannot be downloaded, loaded or connected to, or exceeds memory. Independent of the input."""


EXPECTED_ERRORS = (InputError, ModelError, OSError, MemoryError)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a library's allocation failure, on the host or on a GPU."""
    if isinstance(error, InputError | ModelError):
        return False
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    is_torch_error = type(error).__name__ == "OutOfMemoryError"  # by name: this layer cannot import torch
    return isinstance(error, MemoryError) or is_torch_error or bool(_OUT_OF_MEMORY.search(str(error)))


def is_expected(error: BaseException) -> bool:
    """Return whether `format_error` handles `error`. Any other error is a bug and keeps its traceback."""
    return isinstance(error, EXPECTED_ERRORS) or is_out_of_memory(error)


def format_error(error: BaseException) -> str:
    """Return the user-facing message for an expected `error`."""
    if is_out_of_memory(error):
        return "This machine ran out of memory; close other programs, or use a smaller image or model."
    if isinstance(error, OSError) and error.strerror:
        location = f" ({error.filename})" if error.filename else ""
        return f"{error.strerror}{location}; fix that and run it again."
    return str(error)
