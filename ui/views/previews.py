"""Preview images that are sent inline as data URLs."""

import base64
import io
from pathlib import Path

from PIL import Image, ImageChops

from bcr_core.images.io import downscale_image, load_image, recompress_jpeg
from bcr_core.images.regions import Mask

from ..hosting.storage import PREVIEW_QUALITY, PREVIEW_SIDES

DIFFERENCE_GAIN = 8  # amplification of the difference image


def to_data_url(data: bytes, subtype: str) -> str:
    """Return a base64 data URL for `data` with the MIME type `image/<subtype>`."""
    return f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"


def render_mask_png(mask: Mask) -> bytes:
    """Return a PNG of the mask's bounding box whose alpha channel is the mask."""
    opacity = downscale_image(Image.fromarray(mask.pixels).convert("L"), PREVIEW_SIDES["medium"])
    buffer = io.BytesIO()
    Image.merge("LA", (opacity, opacity)).save(buffer, "PNG")
    return buffer.getvalue()


def render_difference_jpeg(original_path: Path, output_path: Path) -> bytes:
    """Return a JPEG of (output - original) * `DIFFERENCE_GAIN` + 128."""
    difference = ImageChops.subtract(load_image(output_path), load_image(original_path), 1 / DIFFERENCE_GAIN, 128)
    return recompress_jpeg(downscale_image(difference, PREVIEW_SIDES["medium"]), PREVIEW_QUALITY)
