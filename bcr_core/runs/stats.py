"""Means with 95% confidence intervals."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

Z_95 = 1.959964
RESAMPLE_COUNT = 2000
MIN_BOOTSTRAP_CASES = 10  # with fewer, a percentile bootstrap is far too narrow


class Estimate(NamedTuple):
    """A mean over `n` cases, with its confidence interval if one is defined."""

    mean: float | None
    low: float | None
    high: float | None
    n: int

    def __str__(self) -> str:
        if self.mean is None:
            return "–"
        digits = 0 if abs(self.mean) >= 20 else 2
        interval = "" if self.low is None else f" [{self.low:.{digits}f}, {self.high:.{digits}f}]"
        return f"{self.mean:.{digits}f}{interval} (n={self.n})"


def estimate_mean(values: Iterable[float | None], fraction: bool = False) -> Estimate:
    """Return the mean of the non-None `values`, with a Wilson interval if `fraction`, else a seeded bootstrap one."""
    samples = np.array([value for value in values if value is not None], float)
    n = len(samples)
    if not n:
        return Estimate(None, None, None, 0)
    mean = float(samples.mean())
    if fraction:
        return Estimate(mean, *_compute_wilson_interval(mean, n), n)
    if n < MIN_BOOTSTRAP_CASES:
        return Estimate(mean, None, None, n)
    return Estimate(mean, *_compute_bootstrap_interval(samples), n)


def _compute_wilson_interval(fraction: float, n: int) -> tuple[float, float]:
    scale = 1 + Z_95**2 / n
    centre = (fraction + Z_95**2 / (2 * n)) / scale
    half_width = Z_95 * (fraction * (1 - fraction) / n + Z_95**2 / (4 * n**2)) ** 0.5 / scale
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def _compute_bootstrap_interval(values: np.ndarray) -> tuple[float, float]:
    generator = np.random.default_rng(0)
    means = [generator.choice(values, len(values)).mean() for _ in range(RESAMPLE_COUNT)]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)
