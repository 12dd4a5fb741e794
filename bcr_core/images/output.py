"""The size, format and quality of an output file."""

from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from PIL import Image

from bcr_core.errors import InputError
from bcr_core.images.io import (
    FORMATS,
    HEIF_SIGNATURE,
    MIN_SIDE,
    ImageSource,
    downscale_image,
    encode_image,
    read_bytes,
)

FORMAT_SUFFIXES = {"PNG": ".png", "JPEG": ".jpg", "WEBP": ".webp"}
# The default qualities, in order of preference. Compression weakens a perturbation, but not a cover.
COVER_QUALITIES = (85, 80, 75, 70)
PERTURBATION_QUALITIES = (95, 90, 85)
MAX_SIZE_RATIO = 2  # of an output file to its lossy source


@dataclass(frozen=True)
class OutputOptions:
    """How an image is saved."""

    format: str = "PNG"  # a key of `FORMAT_SUFFIXES`
    quality: int | None = None  # None: the first default quality at which the file fits `max_bytes`
    max_side: int | None = None
    max_bytes: int | None = None

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Return `image` with a longer side of at most `max_side`."""
        if self.max_side is None or max(image.size) <= self.max_side:
            return image
        return downscale_image(image, self.max_side)

    def encode_image(self, image: Image.Image, default_qualities: tuple[int, ...]) -> tuple[bytes, int]:
        """Return the bytes and their quality: the first that fits `max_bytes`, or else the last."""
        for quality in (self.quality,) if self.quality else default_qualities:
            data = encode_image(image, self.format, quality)
            if self.format == "PNG" or self.max_bytes is None or len(data) <= self.max_bytes:
                break
        return data, quality


@dataclass(frozen=True)
class OutputRequest:
    """The user's validated output options. None selects a default that depends on the source."""

    format: str | None = None
    quality: int | None = None
    max_side: int | None = None

    def resolve_options(self, source: ImageSource, is_for_posting: bool) -> OutputOptions:
        """Return the options for `source`. If `is_for_posting`, a lossy source gives a JPEG of a similar size."""
        header, byte_count = _read_header(source)
        follows_source = is_for_posting and is_lossy(header)
        format = self.format or ("JPEG" if follows_source or self.quality else "PNG")
        max_bytes = MAX_SIZE_RATIO * byte_count if follows_source else None
        return OutputOptions(format, self.quality, self.max_side, max_bytes)


def parse_output_request(format: str | None, quality: int | None, max_side: int | None) -> OutputRequest:
    """Return the validated values of --format, --quality and --max-side."""
    parsed_format = None if format is None else FORMATS.get("." + str(format).strip().lower().lstrip("."))
    if format is not None and parsed_format is None:
        raise InputError(f"Unknown format {format!r}; use png, jpeg or webp.")
    if quality is not None and not (isinstance(quality, Integral) and 1 <= quality <= 100):
        raise InputError(f"--quality is {quality!r}; use an integer from 1 to 100.")
    if quality is not None and parsed_format == "PNG":
        raise InputError("--quality has no effect on PNG, which is lossless; omit it, or save as JPEG or WebP.")
    if max_side is not None and not (isinstance(max_side, Integral) and max_side >= MIN_SIDE):
        raise InputError(f"--max-side is {max_side!r}; use an integer of at least {MIN_SIDE} pixels.")
    return OutputRequest(parsed_format, quality and int(quality), max_side and int(max_side))


def is_lossy(header: bytes) -> bool:
    """Return whether a file that starts with `header` is a JPEG, HEIC, AVIF or lossy WebP."""
    if header[8:12] == b"WEBP":
        return b"VP8L" not in header
    return header.startswith(b"\xff\xd8\xff") or bool(HEIF_SIGNATURE.match(header))


def _read_header(source: ImageSource) -> tuple[bytes, int]:
    """Return the first bytes of `source` and its size in bytes. A decoded image has neither."""
    if isinstance(source, Image.Image):
        return b"", 0
    data = source if isinstance(source, bytes) else read_bytes(source, Path(source).name)
    return data[:4096], len(data)
