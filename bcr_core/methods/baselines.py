"""Baselines that replace the regions' pixels and ignore ε."""

from collections.abc import Sequence

from PIL import Image, ImageFilter

from bcr_core.images.regions import Region, get_bounding_box
from bcr_core.inpainting.telea import inpaint_telea, paste_region
from bcr_core.methods.configs import BlurConfig, InpaintConfig, MethodConfig


def copy_image(image: Image.Image, regions: Sequence[Region], config: MethodConfig) -> Image.Image:
    """Return `image` unchanged."""
    return image


def mask_regions(image: Image.Image, regions: Sequence[Region], config: MethodConfig | None = None) -> Image.Image:
    """Return a copy of `image` with `regions` filled with black."""
    result = image.copy()
    for region in regions:
        paste_region(result, region, "black")
    return result


def blur_regions(image: Image.Image, regions: Sequence[Region], config: BlurConfig) -> Image.Image:
    """Return a copy of `image` with a Gaussian blur on each of `regions`, proportional to its size."""
    result = image.copy()
    for region in regions:
        cropped = image.crop(get_bounding_box(region))
        paste_region(result, region, cropped.filter(ImageFilter.GaussianBlur(max(cropped.size) / config.sigma_divisor)))
    return result


def inpaint_regions(image: Image.Image, regions: Sequence[Region], config: InpaintConfig) -> Image.Image:
    """Return `image` with `regions` filled by diffusion."""
    return inpaint_telea(image, regions, config.max_side, config.radius)
