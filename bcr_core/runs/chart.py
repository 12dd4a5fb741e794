"""An SVG scatter chart of a rate against a distance."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2

from bcr_core.runs.stats import Estimate

TEMPLATE = Path(__file__).with_suffix(".svg")
TICK_COUNT = 5


@dataclass
class Chart:
    """One numbered point per label, with the rate's confidence interval. Points that lack a mean are omitted."""

    title: str
    x_label: str
    y_label: str
    points: Mapping[str, tuple[Estimate, Estimate]]  # label -> (distance >= 0, rate in [0, 1])

    def render_svg(self) -> str:
        """Return the SVG source. Its background is opaque, so it is legible in light and dark themes."""
        points = [(label, x, y) for label, (x, y) in self.points.items() if x.n and y.n]
        max_distance = max((x.mean or 0 for _, x, _ in points), default=0)
        x_max = max(1, math.ceil(max_distance * 10)) / 10
        template = jinja2.Template(TEMPLATE.read_text(encoding="utf-8"), autoescape=True, trim_blocks=True)
        return template.render(chart=self, points=points, x_max=x_max, tick_count=TICK_COUNT)
