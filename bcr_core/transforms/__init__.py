"""Image sharing transforms on PIL images. Importing this does not import torch.

`differentiable` implements the same functions, with the same arguments, on tensors.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from bcr_core.images import io as image_io
from bcr_core.images.boxes import Box, Size, get_enclosing_box

CROP_MARGIN = 0.25  # of the regions' size, on each side


def apply_jpeg(image: Image.Image, quality: int = 75) -> Image.Image:
    """Return `image` after baseline JPEG compression with 4:2:0 chroma subsampling, as websites store uploads."""
    return image_io.decode_image(image_io.recompress_jpeg(image, int(quality)))


def apply_resize(image: Image.Image, scale: float) -> Image.Image:
    """Return `image` with both sides multiplied by `scale`, with bicubic resampling."""
    return image.resize(scale_size(image.size, scale), Image.Resampling.BICUBIC)


def apply_crop(image: Image.Image, fraction: float) -> Image.Image:
    """Return the central crop of `image` with `fraction` of its width and height."""
    return image.crop(get_central_box(image.size, fraction))


def apply_blur(image: Image.Image, sigma: float) -> Image.Image:
    """Return `image` with a Gaussian blur of standard deviation `sigma` pixels."""
    return image.filter(ImageFilter.GaussianBlur(sigma))


def apply_noise(image: Image.Image, levels: float, seed: int = 0) -> Image.Image:
    """Return `image` plus Gaussian noise with a standard deviation of `levels` out of 255."""
    noisy = np.asarray(image) + levels * sample_standard_noise(image.size, seed)
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))


def apply_upload(image: Image.Image, side: int, quality: int = 75) -> Image.Image:
    """Return `image` downscaled to at most `side` pixels (often 1080 or 2048) and JPEG-compressed, as on upload."""
    return apply_jpeg(apply_resize(image, min(1.0, side / max(image.size))), quality)


def scale_size(size: Size, scale: float) -> Size:
    """Return `size` times `scale`, rounded, with each side at least 1."""
    width, height = size
    return max(1, round(width * scale)), max(1, round(height * scale))


def get_central_box(size: Size, fraction: float) -> Box:
    """Return the box that `apply_crop` keeps of an image of `size`."""
    width, height = scale_size(size, fraction)
    left = (size[0] - width) // 2
    top = (size[1] - height) // 2
    return Box(left, top, left + width, top + height)


def get_padded_box(boxes: Sequence[Box], size: Size, margin: float = CROP_MARGIN) -> Box:
    """Return the bounding box of `boxes`, padded on each side by `margin` of its size and clipped to `size`."""
    x0, y0, x1, y1 = get_enclosing_box(boxes)
    margin_x = round((x1 - x0) * margin)
    margin_y = round((y1 - y0) * margin)
    return Box(max(0, x0 - margin_x), max(0, y0 - margin_y), min(size[0], x1 + margin_x), min(size[1], y1 + margin_y))


def sample_standard_noise(size: Size, seed: int) -> np.ndarray:
    """Return standard normal noise [height, width, 3]."""
    width, height = size
    return np.random.default_rng(seed).standard_normal((height, width, 3), np.float32)
