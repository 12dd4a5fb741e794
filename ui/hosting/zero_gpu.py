"""Task execution on ZeroGPU, and its error messages. Only this module imports `spaces`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import spaces
from spaces import zero

from bcr_core.errors import ModelError, format_error, is_expected
from bcr_core.events import Status

from ..queue import runners
from ..queue.tasks import CompareTask, TaskSpec
from .gpu_time import apply_time_limits, estimate_gpu_seconds

QUOTA_ADVICE = "Sign in to Hugging Face for more, or run BCR Studio on your own machine."
EXPIRED_TOKEN_MESSAGE = (
    "Your ZeroGPU token expired while this job was queued; click the same button again. Finished results are kept."
)
ERROR_MESSAGES: dict[type[Exception], str] = {
    zero.ZeroGPUIllegalDuration: "This job needs more GPU time than ZeroGPU gives at once; use fewer steps or methods.",
    zero.ZeroGPUPendingCreditsExceeded: "Your other jobs on Hugging Face hold your GPU time; let them finish first.",
    zero.ZeroGPUQueueTimeout: "No GPU became free within a minute; try again.",
    zero.ZeroGPUTaskAborted: "ZeroGPU ended the job, most likely for overrunning its time; use fewer steps or methods.",
}


@dataclass(frozen=True)
class WorkerFailure:
    """An expected error, yielded and not raised: ZeroGPU terminates a worker that raises, and logs a failed run."""

    text: str


@spaces.GPU(duration=lambda task, image_path, seconds: seconds)
def run_on_gpu(task: TaskSpec, image_path: Path, seconds: int) -> Iterator[Any]:
    """Yield the events and outputs of `task` from a forked worker that reserves a GPU for `seconds`."""
    try:
        yield from runners.run_task(task, image_path)
    except Exception as error:
        if not is_expected(error):
            raise
        yield WorkerFailure(format_error(error))


def execute_task(task: TaskSpec, image_path: Path) -> Iterator[Any]:
    """Yield the events and outputs of `task`. Methods stop before the GPU time expires."""
    seconds = estimate_gpu_seconds(task)
    if isinstance(task, CompareTask):
        task = apply_time_limits(task, seconds)
    yield Status("Waiting for a GPU")
    try:
        for item in run_on_gpu(task, image_path, seconds):
            if isinstance(item, WorkerFailure):
                raise ModelError(item.text)
            yield item
    except zero.ZeroGPUTaskException as error:  # raised by the task itself, so propagate the original
        raise error.exception from error
    except zero.ZeroGPUException as error:
        raise ModelError(format_zero_gpu_error(error)) from error


def format_zero_gpu_error(error: zero.ZeroGPUException) -> str:
    """Return the user-facing message for an exception of the `spaces` package."""
    message = error.detail["message"]
    if isinstance(error, zero.ZeroGPUQuotaExceeded):
        return _format_quota_error(message)
    if message.startswith("Expired ZeroGPU proxy token"):
        return EXPIRED_TOKEN_MESSAGE
    return ERROR_MESSAGES.get(type(error), f"{error.detail['title']}: {message}; try again.")


def _format_quota_error(message: str) -> str:
    if message.startswith("Space app"):
        return "The GPU time for callers without a Hugging Face token is used up; open the Space on huggingface.co."
    if "runs limit" in message:
        return f"You have used up your number of ZeroGPU runs. {QUOTA_ADVICE}"
    quota_details = re.search(r"\(.*\)\. Try again in [^.]+", message)
    return (
        f"Your free GPU time is too short for this job{' ' + quota_details[0] if quota_details else ''}. {QUOTA_ADVICE}"
    )
