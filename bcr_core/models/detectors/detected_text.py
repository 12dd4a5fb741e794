"""The output type of the OCR engine and of the barcode decoder."""

import math
from dataclasses import dataclass

from bcr_core.images.boxes import Box

Polygon = tuple[tuple[float, float], ...]  # (x, y) vertices in pixels of the input image


@dataclass(frozen=True)
class DetectedText:
    """A line of text, or a barcode's payload."""

    text: str
    confidence: float  # from 0 to 1
    polygon: Polygon
    characters: tuple["DetectedText", ...] = ()  # OCR only: the line's characters in order, without whitespace

    @property
    def box(self) -> Box:
        """The bounding box of `polygon`, at least one pixel wide and high. It may extend beyond the image."""
        xs, ys = zip(*self.polygon, strict=True)
        return Box(math.floor(min(xs)), math.floor(min(ys)), math.floor(max(xs)) + 1, math.floor(max(ys)) + 1)
