"""Covers: regions replaced by a smooth fill, a solid colour or coarse blocks."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from bcr_core.images.boxes import Box, expand_box
from bcr_core.images.regions import CoverStyle, Mask, Region, Target, get_bounding_box, rasterise_regions

EDGE_FRACTION = 0.1  # the soft edge's width, as a fraction of the region's shorter side
MIN_EDGE_WIDTH = 2
MAX_EDGE_WIDTH = 32
GRID_SIZE = 4  # colour samples along each side of the fill: too few to reproduce any shape
NEUTRAL_WEIGHT = 0.6  # of the flat colour, against the local colour of the surroundings
SATURATION = 0.35  # of the flat colour, relative to the surroundings' mean
GREY = 128.0
PIXELATE_BLOCKS = 4  # along a region's longer side, so that a block spans several characters of a line of text
PIXELATE_STEP = 16  # levels to which a block's colour is quantised, against matching exact means to candidates


def cover_targets(image: Image.Image, targets: Sequence[Target]) -> Image.Image:
    """Return the RGB `image` with the targets whose action is "cover" covered; `image` itself if there is none."""
    covered_targets = [target for target in targets if target.action == "cover"]
    # Pixelation is last, so that its blocks average no pixel of an overlapping opaque cover's target.
    for style in ("solid", "fill", "pixelate"):
        regions = [region for target in covered_targets if target.cover_style == style for region in target.regions]
        if regions:
            image = cover_regions(image, regions, style)
    return image


def cover_regions(image: Image.Image, regions: Sequence[Region], style: CoverStyle = "fill") -> Image.Image:
    """Return a copy of the RGB `image` with `regions` covered. Only "pixelate" depends on the regions' pixels."""
    if style == "fill":
        return _fill_regions(image, regions)
    covered = image.copy()
    for region in regions:
        box = get_bounding_box(region)
        content = "black" if style == "solid" else _pixelate_image(covered.crop(box))
        covered.paste(content, box, Image.fromarray(region.pixels) if isinstance(region, Mask) else None)
    return covered


def _pixelate_image(image: Image.Image) -> Image.Image:
    block_side = math.ceil(max(image.size) / PIXELATE_BLOCKS)
    grid_size = max(1, round(image.width / block_side)), max(1, round(image.height / block_side))
    blocks = image.resize(grid_size, Image.Resampling.BOX)
    quantised = blocks.point(lambda level: level // PIXELATE_STEP * PIXELATE_STEP + PIXELATE_STEP // 2)
    return quantised.resize(image.size, Image.Resampling.NEAREST)


def _fill_regions(image: Image.Image, regions: Sequence[Region]) -> Image.Image:
    """Return a copy of `image` with `regions` filled opaquely from their surroundings.

    The soft edge lies outside each region, within `get_edge_width` pixels, so no pixel of a region shows through.
    """
    mask = rasterise_regions(regions, image.size)
    covered = image.copy()
    # Largest last: a region inside another has no surroundings to sample.
    for region in sorted(regions, key=lambda region: get_bounding_box(region).area):
        edge_width = get_edge_width(region)
        area = expand_box(get_bounding_box(region), 2 * edge_width, image.size)
        outside = ~_crop_mask(rasterise_regions([region], image.size), area)
        distance = cv2.distanceTransform(outside.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        ramp = np.clip(1 - distance / (edge_width + 1), 0, 1)
        alpha = np.round(255 * ramp**2 * (3 - 2 * ramp)).astype(np.uint8)
        fill = _compute_fill(np.asarray(image.crop(area)), ~_crop_mask(mask, area))
        covered.paste(fill, area, Image.fromarray(alpha))
    return covered


def get_edge_width(region: Region) -> int:
    """Return how many pixels beyond `region` its fill extends."""
    return min(MAX_EDGE_WIDTH, max(MIN_EDGE_WIDTH, round(EDGE_FRACTION * get_bounding_box(region).shorter_side)))


def _compute_fill(pixels: np.ndarray, is_background: np.ndarray) -> Image.Image:
    """Return a gradient of the size of `pixels`, computed only from those where `is_background` is true."""
    height, width = is_background.shape
    samples = np.dstack([pixels * is_background[..., None], is_background]).astype(np.float32)
    grid = cv2.GaussianBlur(cv2.resize(samples, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA), (0, 0), 1)
    colours = np.divide(grid[..., :3], grid[..., 3:], out=np.full_like(grid[..., :3], GREY), where=grid[..., 3:] > 0)
    mean = colours.mean((0, 1))
    neutral = SATURATION * mean + (1 - SATURATION) * mean.mean()
    colours = NEUTRAL_WEIGHT * neutral + (1 - NEUTRAL_WEIGHT) * colours
    fill = cv2.resize(colours, (width, height), interpolation=cv2.INTER_CUBIC)
    return Image.fromarray(fill.round().clip(0, 255).astype(np.uint8))


def _crop_mask(mask: np.ndarray, box: Box) -> np.ndarray:
    return mask[box.y0 : box.y1, box.x0 : box.x1]
