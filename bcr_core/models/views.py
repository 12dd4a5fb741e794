"""The geometry of an encoder's input: an image's views, and the coordinates of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bcr_core.images.boxes import Box, Size


@dataclass(frozen=True)
class Axis:
    """One axis of a view: the source is resized to each of `sizes` in order, then cropped to a window.

    Any part of the window outside the resized image is padding.
    """

    source_length: int  # in pixels
    sizes: tuple[int, ...]
    start: int = 0
    length: int = 0  # 0: the full resized length

    @property
    def pixels(self) -> int:
        """The window's length."""
        return self.length or self.sizes[-1]

    @property
    def scale(self) -> float:
        """View pixels per source pixel."""
        return self.sizes[-1] / self.source_length

    @property
    def visible_range(self) -> tuple[int, int]:
        """The range of source pixels inside the window."""
        low = round(self.start / self.scale)
        high = round((self.start + self.pixels) / self.scale)
        return max(0, low), min(self.source_length, high)

    def with_window(self, start: int, length: int) -> "Axis":
        """Return a copy with the window set to `start` and `length`."""
        return replace(self, start=start, length=length)

    def get_overlap_mask(self, low: int | Tensor, high: int | Tensor, patch: int) -> Tensor:
        """Return which patches overlap source pixels `low` to `high`: [patch], or [n, patch] for bounds [n, 1]."""
        edges = (torch.arange(self.pixels // patch) * patch + self.start) * self.source_length  # integers: no rounding
        return (edges < high * self.sizes[-1]) & (edges + patch * self.source_length > low * self.sizes[-1])

    def resize_rows(self, matrix: np.ndarray, kernel: int) -> Tensor:
        """Return `matrix` [source pixel, n] resized with `kernel` and cropped to the window: [view pixel, n]."""
        for size in self.sizes:
            matrix = resize_matrix_rows(matrix, size, kernel)
        before = max(0, -self.start)
        after = max(0, self.start + self.pixels - len(matrix))
        padded = np.pad(matrix, ((before, after), (0, 0)))
        first = self.start + before
        return torch.from_numpy(padded[first : first + self.pixels])


def resize_matrix_rows(matrix: np.ndarray, rows: int, kernel: int) -> np.ndarray:
    """Return the float32 `matrix` [any, n] resized to [rows, n] with the Pillow resampling filter `kernel`."""
    return np.array(Image.fromarray(matrix).resize((matrix.shape[1], rows), kernel))


@dataclass(frozen=True)
class View:
    """The mapping from the source image to one input of the vision tower."""

    x: Axis
    y: Axis

    @staticmethod
    def resize_image(image: Size, *sizes: Size) -> "View":
        """Return the view of an entire image of size `image`, resized to each of `sizes` in order."""
        widths, heights = zip(*sizes, strict=True)
        return View(Axis(image[0], widths), Axis(image[1], heights))

    def with_window(self, left: int, top: int, side: int) -> "View":
        """Return a copy cropped to the square of `side` pixels at (`left`, `top`)."""
        return View(self.x.with_window(left, side), self.y.with_window(top, side))


@dataclass
class Views:
    """All views of one image. They have equal size and share `cells`."""

    pixels: Tensor  # [view, 3, height, width]: the stock processor's normalised output
    layout: list[View]
    cells: Tensor  # [token, 2]: row and column of its patch, in the tower's order; -1 for CLS
    patch: int  # patch size in pixels
    placeholder: str  # the text that replaces the image token in a prompt
    extra: dict[str, Any] = field(default_factory=dict)  # family-specific data for the adapter

    @property
    def is_patch(self) -> Tensor:
        """[token]: True for all but CLS."""
        return self.cells[:, 0] >= 0

    @property
    def visible_box(self) -> Box:
        """The bounding box of all views, in source pixels."""
        xs = [x for view in self.layout for x in view.x.visible_range]
        ys = [y for view in self.layout for y in view.y.visible_range]
        return Box(min(xs), min(ys), max(xs), max(ys))

    def get_roi_mask(self, boxes: Sequence[Box]) -> Tensor:
        """Return a mask [view, token] that is True where the token's patch overlaps one of `boxes`."""
        roi = torch.zeros(len(self.layout), len(self.cells), dtype=torch.bool)
        for index, view in enumerate(self.layout):
            for x0, y0, x1, y1 in boxes:
                rows = view.y.get_overlap_mask(y0, y1, self.patch)
                columns = view.x.get_overlap_mask(x0, x1, self.patch)
                roi[index] |= rows[self.cells[:, 0]] & columns[self.cells[:, 1]]
        return roi & self.is_patch


def build_raster_cells(side: int, cls: bool = False) -> Tensor:
    """Return the cells [token, 2] of a `side` x `side` grid in row-major order, after a CLS cell if `cls`."""
    cells = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    return torch.cat([torch.full((1, 2), -1), cells]) if cls else cells
