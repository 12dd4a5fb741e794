"""Read masks from images, arrays, and COCO polygons or run-length encoding (RLE)."""

import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from bcr_core.errors import InputError
from bcr_core.images.boxes import MAX_COVERAGE, Size
from bcr_core.images.io import READABLE, load_raw_image, read_bytes
from bcr_core.images.masks.pixels import MASK_HINT, find_marked_pixels, is_inverted
from bcr_core.images.regions import Mask

MaskLike = Mask | str | Path | bytes | Image.Image | np.ndarray | Sequence[Any] | Mapping[str, Any]

LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")
POLYGON_SYNTAX = "[[x0, y0, x1, y1, x2, y2, ...]]"


def read_mask(source: MaskLike, size: Size) -> Mask:
    """Return the validated mask for an image of `size`.

    `source` is an image (a path, bytes or a PIL image), an array or tensor [height, width], COCO polygons or
    RLE, or a .json file that contains one of the last two.
    """
    name = f"The mask {Path(source).name}" if isinstance(source, str | Path) else "The mask"
    pixels = _decode_source(source, size, name)
    if not pixels.any():
        raise InputError(f"{name} is empty; {MASK_HINT}.")
    if pixels.mean() > MAX_COVERAGE:
        raise InputError(f"{name} covers the whole photo; {MASK_HINT}, and leave some background unmarked.")
    return Mask.from_pixels(pixels)


def build_json_object(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that rejects a duplicate key, of which `json` would keep only the last value."""
    entry = dict(pairs)
    if len(entry) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"A JSON object has the duplicate key {json.dumps(key)}; list all values under one key.")
    return entry


def _decode_source(source: Any, size: Size, name: str) -> np.ndarray:
    """Return bool [height, width]: True on the object."""
    if isinstance(source, Mask):
        return _expand_mask(source, size, name)
    if isinstance(source, str | Path) and Path(source).suffix.lower() == ".json":
        return _decode_segmentation(_read_json(Path(source), name), size, name)
    if isinstance(source, str | Path):
        source = read_bytes(source, name)
    if isinstance(source, bytes | Image.Image):
        return _decode_image(source, size, name)
    if hasattr(source, "shape") or _is_nested_list(source, size):
        return _decode_array(source, size, name)
    return _decode_segmentation(source, size, name)


def _check_size(actual: Size, expected: Size, name: str) -> None:
    if actual == expected:
        return
    hint = "rotate it to the photo's EXIF orientation" if actual == expected[::-1] else "resize it to match"
    raise InputError(
        f"{name} is {actual[0]} x {actual[1]} pixels and the photo is {expected[0]} x {expected[1]}; {hint}."
    )


def _expand_mask(mask: Mask, size: Size, name: str) -> np.ndarray:
    x0, y0, x1, y1 = mask.box
    if x1 > size[0] or y1 > size[1]:
        raise InputError(f"{name} extends outside the {size[0]} x {size[1]} photo; resize it to match.")
    pixels = np.zeros(size[::-1], bool)
    pixels[y0:y1, x0:x1] = mask.pixels
    return pixels


# Images and arrays


def _decode_image(source: bytes | Image.Image, size: Size, name: str) -> np.ndarray:
    image = load_raw_image(source, name)
    _check_size(image.size, size, name)
    header = Image.open(io.BytesIO(source), formats=READABLE) if isinstance(source, bytes) else source
    if getattr(header, "is_animated", False):
        raise InputError(f"{name} has several frames or pages; merge them, or pass each as its own mask.")
    lossy_format = image.format if image.format in LOSSY_FORMATS else None
    is_high_depth = image.mode.startswith(("I", "F"))  # conversion would clip these modes to 8 bits
    if isinstance(source, bytes):
        if source[12:16] == b"VP8L":  # lossless WebP
            lossy_format = None
        if not is_high_depth and ";16" in str(getattr(header, "tile", "")) and image.format in ("PNG", "TIFF"):
            image = load_raw_image(_decode_16_bit_color(source, header), name)
            _check_size(image.size, size, name)
    channels = np.asarray(image if is_high_depth else image.convert("RGBA"))
    _check_finite(channels, name)
    pixels = find_marked_pixels(channels, name, lossy_format)
    if not pixels.all() and is_inverted(pixels):
        raise InputError(f"{name} looks inverted, or is a photo: its border or corners are marked; {MASK_HINT}.")
    if image.mode == "P":
        _check_palette(np.asarray(image)[~pixels], channels[~pixels], name)
    return pixels


def _decode_16_bit_color(data: bytes, header: Image.Image) -> Image.Image:
    """Return an 8-bit image whose levels are rounded up. Pillow keeps the high byte, which erases labels below 256."""
    import cv2

    channels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    assert channels is not None  # Pillow has already decoded `data`
    image = Image.fromarray(np.ceil(channels / np.float32(257)).astype(np.uint8))
    image.info["exif"] = header.getexif().tobytes()
    return image


def _check_palette(indices: np.ndarray, colors: np.ndarray, name: str) -> None:
    """Reject unmarked pixels, `indices` [count] and RGBA `colors` [count, 4], that differ only in palette index."""
    if indices.size and colors[0, 3] and (colors == colors[0]).all() and indices.min() != indices.max():
        raise InputError(
            f"{name} has palette indices {indices.min()} and {indices.max()} with the background colour; "
            "assign each label its own colour."
        )


def _check_finite(array: np.ndarray, name: str) -> None:
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not is_image or array.dtype.kind not in "buif" or not np.isfinite(array).all():
        raise InputError(f"{name} is not an array of finite numbers [height, width]; pass one of the photo's size.")


def _is_nested_list(source: Any, size: Size) -> bool:
    if not isinstance(source, Sequence) or len(source) != size[1]:
        return False
    return all(isinstance(row, Sequence) and len(row) == size[0] for row in source)


def _decode_array(source: Any, size: Size, name: str) -> np.ndarray:
    array = np.squeeze(source.detach().cpu().float().numpy() if hasattr(source, "detach") else source)
    _check_finite(array, name)
    _check_size((array.shape[1], array.shape[0]), size, name)
    if array.dtype == bool:
        return np.asarray(np.atleast_3d(array).any(2))
    if array.min() >= 0:
        return find_marked_pixels(array, name)
    if (array == 0).any() and (array % 1 == 0).all():
        raise InputError(f"{name} has both negative labels and 0, so its background is ambiguous; pass booleans.")
    return np.asarray(np.atleast_3d(array > 0).any(2))  # logits


# COCO


def _read_json(path: Path, name: str) -> Any:
    data = read_bytes(path, name)
    try:
        return json.loads(data, object_pairs_hook=build_json_object)
    except InputError as error:
        raise InputError(f"{name} is ambiguous. {error}") from error
    except ValueError as error:
        raise InputError(f"{name} is not JSON; pass COCO polygons or RLE in it, or an image file.") from error


def _decode_segmentation(segmentation: Any, size: Size, name: str) -> np.ndarray:
    if isinstance(segmentation, Mapping) and "segmentation" in segmentation:  # a complete annotation
        segmentation = segmentation["segmentation"]
    try:
        if isinstance(segmentation, Mapping):
            return _decode_rle(segmentation, size, name)
        return _decode_polygons(segmentation, size, name)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(
            f"{name} is not an image, an array, or COCO polygons or RLE; "
            f'pass {POLYGON_SYNTAX} or {{"size": [height, width], "counts": ...}}.'
        ) from error


def _decode_rle(rle: Mapping[str, Any], size: Size, name: str) -> np.ndarray:
    height, width = rle["size"]
    _check_size((width, height), size, name)
    counts = rle["counts"]
    if isinstance(counts, str | bytes):
        pixels = coco.decode({"size": [height, width], "counts": counts})
        # pycocotools leaves the pixels after truncated runs uninitialised, so re-encode and compare.
        if coco.encode(pixels)["counts"] != (counts.encode() if isinstance(counts, str) else counts):
            raise ValueError("counts do not sum to height * width")
        return pixels.astype(bool)
    if sum(counts) != height * width:
        raise ValueError("counts do not sum to height * width")
    is_object = np.arange(len(counts)) % 2 == 1
    return np.repeat(is_object, counts).reshape(width, height).T


def _decode_polygons(parts: Any, size: Size, name: str) -> np.ndarray:
    is_one_polygon = all(np.shape(part) in ((), (2,)) for part in parts)  # flat numbers, or (x, y) pairs
    polygons = [np.asarray(part, float).reshape(-1, 2) for part in ([parts] if is_one_polygon else parts)]
    polygons = [vertices for vertices in polygons if len(vertices)]
    if not polygons:
        raise InputError(f"{name} has no polygon; pass {POLYGON_SYNTAX}.")
    rles = [_encode_polygon(vertices, size, f"{name}, polygon {index},") for index, vertices in enumerate(polygons, 1)]
    return coco.decode(coco.merge(rles)).astype(bool)


def _encode_polygon(vertices: np.ndarray, size: Size, name: str) -> Any:
    """Return the RLE of `vertices` [count, 2], which must enclose at least one pixel."""
    if len(vertices) < 3:
        raise InputError(f"{name} has fewer than 3 vertices; pass {POLYGON_SYNTAX}.")
    if np.abs(vertices).max() <= 1.5:
        raise InputError(f"{name} looks like fractions; use pixel coordinates of the {size[0]} x {size[1]} photo.")
    if not (np.abs(vertices / size - 0.5) <= 1).all():
        raise InputError(f"{name} extends far outside the {size[0]} x {size[1]} photo; use its pixel coordinates.")
    (rle,) = coco.frPyObjects([vertices.ravel().tolist()], size[1], size[0])
    if not coco.area(rle):
        raise InputError(f"{name} encloses no pixel of the {size[0]} x {size[1]} photo; correct or remove it.")
    return rle
