"""The optimisation loop: projected Adam, seeding, stopping and step events. A method supplies the loss."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from bcr_core.attack.defense_transform import DefenseTransform
from bcr_core.attack.graphs import CudaGraphRunner
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.settings import LoopSettings, compute_step_size
from bcr_core.errors import ModelError
from bcr_core.events import EventGenerator, Step


class Objective(ABC):
    """Named loss terms of a perturbation, on any number of surrogates. `x` is an image [3, height, width]."""

    random_start = 0.0  # the amplitude of the initial uniform noise, as a fraction of ε
    # Whether a step can be captured as a CUDA graph: `compute_losses` never syncs with the host, and depends only on
    # `x`, `phase` and tensors that are updated in place.
    replayable = False

    def __init__(self, perturbation: Perturbation, settings: LoopSettings) -> None:
        self.perturbation = perturbation
        self.settings = settings
        self.phase: Hashable = None  # steps with equal phases share a CUDA graph; None: no graph

    @cached_property
    def betas(self) -> tuple[float, float]:
        """Adam's betas. A method with its own betas overrides this attribute."""
        return self.settings.betas

    @abstractmethod
    def compute_losses(self, x: Tensor) -> dict[str, Tensor]:
        """Return the weighted scalar loss terms by name. The loop minimises their sum."""

    def get_initial_image(self) -> Tensor:
        """Return the initial iterate [3, height, width]."""
        return self.perturbation.clean

    def prepare_step(self, x: Tensor, step: int) -> None:  # noqa: B027 (an optional hook)
        """Refresh caches or validate. `step` is 0-based, and `x` is quantised to 8 bits."""

    def should_stop(self) -> bool:
        """Return whether to stop early. Called after each `prepare_step`."""
        return False

    def get_step_scale(self, step: int) -> float:
        """Return the factor on the step size at `step`."""
        return 1.0

    def get_metrics(self) -> dict[str, float]:
        """Return metrics that are displayed with the loss but not minimised."""
        return {}

    def select_best_image(self, x: Tensor) -> Tensor:
        """Return the iterate [3, height, width] to save, given the last iterate `x`."""
        return x


class IterativeAttack(ABC):
    """A method that implements its own update. `run_attack` emits step events and applies the step and time limits."""

    settings: LoopSettings
    has_steps: bool  # False if its only iterate is the final image

    @abstractmethod
    def generate_iterates(self) -> Iterator[Any]:
        """Yield the iterate after each step, in any format that `render_image` accepts."""

    @abstractmethod
    def compute_losses(self) -> dict[str, float]:
        """Return the loss terms of the last step, for display."""

    @abstractmethod
    def render_image(self, iterate: Any) -> Image.Image:
        """Return `iterate` as a full-size 8-bit image."""


class Adam:
    """Adam's update direction. Unlike `torch.optim.Adam`, it owns no parameter, so the caller can project."""

    def __init__(self, like: Tensor, betas: tuple[float, float]) -> None:
        self.betas = betas
        self.mean = torch.zeros_like(like)
        self.square = torch.zeros_like(like)
        self.steps = 0

    def compute_update(self, grad: Tensor) -> Tensor:
        """Update the moment estimates with `grad`, and return the update direction in the same shape."""
        beta1, beta2 = self.betas
        self.steps += 1
        self.mean.lerp_(grad, 1 - beta1)
        self.square.lerp_(grad.square(), 1 - beta2)
        mean = self.mean / (1 - beta1**self.steps)
        square = self.square / (1 - beta2**self.steps)
        return mean / (square.sqrt() + 1e-12)


def run_attack(attack: Objective | IterativeAttack) -> EventGenerator[tuple[Image.Image, int]]:
    """Run `attack`, yielding step events. Return the full-size 8-bit image and the step count."""
    return _run_iterative_attack(attack) if isinstance(attack, IterativeAttack) else _minimise_objective(attack)


def _run_iterative_attack(attack: IterativeAttack) -> EventGenerator[tuple[Image.Image, int]]:
    settings = attack.settings
    iterates = attack.generate_iterates()
    last_iterate = None
    steps = 0
    start_time = time.perf_counter()
    while steps < settings.steps:
        try:
            with torch.enable_grad():
                last_iterate = next(iterates)
        except StopIteration:
            break
        if not attack.has_steps:
            break
        steps += 1
        seconds = time.perf_counter() - start_time
        yield Step(settings.method, steps, settings.steps, attack.compute_losses(), seconds)
        if seconds > settings.seconds:
            break
    return attack.render_image(last_iterate), steps


def _minimise_objective(objective: Objective) -> EventGenerator[tuple[Image.Image, int]]:
    perturbation = objective.perturbation
    settings = objective.settings
    defence = DefenseTransform(settings.through, perturbation, settings.seed) if settings.through else None

    def apply_defence(x: Tensor) -> Tensor:
        return defence(x) if defence else x

    def compute_gradient(x: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            quantised = x + (perturbation.quantise_image(x) - x).detach()  # with a straight-through gradient
            terms = objective.compute_losses(apply_defence(quantised))
            (grad,) = torch.autograd.grad(torch.stack(list(terms.values())).sum(), x)
        return {name: term.detach() for name, term in terms.items()}, perturbation.project_grad(grad)

    x = _get_initial_image(objective)
    adam = Adam(x, objective.betas)
    losses: dict[str, float] = {}
    graph_runner = CudaGraphRunner(compute_gradient) if objective.replayable and x.is_cuda and not defence else None
    start_time = time.perf_counter()
    for step in range(settings.steps):
        objective.prepare_step(apply_defence(perturbation.quantise_image(x)), step)
        if objective.should_stop():
            break
        terms, grad = (
            graph_runner(objective.phase, x) if graph_runner and objective.phase is not None else compute_gradient(x)
        )
        *values, max_gradient = torch.stack([*terms.values(), grad.abs().max()]).tolist()  # a single GPU sync
        if not math.isfinite(max_gradient) or (max_gradient == 0 and step == 0):
            raise ModelError(
                f"{settings.method} produced a gradient of {max_gradient}; try other layers, weights or boxes."
            )
        seconds = time.perf_counter() - start_time
        step_size = compute_step_size(settings, seconds / (step + 1)) * objective.get_step_scale(step)
        x = perturbation.project_image(x - step_size * adam.compute_update(grad))
        losses = losses | dict(zip(terms, values, strict=True))  # a term that did not run keeps its last value
        yield Step(settings.method, step + 1, settings.steps, losses, seconds, objective.get_metrics())
        if seconds > settings.seconds:
            break
    # With a defence, the objective's checkpoints are the defence's outputs and not valid iterates.
    final_iterate = x if defence else objective.select_best_image(x)
    return perturbation.render_image(final_iterate), adam.steps


def _get_initial_image(objective: Objective) -> Tensor:
    settings = objective.settings
    clean = objective.perturbation.clean
    noise = torch.rand(clean.shape, generator=torch.Generator().manual_seed(settings.seed)) * 2 - 1
    fraction = objective.random_start or (settings.restart_noise if settings.seed else 0.0)
    return objective.perturbation.project_image(
        objective.get_initial_image() + noise.to(clean) * settings.eps * fraction
    )
