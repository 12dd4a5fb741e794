"""Boxes and points in pixels of the upright image, right and bottom excluded."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from bcr_core.errors import InputError

MAX_BOXES = 32
MAX_COVERAGE = 0.98

Size = tuple[int, int]  # width, height
BoxLike = str | Sequence[float] | np.ndarray


class Box(NamedTuple):
    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def area(self) -> int:
        return (self.x1 - self.x0) * (self.y1 - self.y0)

    @property
    def shorter_side(self) -> int:
        return min(self.x1 - self.x0, self.y1 - self.y0)


class Point(NamedTuple):
    x: int
    y: int


def parse_boxes(boxes: Iterable[BoxLike] | None, size: Size) -> list[Box]:
    """Parse one or several boxes with `parse_box`, clipped to an image of `size`."""
    raw_boxes = to_region_list(boxes)
    if not raw_boxes:
        raise InputError("There is no box; draw or pass one around the object (X0,Y0,X1,Y1).")
    if len(raw_boxes) > MAX_BOXES:
        raise InputError(f"There are {len(raw_boxes)} boxes; use at most {MAX_BOXES}.")
    parsed_boxes = [parse_box(box, size) for box in raw_boxes]
    if compute_coverage(parsed_boxes, Box(0, 0, *size)) > MAX_COVERAGE:
        raise InputError("The boxes cover the whole photo; leave some background unmarked.")
    return parsed_boxes


def to_region_list(raw_value: Any) -> list[Any]:
    """Return one or several boxes or points as a list. Accepts strings, sequences, NumPy arrays and tensors."""
    if raw_value is None:
        return []
    raw_value = _convert_to_builtin(raw_value)
    if isinstance(raw_value, str | Mapping) or not isinstance(raw_value, Iterable):
        return [raw_value]
    items = [_convert_to_builtin(item) for item in raw_value]
    is_single = items and all(_is_number(item) for item in items)
    return [items] if is_single else items


def parse_box(box: BoxLike, size: Size) -> Box:
    """Parse X0,Y0,X1,Y1 from a string or four numbers, clipped to an image of `size`."""
    numbers = _parse_numbers(box, 4)
    if numbers is None:
        raise InputError(f"The box {box!r} is not four numbers; write it as X0,Y0,X1,Y1 in pixels.")
    formatted = _format_numbers(numbers)
    if _is_normalized(numbers):
        raise InputError(
            f"The box {formatted} looks like fractions; use pixel coordinates of the {size[0]} x {size[1]} photo."
        )
    x0, y0, x1, y1 = map(round, numbers)
    if x1 < x0 or y1 < y0:
        raise InputError(_describe_reversed_box(numbers, size))
    if x0 == x1 or y0 == y1:
        raise InputError(
            f"The box {formatted} has no area; pass two opposite corners, X0,Y0,X1,Y1, not a width and height."
        )
    if x0 >= size[0] or y0 >= size[1] or x1 <= 0 or y1 <= 0:
        raise InputError(f"The box {formatted} lies outside the {size[0]} x {size[1]} photo; move it onto the object.")
    return Box(max(x0, 0), max(y0, 0), min(x1, size[0]), min(y1, size[1]))


def parse_point(point: BoxLike, size: Size) -> Point:
    """Parse X,Y from a string or two numbers, as a pixel of an image of `size`."""
    numbers = _parse_numbers(point, 2)
    if numbers is None:
        raise InputError(f"The point {point!r} is not two numbers; write it as X,Y in pixels.")
    formatted = _format_numbers(numbers)
    if _is_normalized(numbers):
        raise InputError(
            f"The point {formatted} looks like fractions; use pixel coordinates of the {size[0]} x {size[1]} photo."
        )
    x, y = map(math.floor, numbers)
    if not (0 <= x < size[0] and 0 <= y < size[1]):
        raise InputError(
            f"The point {formatted} lies outside the {size[0]} x {size[1]} photo; move it onto the object."
        )
    return Point(x, y)


def _is_number(value: Any) -> bool:
    """Return whether `value` is one number, or a string that contains exactly one."""
    return isinstance(value, Real) or (isinstance(value, str) and _parse_numbers(value, 1) is not None)


def _convert_to_builtin(value: Any) -> Any:
    """Convert an array, a tensor or one of their scalars to built-in lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_numbers(raw_value: Any, count: int) -> list[float] | None:
    """Return exactly `count` finite numbers, or None."""
    parts = (
        re.split(r"[,;\s]+", raw_value.strip("()[] \t\n"))
        if isinstance(raw_value, str)
        else _convert_to_builtin(raw_value)
    )
    try:
        numbers = [float(part) for part in parts]
    except (ValueError, TypeError, OverflowError):
        return None
    return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None


def _format_numbers(numbers: Sequence[float]) -> str:
    return ",".join(f"{number:g}" for number in numbers)


def _is_normalized(numbers: Sequence[float]) -> bool:
    """Return whether `numbers` are normalised coordinates, which a detector may emit slightly outside [0, 1]."""
    is_unit_box = list(numbers) == [0, 0, 1, 1]
    has_decimals = any(number % 1 for number in numbers)
    return is_unit_box or (has_decimals and all(-0.5 < number < 2 for number in numbers))


def _describe_reversed_box(numbers: Sequence[float], size: Size) -> str:
    """Return the error message for a box with x1 < x0 or y1 < y0."""
    x, y, width, height = numbers
    formatted = _format_numbers(numbers)
    if width > 0 and height > 0 and x + width <= size[0] + 1 and y + height <= size[1] + 1:
        corners = _format_numbers([x, y, x + width, y + height])
        return f"The box {formatted} looks like x, y, width, height; pass its corners as X0,Y0,X1,Y1, here {corners}."
    return (
        f"The box {formatted} ends before it starts, as if it were x, y, width, height or its corners were swapped; "
        "pass the top left corner and then the bottom right, X0,Y0,X1,Y1."
    )


def compute_coverage(boxes: Sequence[Box], region: Box) -> float:
    """Return the fraction of `region` that lies in at least one box."""
    xs = np.unique(np.clip([x for box in (*boxes, region) for x in box[0::2]], region.x0, region.x1))
    ys = np.unique(np.clip([y for box in (*boxes, region) for y in box[1::2]], region.y0, region.y1))
    inside = np.zeros((len(ys) - 1, len(xs) - 1), bool)
    for x0, y0, x1, y1 in boxes:
        inside |= ((ys[:-1] >= y0) & (ys[1:] <= y1))[:, None] & (xs[:-1] >= x0) & (xs[1:] <= x1)
    return float(np.outer(np.diff(ys), np.diff(xs))[inside].sum() / max(region.area, 1))


def rescale_boxes(boxes: Iterable[Box], size: Size, new_size: Size) -> list[Box]:
    """Scale `boxes` from an image of `size` to one of `new_size`, rounding outwards."""
    (width, height), (new_width, new_height) = size, new_size
    return [
        Box(
            x0 * new_width // width,
            y0 * new_height // height,
            -(-x1 * new_width // width),
            -(-y1 * new_height // height),
        )
        for x0, y0, x1, y1 in boxes
    ]


def expand_box(box: Box, margin: int, size: Size) -> Box:
    """Return `box` with `margin` pixels added on each side, clipped to an image of `size`."""
    x0, y0, x1, y1 = box
    return Box(max(0, x0 - margin), max(0, y0 - margin), min(size[0], x1 + margin), min(size[1], y1 + margin))


def get_enclosing_box(boxes: Sequence[Box]) -> Box:
    """Return the bounding box of `boxes`."""
    x0, y0, x1, y1 = zip(*boxes, strict=True)
    return Box(min(x0), min(y0), max(x1), max(y1))
