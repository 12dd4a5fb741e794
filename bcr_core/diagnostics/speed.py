"""`bcr speed`: times the published BCR loop and BCR+ with each reach, on one model in one run."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from bcr_core.attack.loop import Objective, run_attack
from bcr_core.diagnostics import workload
from bcr_core.events import EventGenerator, Status, Step, iterate_with_result
from bcr_core.images import io as image_io
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.bcr_plus.ensemble import load_surrogates
from bcr_core.methods.configs.bcr_plus import MODEL_REACH, WIDE_REACH
from bcr_core.methods.registry import METHODS, find_method
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.loader import PRETRAINED_LOADER, ModelLoader
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines import conceal

PUBLISHED_STEPS = 100
# A synthetic image has no object to hide, so each run stops at its first validation, the earliest possible stop.
STEPS = {"model": MODEL_REACH.schedule.first_validation_step, "wide": WIDE_REACH.schedule.first_validation_step}
EXCLUDED_WORK = "model loading, and the extra steps that a difficult image needs"
TOWER_PARAMETER_PATTERN = re.compile(r"\b(vision_model|vision_tower|visual)\.")


@dataclass
class Timing:
    """The timings of one BCR+ result."""

    steps: int
    step_seconds: float  # the median
    reading_seconds: float  # encoding the image and extracting the target's attributes
    optimising_seconds: float  # including setup and validation
    seconds: float  # the total, including the verdict
    cells: int  # the cell count of the verdict's grid
    peak_gb: float


def measure_speed(
    spec: ModelSpec, random_weights: bool, box_fraction: float, repeats: int, wide: bool = True
) -> EventGenerator[dict[str, Any]]:
    """Return the measurements of `bcr speed --json`. With `wide`, also those of wide reach, prefixed "wide_"."""
    yield Status(f"Loading {spec.id}")
    loader = workload.RandomWeightLoader() if random_weights else PRETRAINED_LOADER
    with hardware.translate_memory_errors(spec.id):
        attack_input = (yield from workload.prepare_synthetic_image(spec, box_fraction, loader)).attack_input
        published = yield from time_published_step(attack_input, repeats)
        yield Status("Warming up")
        step_flops = _count_step_flops(attack_input)
        timings = {}
        for reach in ("model", "wide") if wide else ("model",):
            timings[reach] = yield from _time_result(spec, box_fraction, reach, loader)
    measurements = {
        "model": spec.id,
        "weights": "random" if random_weights else "trained",
        "hardware": hardware.describe_device(),
        "box_share": round(
            attack_input.boxes[0].area / attack_input.model.get_visible_box(attack_input.image.size).area, 3
        ),
        "published_step_seconds": published,
        "published_seconds": published * PUBLISHED_STEPS,
        "step_ratio": published / timings["model"].step_seconds,
        "step_gflops": step_flops / timings["model"].step_seconds / 1e9,
        "matrix_gflops": _measure_matmul_flops(attack_input.model) / 1e9,
        "left_out": EXCLUDED_WORK,
    }
    for reach, timing in timings.items():
        reach_measurements = {
            "steps": timing.steps,
            "step_seconds": timing.step_seconds,
            "reading_seconds": timing.reading_seconds,
            "optimising_seconds": timing.optimising_seconds,
            "verdict_seconds": timing.seconds - timing.reading_seconds - timing.optimising_seconds,
            "cells": timing.cells,
            "result_seconds": timing.seconds,
            "result_ratio": published * PUBLISHED_STEPS / timing.seconds,
            "peak_gb": timing.peak_gb,
        }
        measurements |= {
            ("wide_" if reach == "wide" else "") + name: value for name, value in reach_measurements.items()
        }
    return measurements


def time_published_step(attack_input: AttackInput, repeats: int) -> EventGenerator[float]:
    """Return the median seconds per BCR step in fp32 through the entire tower, after one warm-up step."""
    spec = attack_input.model.spec
    last_layers = range(max(1, spec.depth - 3), spec.depth + 1)
    settings = parse_settings(spec, "bcr", MethodOptions(layers=last_layers, steps=repeats + 1))
    step_end_times = []
    with _cast_tower_to_fp32(attack_input.model):
        for event in run_attack(METHODS["bcr"].load_implementation()(attack_input, settings)):
            assert isinstance(event, Step)
            step_end_times.append(event.seconds)
            yield replace(event, method="the published loop")
    return float(median(np.diff(step_end_times)))


@contextmanager
def _cast_tower_to_fp32(model: Adapter) -> Iterator[None]:
    dtype = model.dtype
    weights = {
        weight: weight.data
        for name, weight in model.hf_model.named_parameters()
        if TOWER_PARAMETER_PATTERN.search(name)
    }
    try:
        model.dtype = torch.float32
        for weight, data in weights.items():
            weight.data = data.float()
        yield
    finally:
        model.dtype = dtype
        for weight, data in weights.items():
            weight.data = data


def _time_result(spec: ModelSpec, box_fraction: float, reach: str, loader: ModelLoader) -> EventGenerator[Timing]:
    """Return the timings from input image to verdict. The image is prepared anew, so reaches share no cache."""
    settings = parse_settings(spec, options=MethodOptions(reach=reach))
    objective_class = _limit_steps(find_method(settings.method, reach).load_implementation(), STEPS[reach])
    if reach == "wide":
        yield from load_surrogates(settings, loader)
    memory = workload.PeakMemory()
    prepared = yield from workload.prepare_synthetic_image(spec, box_fraction, loader)

    start_time = time.perf_counter()
    step_end_times = []
    for item in iterate_with_result(run_attack(objective_class(prepared.attack_input, settings))):
        memory.update_peak()
        if isinstance(item, Step):
            step_end_times.append(item.seconds)
            yield item
    image, steps = item  # type: ignore[misc]
    optimising_seconds = time.perf_counter() - start_time

    result = yield from conceal.evaluate_external_file(
        prepared.evaluator, settings, image_io.encode_image(image), steps, start_time, loader=loader
    )
    memory.update_peak()
    step_seconds = float(median(np.diff(step_end_times)))
    return Timing(
        steps, step_seconds, prepared.evaluator.seconds, optimising_seconds, result.seconds, len(result.grid), memory.gb
    )


def _limit_steps(objective_class: Any, steps: int) -> Any:
    """Return a subclass of `objective_class` that stops after `steps` steps and their validation, pass or fail."""

    class StepLimitedObjective(objective_class):
        def prepare_step(self, x: Tensor, step: int) -> None:
            super().prepare_step(x, step)
            self.step_count = step

        def should_stop(self) -> bool:
            return self.step_count >= steps

    return StepLimitedObjective


def _count_step_flops(attack_input: AttackInput) -> int:
    """Return the FLOPs of the matrix products in one `--reach model` step, forward and backward."""
    objective: Objective = METHODS["bcr-plus"].load_implementation()(
        attack_input, parse_settings(attack_input.model.spec, options=MethodOptions(reach="model"))
    )
    x = objective.perturbation.clean.clone().requires_grad_()
    for step in (0, 1):  # the language terms start at step 1
        objective.prepare_step(x.detach(), step)
    with FlopCounterMode(display=False) as counter:
        torch.stack(list(objective.compute_losses(x).values())).sum().backward()
    return counter.get_total_flops()


def _measure_matmul_flops(model: Adapter) -> float:
    side = 8192 if model.device.type == "cuda" else 1536
    matrix = torch.randn(side, side, device=model.device).to(model.dtype)
    seconds = []
    for _ in range(6):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # synchronises with the GPU
        seconds.append(time.perf_counter() - start_time)
    return 2 * side**3 / min(seconds)


def format_measurements(measurements: dict[str, Any]) -> list[str]:
    """Return the `measurements` of `measure_speed` as lines of text."""
    lines = [
        "{model}, {weights} weights, a box of {box_share:.0%}, on {hardware}",
        "A step: published {published_step_seconds:.3f} s, BCR+ {step_seconds:.3f} s: {step_ratio:.1f} times faster",
        "A BCR+ step runs at {step_gflops:.0f} GFLOP/s; a plain matrix product at {matrix_gflops:.0f}",
        f"The published loop: {{published_seconds:.1f}} s for {PUBLISHED_STEPS} steps, with no verdict",
    ]
    lines = [line.format(**measurements) for line in lines]
    lines.append("BCR+, --reach model: " + _format_result(measurements))
    if wide := {name.removeprefix("wide_"): value for name, value in measurements.items() if name.startswith("wide_")}:
        lines.append("BCR+, --reach wide: " + _format_result(wide))
    return [*lines, f"The image is synthetic. Excluded: {measurements['left_out']}."]


def _format_result(measurements: dict[str, Any]) -> str:
    return (
        "{result_seconds:.1f} s, {result_ratio:.1f} times faster, in {peak_gb:.1f} GB "
        "(reading {reading_seconds:.1f} s, {steps} steps and a validation {optimising_seconds:.1f} s, "
        "a {cells}-cell verdict {verdict_seconds:.1f} s)"
    ).format(**measurements)
