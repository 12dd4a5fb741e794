"""Find every instance of a name, with the detector for that name."""

import cv2
import numpy as np
from PIL import Image

from bcr_core.errors import InputError
from bcr_core.images.boxes import Box, Size
from bcr_core.images.regions import Mask, Region
from bcr_core.models.detectors import barcodes, faces, ocr
from bcr_core.models.detectors.names import CODE, FACE, TEXT
from bcr_core.text.categories import find_coco_category, is_narrower_than_category

# The margin on each side of a detection, as a fraction of its shorter side.
MARGINS = {FACE: 0.2, TEXT: 0.2, CODE: 0.1}
MAX_BOX_EXCESS = 1.25  # a polygon becomes its bounding box if that has at most this multiple of its area


def find_regions(image: Image.Image, name: str, detector: str | None = None) -> list[Region]:
    """Return a region for each instance of `name`, from left to right: a box, or a mask if it is rotated.

    `detector` is the object detector, for a name that has no dedicated one. Only that imports torch.
    """
    regions: list[Region | None]
    if name in MARGINS:
        locate = {FACE: faces.detect_faces, TEXT: ocr.locate_text, CODE: barcodes.locate_barcodes}[name]
        regions = [build_region(polygon, MARGINS[name], image.size) for polygon in locate(image)]  # type: ignore[operator]
    else:
        from bcr_core.models.detectors.objects import load_detector

        check_findable(name, detector)
        regions = list(load_detector(detector).locate_objects(image, name))
    return sorted(filter(None, regions), key=lambda region: region.box if isinstance(region, Mask) else region)


def check_findable(name: str, detector: str | None) -> None:
    """Raise `InputError` if the detector in use cannot find `name`, and `LoadError` if YuNet is unavailable."""
    if name == FACE:
        faces.load_face_detector()
    if name in MARGINS:
        return
    from bcr_core.models.detectors.objects import get_default_detector

    if (detector or get_default_detector()) != "detr":
        return
    category = find_coco_category(name)
    if category is None or is_narrower_than_category(name):
        alternative = f"--find {category!r} for all of them" if category else "--find text for plates, badges and signs"
        raise InputError(
            f"The detector detr knows only COCO's 80 categories and cannot find {name!r}; "
            f"use --detector owlv2 or grounding-dino, which take any name, or {alternative}."
        )


def build_region(polygon: np.ndarray, margin: float, size: Size) -> Region | None:
    """Return the minimal rotated rectangle of `polygon` [vertex, 2] plus `margin`; None if it is outside `size`."""
    centre, sides, angle = cv2.minAreaRect(polygon.astype(np.float32))
    width, height = (side + 2 * max(1, margin * min(sides)) for side in sides)
    corners = cv2.boxPoints((centre, (width, height), angle))
    start = np.floor(corners.min(0)).clip(0, size).astype(int)
    end = np.ceil(corners.max(0)).clip(0, size).astype(int)
    box = Box(*start.tolist(), *end.tolist())
    if not box.area:
        return None
    if np.ptp(corners, axis=0).prod() <= MAX_BOX_EXCESS * width * height:
        return box
    pixels = np.zeros((end - start)[::-1], np.uint8)
    cv2.fillConvexPoly(pixels, (corners - start).round().astype(np.int32), 1)
    return Mask.from_pixels(pixels, (box.x0, box.y0)) if pixels.any() else None
