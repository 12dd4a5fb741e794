"""The optimisation loop's settings. Importing this does not import torch."""

import math

from pydantic import BaseModel, ConfigDict


class LoopSettings(BaseModel):
    """All fields are stored with a run, and are part of a row's key."""

    model_config = ConfigDict(frozen=True)

    method: str
    eps: float
    steps: int
    step_size: float
    seed: int = 0
    seconds: float = math.inf  # the time limit; no step starts after it
    full_steps: int = 0  # the step count that `step_size` is tuned for; fewer steps are scaled up. 0: no scaling
    through: str | None = None  # a defence to optimise through, such as "jpeg:50"
    betas: tuple[float, float] = (0.9, 0.999)  # Adam's, unless the method's config has its own
    restart_noise: float = 0.1  # the amplitude of the initial uniform noise for a non-zero seed, as a fraction of ε
    max_scaled_step: float = 0.25  # the upper bound on a shortened run's scaled step size, as a fraction of ε
    # The working resolution relative to the finest view. Smaller images are not resized, so their rounding is exact.
    oversampling: float = 1.5


def compute_step_size(settings: LoopSettings, seconds_per_step: float = 0.0) -> float:
    """Return `step_size`, scaled up if the step or time limit allows fewer than `full_steps` steps."""
    expected_steps = min(settings.steps, settings.seconds / max(seconds_per_step, 1e-9))
    scaled = settings.step_size * settings.full_steps / max(expected_steps, 1)
    return max(settings.step_size, min(scaled, settings.max_scaled_step * settings.eps))


def eps_to_levels(eps: float) -> int:
    """Return the number of 8-bit levels that `eps` allows, rounded down."""
    return math.floor(eps * 255 + 1e-6)
