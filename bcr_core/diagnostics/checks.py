"""`bcr doctor --run`: offline checks of each method, the verdict, GHOST and CUDA graphs on this machine."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core.attack.graphs import CudaGraphRunner
from bcr_core.attack.loop import run_attack
from bcr_core.diagnostics import workload
from bcr_core.diagnostics.ghost_checks import get_ghost_checks
from bcr_core.diagnostics.outcomes import CheckFailedError, CheckSkipped
from bcr_core.evaluation.evaluator import Evaluator
from bcr_core.events import EventGenerator, Status
from bcr_core.images import io as image_io
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.registry import METHODS, find_method
from bcr_core.methods.settings import MethodOptions, Settings, parse_settings
from bcr_core.models.loader import ModelLoader
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines import conceal
from bcr_core.pipelines.preparation import PreparedImage

BOX_FRACTION = 0.15
CPU_STEPS = 2
GPU_STEPS = 12  # enough for BCR+ to capture and replay its graphs, and to validate
WIDE_STEPS = 12  # enough for a step on each encoder, and a validation
MIN_COSINE = 0.99  # between two gradients of one step; in bf16 they differ with the summation order


def run_checks(spec: ModelSpec) -> EventGenerator[list[dict[str, Any]]]:
    """Return one row per check: `name`, `outcome` (ok, failed or skipped), `detail`, `seconds` and `peak_gb`."""
    prepared_images: list[PreparedImage] = []
    loader = workload.RandomWeightLoader()

    def check_preparation() -> EventGenerator[str]:
        prepared_images.append((yield from workload.prepare_synthetic_image(spec, BOX_FRACTION, loader)))
        return "the tower and greedy decoding run"

    steps = GPU_STEPS if hardware.is_on_gpu() else CPU_STEPS
    yield from loader.load_model(spec)  # outside the checks: insufficient memory is an error, not a failed check
    rows = [(yield from _run_check("reading", check_preparation))]
    if not prepared_images:
        return rows
    attack_input = prepared_images[0].attack_input
    runs = {
        name: parse_settings(spec, name, MethodOptions(steps=steps, reach="model"))
        for name in METHODS
        if METHODS[name].steps
    }
    checks = {name: partial(_check_method, attack_input, settings) for name, settings in runs.items()}
    wide_settings = parse_settings(spec, options=MethodOptions(steps=WIDE_STEPS, reach="wide"))
    checks["bcr-plus, wide"] = partial(_check_method, attack_input, wide_settings)
    checks["verdict"] = partial(_check_verdict, prepared_images[0].evaluator, runs["bcr-plus"], loader)
    checks["same seed"] = partial(_check_seed, attack_input, runs["bcr-plus"])
    checks["CUDA graph"] = partial(_check_graph, attack_input, runs["bcr-plus"])
    checks |= get_ghost_checks(attack_input.model, attack_input.image)
    for name, check in checks.items():
        rows.append((yield from _run_check(name, check)))
    return rows


def _run_check(name: str, check: Callable[[], EventGenerator[str]]) -> EventGenerator[dict[str, Any]]:
    yield Status(f"Checking: {name}")
    memory = workload.PeakMemory()
    start_time = time.perf_counter()
    try:
        outcome, detail = "ok", (yield from check())
    except CheckSkipped as reason:
        outcome, detail = "skipped", str(reason)
    except Exception as error:  # any exception fails this check, and the others still run
        outcome, detail = "failed", f"{type(error).__name__}: {error}".partition("\n")[0]
    seconds = time.perf_counter() - start_time
    memory.update_peak()
    return {"name": name, "outcome": outcome, "detail": detail, "seconds": seconds, "peak_gb": memory.gb}


def _generate_image(attack_input: AttackInput, settings: Settings) -> EventGenerator[Image.Image]:
    objective = find_method(settings.method, settings.reach).load_implementation()(attack_input, settings)
    image, _ = yield from run_attack(objective)
    return image


def _compute_max_difference(first: Image.Image, second: Image.Image) -> int:
    return int(np.abs(np.asarray(first, np.int16) - np.asarray(second)).max())


def _check_method(attack_input: AttackInput, settings: Settings) -> EventGenerator[str]:
    """Check that pixels change within ε. `run_attack` raises for a zero or non-finite gradient."""
    max_difference = _compute_max_difference(attack_input.image, (yield from _generate_image(attack_input, settings)))
    max_levels = round(settings.eps * 255)
    detail = f"pixels changed by up to {max_difference} of the {max_levels} levels allowed"
    if not 0 < max_difference <= max_levels:
        raise CheckFailedError(detail)
    return detail


def _check_verdict(evaluator: Evaluator, settings: Settings, loader: ModelLoader) -> EventGenerator[str]:
    result = yield from conceal.evaluate_external_file(
        evaluator, settings, image_io.encode_image(evaluator.control_image), 0, time.perf_counter(), loader=loader
    )
    if not result.after.caption:
        raise CheckFailedError("the saved file has an empty caption")
    return "a saved file is captioned and judged"


def _check_seed(attack_input: AttackInput, settings: Settings) -> EventGenerator[str]:
    """Check that a seed reproduces its image on a CPU. GPU reductions are non-deterministic, so a GPU may differ."""
    first = yield from _generate_image(attack_input, settings)
    second = yield from _generate_image(attack_input, settings)
    if first == second:
        return "two runs produced identical images"
    detail = f"two runs differ by up to {_compute_max_difference(first, second)} levels"
    if not hardware.is_on_gpu():
        raise CheckFailedError(detail)
    return f"{detail}, as they may on a GPU"


def _check_graph(attack_input: AttackInput, settings: Settings) -> EventGenerator[str]:
    """Compare the graph's gradient with the eager one, on a different input from the captured one."""
    if not hardware.is_on_gpu():
        raise CheckSkipped("there is no GPU")
    objective = METHODS[settings.method].load_implementation()(attack_input, settings)
    if not objective.replayable:
        raise CheckSkipped("this model's steps run eagerly")

    def compute_gradient(x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(torch.stack(list(objective.compute_losses(x).values())).sum(), x)[0]

    clean = objective.perturbation.clean
    for step in (0, 1):  # the language terms start at step 1
        objective.prepare_step(clean, step)
    yield Status("Capturing a step")
    graph_runner = CudaGraphRunner(compute_gradient)
    for x in (clean, clean, objective.get_initial_image()):  # a warm-up, the capture, a replay
        graph_gradient = graph_runner(objective.phase, x).flatten().clone()
    if graph_runner.failure:
        raise CheckFailedError(f"steps run eagerly, since the capture failed: {graph_runner.failure}")
    eager_gradient = compute_gradient(x).flatten()
    cosine = float(F.cosine_similarity(graph_gradient, eager_gradient, dim=0, eps=0))
    ratio = float(graph_gradient.norm() / eager_gradient.norm())
    detail = f"against the eager gradient: cosine {cosine:.5f}, norm ratio {ratio:.4f}"
    if not (cosine >= MIN_COSINE and 0.95 < ratio < 1.05):
        raise CheckFailedError(detail)
    return detail
