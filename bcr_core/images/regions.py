"""Targets and their regions. A region is a box or a mask."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from PIL import Image, ImageFilter

from bcr_core.errors import InputError
from bcr_core.images.boxes import Box, Size, rescale_boxes

Action = Literal["perturb", "cover"]
CoverStyle = Literal["fill", "solid", "pixelate"]


@dataclass(frozen=True)
class Mask:
    """An immutable, hashable set of an image's pixels."""

    box: Box  # bounding box
    bits: bytes = field(repr=False)  # the box's pixels row by row, packed eight to a byte

    @staticmethod
    def from_pixels(pixels: np.ndarray, origin: tuple[int, int] = (0, 0)) -> "Mask":
        """Return the mask of the true entries of `pixels` [height, width], whose top left is at `origin` (x, y)."""
        rows = np.flatnonzero(pixels.any(1))
        columns = np.flatnonzero(pixels.any(0))
        if not len(rows):
            raise InputError("The mask is empty; mark the object in white on black.")
        x0, y0, x1, y1 = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
        box = Box(x0 + origin[0], y0 + origin[1], x1 + origin[0], y1 + origin[1])
        return Mask(box, np.packbits(pixels[y0:y1, x0:x1].astype(bool)).tobytes())

    @property
    def pixels(self) -> np.ndarray:
        """[height, width] of `box`: True inside the mask."""
        unpacked = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.box.area)
        return unpacked.reshape(self.box.y1 - self.box.y0, -1).astype(bool)

    def to_polygons(self) -> list[list[int]]:
        """Return COCO polygons of the mask's outlines. They fill its holes and extend up to 3 pixels beyond it."""
        import cv2

        margin = 2  # more than the approximation's error, so that no pixel is lost
        padded = np.pad(self.pixels, margin).astype(np.uint8)
        dilated = cv2.dilate(padded, np.ones((3, 3), np.uint8), iterations=margin)
        origin = self.box.x0 - margin, self.box.y0 - margin
        contours, _ = cv2.findContours(dilated, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=origin)
        return [cv2.approxPolyDP(contour, 1, True).ravel().tolist() for contour in contours]


Region = Box | Mask


@dataclass(frozen=True)
class Target:
    """One object to conceal. If `name` is None, the model identifies the regions' content."""

    name: str | None
    regions: tuple[Region, ...]
    action: Action = "perturb"
    cover_style: CoverStyle = "fill"

    @property
    def boxes(self) -> list[Box]:
        """The bounding box of each region."""
        return [get_bounding_box(region) for region in self.regions]

    @property
    def identity(self) -> list[object]:
        """A JSON value that changes with the name or any region."""
        masks = [hashlib.sha256(region.bits).hexdigest() for region in self.regions if isinstance(region, Mask)]
        return [self.name, self.boxes, masks]

    def rescale(self, size: Size, new_size: Size) -> "Target":
        """Return the target in an image that was resized from `size` to `new_size`, with regions rounded outwards."""
        if size == new_size:
            return self
        return replace(self, regions=tuple(_rescale_region(region, size, new_size) for region in self.regions))


def _rescale_region(region: Region, size: Size, new_size: Size) -> Region:
    (box,) = rescale_boxes([get_bounding_box(region)], size, new_size)
    if not isinstance(region, Mask):
        return box
    pixels = rasterise_regions([region], size, new_size)[box.y0 : box.y1, box.x0 : box.x1]
    # Stretching the mask to its rounded box shifts it by less than a pixel, which the dilation compensates.
    dilated = Image.fromarray(pixels.astype(np.uint8)).filter(ImageFilter.MaxFilter(3))
    return Mask.from_pixels(np.asarray(dilated), (box.x0, box.y0))


def get_bounding_box(region: Region) -> Box:
    """Return the bounding box of `region`."""
    return region.box if isinstance(region, Mask) else Box(*region)


def collect_regions(targets: Sequence[Target]) -> list[Region]:
    """Return the regions of all `targets`, in order."""
    return [region for target in targets for region in target.regions]


def rasterise_regions(regions: Iterable[Region], size: Size, to: Size | None = None) -> np.ndarray:
    """Return bool [height, width]: True where a pixel overlaps a region, after resizing from `size` to `to`."""
    to = to or size
    raster = np.zeros(to[::-1], bool)
    for region in regions:
        x0, y0, x1, y1 = rescale_boxes([get_bounding_box(region)], size, to)[0]
        if isinstance(region, Mask):
            inside = Image.fromarray(region.pixels.astype(np.float32))
            raster[y0:y1, x0:x1] |= np.asarray(inside.resize((x1 - x0, y1 - y0), Image.Resampling.BOX)) > 0
        else:
            raster[y0:y1, x0:x1] = True
    return raster
