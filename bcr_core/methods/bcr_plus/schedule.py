"""Which losses run at each step of BCR+, when it validates, and how large its steps are."""

import math
from dataclasses import dataclass

from bcr_core.methods.configs.bcr_plus import LinearStepSize, ScheduleConfig


@dataclass(frozen=True)
class Schedule:
    """Pure functions of the step index, which counts from 0."""

    config: ScheduleConfig
    step_limit: int
    token_fraction: float  # of the named model's tokens that the regions touch
    pixel_fraction: float  # of the image's pixels that may change
    has_text: bool

    @property
    def first_validation_step(self) -> int:
        shortened = math.ceil(self.config.first_validation_fraction * self.step_limit)
        return min(self.config.first_validation_step, shortened)

    @property
    def averaging(self) -> float:
        """The newest iterate's weight in the running average; larger in a shortened run."""
        return max(self.config.averaging, 2 / (self.first_validation_step + 1))

    def is_validation_step(self, step: int) -> bool:
        offset = step - self.first_validation_step
        return offset >= 0 and offset % self.config.validation_interval == 0

    def is_model_step(self, step: int) -> bool:
        offset = step - self.first_validation_step
        interval = self.config.repair_model_interval if offset >= 0 else self.config.model_interval
        has_started = step >= self.config.model_start_fraction * self.first_validation_step
        return has_started and (offset + self.config.model_lead_steps) % interval == 0

    def is_refresh_step(self, step: int) -> bool:
        interval = self.config.cache_refresh_interval
        return interval > 0 and step % interval == 0

    def is_jpeg_step(self, step: int) -> bool:
        interval = self.config.jpeg_interval
        return interval > 0 and (step + 1) % interval == 0

    def get_eps_fraction(self, failure_count: int) -> float:
        """Return the fraction of the user's ε that is allowed after `failure_count` failed validations.

        Text, and a run too short to grow to the full ε, get all of it from the start.
        """
        initial, growth = self.config.initial_eps_fraction, self.config.eps_growth
        validation_limit = len(range(self.first_validation_step, self.step_limit, self.config.validation_interval))
        if self.has_text or math.log(initial) + validation_limit * math.log(growth) < 0:
            return 1.0
        return math.exp(min(0.0, math.log(initial) + failure_count * math.log(growth)))

    def get_step_scale(self, step: int) -> float:
        """Return the multiplier of the step size. It is larger for a small region, which has fewer pixels to use."""
        config = self.config.step_size
        if isinstance(config, LinearStepSize):
            relative_size = min(1.0, self.pixel_fraction / config.nominal_fraction)
            decay = 1 - (1 - config.final_scale) * min(1, step / self.first_validation_step)
            return (config.max_scale - (config.max_scale - 1) * relative_size) * decay
        scale = (config.nominal_fraction / self.token_fraction) ** config.size_exponent
        scale = min(max(scale, config.min_scale), config.max_scale)
        if self.has_text:  # text has far more contrast than ε, so its steps do not decay
            return scale
        return scale * config.final_scale ** min(1, step / config.decay_steps)
