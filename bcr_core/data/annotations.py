"""Types and geometry shared by the COCO and VOC readers."""

import math
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bcr_core.images.boxes import Size


class Instance(NamedTuple):
    """One annotated object."""

    box: tuple[float, ...]  # x0, y0, x1, y1
    segmentation: Any = None  # COCO RLE, or polygons as arrays of 32-bit floats

    @property
    def mask(self) -> Any:
        """`segmentation` as a JSON value."""
        if isinstance(self.segmentation, list) and all(isinstance(polygon, array) for polygon in self.segmentation):
            return [[round(number, 2) for number in polygon] for polygon in self.segmentation]
        return self.segmentation


@dataclass
class AnnotatedImage:
    """An image and its instances, by category name."""

    id: Any
    location: str  # in the source, for messages
    path: Path
    size: Size
    objects: dict[str, list[Instance]] = field(default_factory=dict)
    crowds: set[str] = field(default_factory=set)  # category names that have an `iscrowd` annotation


@dataclass(frozen=True)
class SkippedInput:
    """An entry that cannot be used."""

    location: str
    cause: str
    image: Path | None = None  # the image that the entry refers to; None if that is unknown

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}"


def rotate_box(box: tuple[float, ...], degrees: float) -> tuple[float, ...]:
    """Return the axis-aligned bounds of `box` rotated about its centre, which is how CVAT stores a rotated box."""
    if not degrees:
        return box
    x0, y0, x1, y1 = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width = (x1 - x0) * cosine + (y1 - y0) * sine
    height = (x1 - x0) * sine + (y1 - y0) * cosine
    return (x0 + x1 - width) / 2, (y0 + y1 - height) / 2, (x0 + x1 + width) / 2, (y0 + y1 + height) / 2
