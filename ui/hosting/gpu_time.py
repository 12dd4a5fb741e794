"""Estimates of the GPU time to request from ZeroGPU, and its allocation among methods."""

import math
from dataclasses import replace

from bcr_core.methods.settings import Settings
from bcr_core.models.loading.catalogue import ModelSpec

from ..queue.tasks import AskTask, CompareTask, FindTask, GhostTask, RejudgeTask, ScoreTask, TaskSpec

# Unmeasured estimates, in seconds on a large GPU.
STARTUP_SECONDS = 4  # moving the weights onto the GPU
JUDGE_SECONDS = 2  # one judge on one image
THINKING_JUDGE_SECONDS = 30
GRID_SECONDS = 2  # the other cells of a wide verdict
DETECTOR_SECONDS = 6  # a search or a check of the covers, mostly on the CPU
STEP_SECONDS = 0.12
TILING_FAMILIES = ("idefics3", "llava_next", "qwen2_5_vl", "qwen3_vl", "glm4v", "gemma3")
TILING_FACTOR = 3

# ZeroGPU charges 1.5 times the requested duration, and an anonymous client has 120 s a day. This allows two default
# comparisons and one segmentation.
DEFAULT_COMPARISON_SECONDS = 36
MIN_OPTIMISING_SECONDS = 10
TIME_WEIGHTS = {"bcr-plus": 2}  # default 1; BCR+ produces the primary result


def estimate_gpu_seconds(task: TaskSpec) -> int:
    """Return the GPU duration to request for `task`, in seconds."""
    match task:
        case CompareTask():
            optimisation_seconds = sum(_get_step_seconds(task.model) * settings.steps for settings in task.runs)
            if task.shortened:
                remaining_seconds = max(
                    DEFAULT_COMPARISON_SECONDS - _estimate_overhead_seconds(task), MIN_OPTIMISING_SECONDS
                )
                optimisation_seconds = min(optimisation_seconds, remaining_seconds)
            return math.ceil(_estimate_overhead_seconds(task) + optimisation_seconds)
        case RejudgeTask():
            return math.ceil(_estimate_overhead_seconds(task.result_task))
        case AskTask():
            return STARTUP_SECONDS + _get_judge_seconds(task.model) * (1 + len(task.cards))
        case GhostTask():
            judge_call_count = 2 * task.settings.ghost.attempts if task.settings.method == "ghost" else 3
            pass_count = 1 if task.settings.method == "cue" else 2  # few of Cue's steps run the language model
            optimisation_seconds = pass_count * task.settings.steps * _get_step_seconds(task.model)
            return math.ceil(STARTUP_SECONDS + judge_call_count * _get_judge_seconds(task.model) + optimisation_seconds)
        case FindTask():
            return STARTUP_SECONDS + DETECTOR_SECONDS
        case ScoreTask():
            return STARTUP_SECONDS + 2 * JUDGE_SECONDS
    return STARTUP_SECONDS


def apply_time_limits(task: CompareTask, seconds: float) -> CompareTask:
    """Return `task` with `seconds`, minus the overhead, divided among its optimising methods by `TIME_WEIGHTS`."""
    weights = {settings.method: TIME_WEIGHTS.get(settings.method, 1) * (settings.steps > 0) for settings in task.runs}
    seconds_per_weight = (seconds - _estimate_overhead_seconds(task)) / max(1, sum(weights.values()))
    runs = (
        settings.model_copy(update={"seconds": seconds_per_weight * weights[settings.method]}) for settings in task.runs
    )
    return replace(task, runs=tuple(runs))


def _estimate_overhead_seconds(task: CompareTask) -> float:
    """Return the seconds for startup and for evaluating the original and each output file."""
    output_seconds = sum(_estimate_evaluation_seconds(task, settings) for settings in task.runs)
    output_seconds += DETECTOR_SECONDS * len(task.runs) * task.has_covered_targets
    return (
        STARTUP_SECONDS + _estimate_evaluation_seconds(task, task.runs[0]) + output_seconds * (2 if task.cover else 1)
    )


def _estimate_evaluation_seconds(task: CompareTask, settings: Settings) -> float:
    judge_seconds = sum(_get_judge_seconds(spec) for spec in (task.model, *task.judges))
    return judge_seconds + (GRID_SECONDS if settings.reach == "wide" else 0)


def _get_judge_seconds(spec: ModelSpec) -> int:
    return THINKING_JUDGE_SECONDS if spec.family == "glm4v" else JUDGE_SECONDS


def _get_step_seconds(spec: ModelSpec) -> float:
    is_tiled = spec.family in TILING_FAMILIES and not spec.processor
    return STEP_SECONDS * (TILING_FACTOR if is_tiled else 1)
