"""Geometry for the live plots. They are inline SVG, which updates about 10 times faster than a plotting library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import Step

P_YES = "P(yes)"
MAX_POINTS = 120
MIN_AXIS_STEPS = 10  # minimum extent of the x axis
MAX_DECADES = 6  # maximum range of a log axis

# Display labels of the loss terms.
TERM_LABELS = {
    "stat": "region's statistics against the background's",
    "dict": "region rebuilt from the background",
    "pres": "background kept",
    "tv": "roughness of the change",
    "attention": "attention on the region",
    "value": "content read from the region",
    "anchor": "gap to a painted-out copy",
    "features": "encoders' gap to a painted-out copy",
    "ssim": "how much the change shows",
    "cosine": "likeness to the original's features",
    "yes": "leaning to no",
    "adv": "leaning to no",
    "clip": "likeness to the thing's name",
    "name": "gap to the thing's name",
    "reg": "distance from the original",
    "hidden_state": "language model's gap to that copy",
    "caption_kl": "change in the rest of the caption",
    "word_penalty": "chance of naming it",
    "detail_penalty": "chance of telling its details",
    "invention_penalty": "chance of inventing something",
    "answer_margin": "leaning to yes",
    "context_margin": "denying what is still there",
}


@dataclass(frozen=True)
class PlotLine:
    """One series. `points` are percentages of the plot's size, with the origin at the top left."""

    name: str
    points: list[tuple[float, float]]
    last_value: float

    @property
    def label(self) -> str:
        """The display label of the series."""
        return TERM_LABELS.get(self.name, self.name.replace("_", " "))

    @property
    def path(self) -> str:
        """The value of an SVG `points` attribute."""
        return " ".join(f"{x},{y}" for x, y in self.points)


@dataclass(frozen=True)
class Plot:
    """The series of one method, indexed by step."""

    lines: list[PlotLine]
    last_step: int
    logarithmic: bool = False


@dataclass(frozen=True)
class ConfidencePlot(Plot):
    """P(yes) by step for one method."""

    method: str = ""
    value: float | None = None  # of the current image; None while it is unknown
    is_sparse: bool = False  # the method reports no P(yes) between the original and the saved file


def build_confidence_plot(
    method: str, steps: Sequence[Step], before: JudgeOutput | None = None, after: JudgeOutput | None = None
) -> ConfidencePlot:
    """Return P(yes) by step, starting at the judge's value `before` and ending at its value `after` on the saved file.

    Of a judge's several questions, the largest P(yes) is used.
    """
    last_step = steps[-1].number if steps else 0
    series = [(step.number, step.watched[P_YES]) for step in steps if P_YES in step.watched]
    series = _downsample_series(series)
    is_sparse = not any(step_number for step_number, _ in series)
    if before and before.p_yes:
        series = [(0, max(before.p_yes.values())), *(point for point in series if point[0])]
    is_value_known = not (is_sparse and last_step)
    axis_length = max(last_step, MIN_AXIS_STEPS)
    if after:
        is_value_known = bool(after.p_yes)
        axis_length = max(last_step, 1)
        series += [(axis_length, max(after.p_yes.values()))] if after.p_yes else []
    lines = [_build_line(P_YES, series, axis_length, float)] if series else []
    value = series[-1][1] if series and is_value_known else None
    return ConfidencePlot(lines, last_step, method=method, value=value, is_sparse=is_sparse)


def build_loss_plot(steps: Sequence[Step]) -> Plot | None:
    """Return the plot of each loss term by step, or None if there is none. It is logarithmic unless a term is < 0."""
    steps = [step for step in steps if step.terms]
    values = [value for step in steps for value in step.terms.values() if math.isfinite(value)]
    if not values:
        return None
    maximum = max(values)
    logarithmic = min(values) >= 0 and maximum > 0
    scale = math.log if logarithmic else float
    minimum = max(min(values), maximum / 10**MAX_DECADES) if logarithmic else min(values)

    def normalize_value(value: float) -> float:
        if maximum == minimum:
            return 0.5
        return (scale(max(value, minimum)) - scale(minimum)) / (scale(maximum) - scale(minimum))

    axis_length = max(steps[-1].number, MIN_AXIS_STEPS)
    lines = []
    for name in dict.fromkeys(name for step in steps for name in step.terms):
        series = [(step.number, step.terms[name]) for step in steps if name in step.terms]
        lines.append(_build_line(name, _downsample_series(series), axis_length, normalize_value))
    return Plot(lines, steps[-1].number, logarithmic)


def _downsample_series(series: list[tuple[int, float]]) -> list[tuple[int, float]]:
    stride = 1 + len(series) // MAX_POINTS
    return [*series[:-1:stride], *series[-1:]]


def _build_line(
    name: str, series: list[tuple[int, float]], axis_length: int, normalize_value: Callable[[float], float]
) -> PlotLine:
    """Return the line for `series`; `normalize_value` maps a value to a height in [0, 1]."""
    points = [
        (round(100 * step_number / axis_length, 1), round(100 * (1 - normalize_value(value)), 1))
        for step_number, value in series
    ]
    return PlotLine(name, points, series[-1][1])
