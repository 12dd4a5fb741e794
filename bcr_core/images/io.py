"""Decode image files to upright 8-bit sRGB, and encode images without metadata."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageChops, ImageCms, ImageOps

from bcr_core.errors import InputError

MAX_PIXELS = 120_000_000
MAX_BYTES = 100_000_000
MIN_SIDE = 16
MAX_ASPECT = 50
JPEG_QUALITY = 95
FULL_CHROMA_QUALITY = 90  # from this quality, JPEG keeps the full colour resolution
MAX_WEBP_SIDE = 16383
GREY_TOLERANCE = 2  # levels by which a greyscale image's channels may differ
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
SUFFIXES = {*FORMATS, ".heic", ".heif", ".avif", ".tif", ".tiff", ".bmp", ".gif", ".mpo"}
# Pillow also opens formats such as EPS, by running other programs: an upload must not reach those.
READABLE = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
# Magic bytes of those formats: a file that matches and cannot be opened is corrupt.
HEIF_SIGNATURE = re.compile(rb"....ftyp(avi[fs]|he[iv][cxms]|m[is]f1)", re.DOTALL)
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|" + HEIF_SIGNATURE.pattern, re.DOTALL
)

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's default is below the resolution of phone cameras

ImageSource = str | Path | bytes | Image.Image


def load_image(source: ImageSource, name: str | None = None, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Return the image as displayed: upright, in sRGB, flattened onto white, first frame only."""
    name = name or (Path(source).name if isinstance(source, str | Path) else "The photo")
    image = load_raw_image(source, name, max_pixels)
    with _translate_errors(name, max_pixels):
        return _convert_for_display(image)


def load_raw_image(source: ImageSource, name: str, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Return the first frame, decoded and upright, in the file's mode. `name` starts each error message."""
    with _translate_errors(name, max_pixels):
        image = source if isinstance(source, Image.Image) else _open_image(source, name)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        if min(image.size) < max(MIN_SIDE, max(image.size) / MAX_ASPECT):
            raise InputError(
                f"{name} is {image.width} x {image.height} pixels; use a photo of at least {MIN_SIDE} a side "
                f"and at most {MAX_ASPECT} times as long as it is wide."
            )
        upright = ImageOps.exif_transpose(image)
        upright.format = image.format
        return upright


def read_bytes(path: str | Path, name: str) -> bytes:
    """Return the contents of a file of at most `MAX_BYTES`."""
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise InputError(f"{name} is over {MAX_BYTES // 10**6} MB; save a smaller copy.")
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path!s}: {error.strerror}; check the path.") from error


@contextmanager
def _translate_errors(name: str, max_pixels: int) -> Iterator[None]:
    """Convert decoder exceptions to `InputError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # warnings about size or malformed metadata
            yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has over {max_pixels / 1e6:g} megapixels; scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image; use JPEG, PNG, HEIC, WebP, AVIF, TIFF, BMP or GIF.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"{name} is truncated or corrupt; copy or export it again.") from error


def _open_image(source: str | Path | bytes, name: str) -> Image.Image:
    data = source if isinstance(source, bytes) else read_bytes(source, name)
    if not data:
        raise InputError(f"{name} is empty or truncated; copy or export it again.")
    if _is_truncated_container(data):
        raise EOFError
    try:
        return Image.open(io.BytesIO(data), formats=READABLE)
    except Image.UnidentifiedImageError as error:
        if SIGNATURE.match(data):
            raise EOFError from error
        raise


def _is_truncated_container(data: bytes) -> bool:
    """Return whether a HEIC or AVIF file ends inside an ISOBMFF box. The decoder would fill missing tiles green."""
    if not HEIF_SIGNATURE.match(data):
        return False
    start = 0
    while start + 8 <= len(data):
        length = int.from_bytes(data[start : start + 4])
        kind = data[start + 4 : start + 8]
        if length == 1:  # the length takes 64 bits
            length = int.from_bytes(data[start + 8 : start + 16])
        if length == 0:  # the box extends to the end of the file
            return False
        if start + length > len(data):
            return kind in (b"ftyp", b"meta", b"moov", b"mdat")  # some phones append proprietary data
        start += max(length, 8)
    return False


def _convert_for_display(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these instead of scaling
        levels = np.asarray(image) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK", "L", "LAB"):
        image = image.convert("L") if image.mode == "LA" else image.convert("RGBA").convert("RGB")
    if profile:
        image = _convert_to_srgb(image, profile)
    image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}
    return image


def _convert_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():  # converting would only add rounding
            return image
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):  # viewers ignore a broken profile too
        return image


def is_grey(image: Image.Image) -> bool:
    """Return whether the channels of an RGB image differ by at most `GREY_TOLERANCE`."""
    red, green, blue = image.split()
    differences = (ImageChops.difference(green, other) for other in (red, blue))
    return all(np.asarray(difference).max() <= GREY_TOLERANCE for difference in differences)


def get_output_format(path: Path) -> str:
    """Return the Pillow format name for the suffix of the output `path`."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot save as {path.name}; end the name in .png, .jpg or .webp.")
    return FORMATS[path.suffix.lower()]


def encode_image(image: Image.Image, format: str = "PNG", quality: int | None = None) -> bytes:
    """Return the encoded bytes. The default `quality` has no chroma subsampling in JPEG; PNG ignores `quality`."""
    quality = quality or JPEG_QUALITY
    if format == "JPEG":
        return _save_to_bytes(image, "JPEG", quality=quality, subsampling=0 if quality >= FULL_CHROMA_QUALITY else 2)
    if format == "WEBP":
        if max(image.size) > MAX_WEBP_SIDE:
            raise InputError(f"WebP allows at most {MAX_WEBP_SIDE} pixels a side; pass --max-side or another --format.")
        return _save_to_bytes(image, "WEBP", quality=quality)
    return _save_to_bytes(image, "PNG", compress_level=1)


def decode_image(data: bytes) -> Image.Image:
    """Return the RGB image in bytes that `encode_image` or `recompress_jpeg` wrote."""
    return Image.open(io.BytesIO(data)).convert("RGB")


def detect_format(data: bytes) -> str:
    """Return the format of bytes that `encode_image` wrote."""
    return str(Image.open(io.BytesIO(data)).format)


def recompress_jpeg(image: Image.Image, quality: int = 75) -> bytes:
    """Return `image` as a JPEG of `quality`, simulating a site that re-encodes uploads."""
    return _save_to_bytes(image, "JPEG", quality=quality)


def downscale_image(image: Image.Image, side: int) -> Image.Image:
    """Return a copy whose longer side is at most `side`."""
    scale = min(1.0, side / max(image.size))
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)


def build_preview_url(image: Image.Image, side: int) -> str:
    """Return a JPEG data URL of `image`, downscaled to at most `side` pixels."""
    return "data:image/jpeg;base64," + base64.b64encode(recompress_jpeg(downscale_image(image, side), 85)).decode()


def _save_to_bytes(image: Image.Image, format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()
