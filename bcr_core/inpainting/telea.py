"""Diffusion inpainting (Telea 2004) of a downscaled copy."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from bcr_core.images.io import downscale_image
from bcr_core.images.regions import Mask, Region, get_bounding_box, rasterise_regions

INPAINT_SIDE = 256


def inpaint_telea(
    image: Image.Image, regions: Sequence[Region], max_side: int = INPAINT_SIDE, radius: int = 3
) -> Image.Image:
    """Return `image` with `regions` inpainted on a downscaled copy."""
    small = downscale_image(image, max_side)
    hole = rasterise_regions(regions, image.size, small.size).astype(np.uint8)
    return paste_regions(
        image, regions, Image.fromarray(cv2.inpaint(np.asarray(small), hole, radius, cv2.INPAINT_TELEA))
    )


def paste_regions(image: Image.Image, regions: Sequence[Region], small: Image.Image) -> Image.Image:
    """Return `image` with `regions` upscaled from `small`, a downscaled version of the whole image."""
    filled = image.copy()
    across = small.width / image.width
    down = small.height / image.height
    for region in regions:
        x0, y0, x1, y1 = get_bounding_box(region)
        part = (x0 * across, y0 * down, min(x1 * across, small.width), min(y1 * down, small.height))
        paste_region(filled, region, small.resize((x1 - x0, y1 - y0), Image.Resampling.BICUBIC, part))
    return filled


def paste_region(image: Image.Image, region: Region, fill: Image.Image | str) -> None:
    """Paste `fill`, a colour or an image of the bounding box's size, into `region` of `image`."""
    inside = Image.fromarray(region.pixels) if isinstance(region, Mask) else None
    image.paste(fill, get_bounding_box(region), inside)
