"""Three fills that read no pixel inside the regions.

Each has artefacts that a model names: a smooth fill is a pond, and a copied patch is a second person.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from bcr_core.images.boxes import Size
from bcr_core.images.regions import Region, get_bounding_box, rasterise_regions
from bcr_core.inpainting.config import DEFAULT_FILL_CONFIG, FillConfig, FillName
from bcr_core.transforms import get_padded_box, scale_size


def fill_regions(
    image: Image.Image, regions: Sequence[Region], fill: FillName, config: FillConfig = DEFAULT_FILL_CONFIG
) -> Image.Image:
    """Return `image` with `regions` filled. The fill runs on a downscaled copy of their surroundings."""
    area = get_padded_box([get_bounding_box(region) for region in regions], image.size, config.context_margin)
    hole = rasterise_regions(regions, image.size)[area.y0 : area.y1, area.x0 : area.x1]
    stencil = Image.fromarray(hole)
    surroundings = image.crop(area)
    surroundings.paste("grey", mask=stencil)
    size = _fit_size(surroundings.size, config.max_side)
    hole = _resize_hole(hole, size)
    pixels = _fill_smoothly(np.asarray(surroundings.resize(size, Image.Resampling.BOX)), hole, config)
    if fill != "smooth":
        pixels = {"mirror": _mirror_texture, "patches": _copy_patches}[fill](pixels, hole, config)
    filled = image.copy()
    filled.paste(Image.fromarray(pixels).resize(surroundings.size, Image.Resampling.BILINEAR), area[:2], stencil)
    return filled


def _fill_smoothly(pixels: np.ndarray, hole: np.ndarray, config: FillConfig) -> np.ndarray:
    """Return `pixels` [height, width, 3] with `hole` [height, width] filled by diffusion."""
    return np.where(hole[..., None], _diffuse_colours(pixels, hole, config), pixels)


def _diffuse_colours(pixels: np.ndarray, hole: np.ndarray, config: FillConfig) -> np.ndarray:
    """Return `pixels` without fine detail, and with `hole` inpainted (Telea 2004)."""
    size = _fit_size(_get_size(hole), config.smooth_side)
    small = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    colours = cv2.inpaint(small, _resize_hole(hole, size).astype(np.uint8), config.smooth_radius, cv2.INPAINT_TELEA)
    return cv2.resize(cv2.GaussianBlur(colours, (0, 0), 1), _get_size(hole), interpolation=cv2.INTER_CUBIC)


def _mirror_texture(pixels: np.ndarray, hole: np.ndarray, config: FillConfig) -> np.ndarray:
    """Return diffused colours plus the background's texture, mirrored in the nearest edge of `hole`."""
    hole = cv2.dilate(hole.astype(np.uint8), np.ones((2 * config.mirror_rim + 1,) * 2, np.uint8))
    if hole.all():
        return pixels
    colours = _diffuse_colours(pixels, hole, config).astype(np.float32)
    texture = (pixels - colours) * (1 - hole[..., None])
    _, labels = cv2.distanceTransformWithLabels(hole, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    nearest = np.argwhere(hole == 0)[labels - 1].transpose(2, 0, 1)  # [2, height, width]
    outward = nearest - np.indices(hole.shape)
    depth = np.maximum(np.hypot(*outward), 1)
    band = config.mirror_band
    distance = band - np.abs(depth % (2 * band) - band)  # a triangle wave between 0 and `band`
    rows, columns = (nearest + outward / depth * distance).round().astype(int)
    mirrored = texture[rows.clip(0, hole.shape[0] - 1), columns.clip(0, hole.shape[1] - 1)]
    return (colours + mirrored).clip(0, 255).astype(np.uint8)


def _copy_patches(pixels: np.ndarray, hole: np.ndarray, config: FillConfig) -> np.ndarray:
    """Return `pixels` with `hole` filled inwards by the best-matching background patches (Criminisi et al. 2004)."""
    size = _fit_size(_get_size(hole), config.search_side)
    shifts = _find_shifts(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), _resize_hole(hole, size), config)
    scale = np.divide(_get_size(hole), size)
    shifts = cv2.resize(np.round(shifts * scale).astype(np.float32), _get_size(hole), interpolation=cv2.INTER_NEAREST)

    # The mean of four displaced shift maps is unchanged inside a patch, and feathered at its seams.
    coordinates = np.indices(hole.shape, np.float32)[::-1].transpose(1, 2, 0)
    feather = math.ceil(scale.max())
    copies = []
    for displacement in ((-feather, 0), (feather, 0), (0, -feather), (0, feather)):
        sources = coordinates + _sample_planes(shifts, coordinates + np.array(displacement, np.float32))
        copies.append(_sample_planes(pixels, sources))
    return np.round(np.stack(copies).mean(0, dtype=np.float32)).astype(np.uint8)


def _find_shifts(pixels: np.ndarray, hole: np.ndarray, config: FillConfig) -> np.ndarray:
    """Return [height, width, 2]: the (x, y) from each pixel of `hole` to its source; zero where no patch fits."""
    shifts = np.zeros((*hole.shape, 2))
    height, width = (min(config.patch_side, side) for side in hole.shape)
    patches_in_hole = np.lib.stride_tricks.sliding_window_view(hole, (height, width)).any((2, 3))
    if patches_in_hole.all():
        return shifts
    source = pixels.astype(np.float32)
    filled = source.copy()
    depth = cv2.distanceTransform(hole.astype(np.uint8), cv2.DIST_L2, 3)
    remaining = hole.copy()
    while remaining.any():
        y, x = np.unravel_index(np.where(remaining, depth, np.inf).argmin(), hole.shape)
        top, left = np.clip((y - height // 2, x - width // 2), 0, np.subtract(hole.shape, (height, width)))
        patch = np.s_[top : top + height, left : left + width]
        weights = np.where(remaining[patch], config.smooth_weight, 1).astype(np.float32)
        errors = cv2.matchTemplate(source, filled[patch], cv2.TM_SQDIFF, mask=weights)
        row, column = np.unravel_index(np.where(patches_in_hole, np.inf, errors).argmin(), errors.shape)
        filled[patch][remaining[patch]] = source[row : row + height, column : column + width][remaining[patch]]
        shifts[patch][remaining[patch]] = column - left, row - top
        remaining[patch] = False
    return shifts


def _sample_planes(planes: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    coordinates = np.ascontiguousarray(coordinates)
    return cv2.remap(planes, coordinates, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)


def _resize_hole(hole: np.ndarray, size: Size) -> np.ndarray:
    """Return bool [height, width] of `size`: True where a pixel overlaps `hole`."""
    return cv2.resize(hole.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0


def _fit_size(size: Size, max_side: int) -> Size:
    return scale_size(size, min(1.0, max_side / max(size)))


def _get_size(hole: np.ndarray) -> Size:
    return hole.shape[1], hole.shape[0]
