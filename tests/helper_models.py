"""Scripted replacements for the trained detectors and SAM. They find rectangles of one pure colour."""

from contextlib import contextmanager
from unittest.mock import patch

import cv2
import numpy as np

from bcr_core.images.boxes import Box
from bcr_core.images.regions import rasterise_regions
from bcr_core.models.detectors import faces, objects, segmenter
from bcr_core.text.categories import find_coco_category

COLOURS = {"face": (255, 0, 255), "kite": (0, 255, 255)}
COLOUR_TOLERANCE = 20


def locate_rectangles(image, name):
    """Return the bounding box of each connected area of the colour `COLOURS[name]`."""
    if name not in COLOURS:
        return []
    is_match = (np.abs(np.asarray(image, int) - COLOURS[name]) <= COLOUR_TOLERANCE).all(-1)
    statistics = cv2.connectedComponentsWithStats(is_match.astype(np.uint8))[2][1:].tolist()
    return [Box(x, y, x + width, y + height) for x, y, width, height, _ in statistics]


def detect_faces(image):
    boxes = locate_rectangles(image, "face")
    return [np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)]) for x0, y0, x1, y1 in boxes]


def draw_objects(image, **boxes_by_name):
    """Return `image` with each box filled with its name's colour."""
    for name, boxes in boxes_by_name.items():
        for box in boxes:
            image.paste(COLOURS[name], box)
    return image


class ScriptedDetector:
    def __init__(self, name):
        self.name = name

    def has_class(self, name):
        return self.name != "detr" or find_coco_category(name) is not None

    def locate_objects(self, image, name):
        return locate_rectangles(image, name)

    def score_names(self, image, names):
        return {name: float(bool(locate_rectangles(image, name))) if self.has_class(name) else None for name in names}


class ScriptedSegmenter:
    """Outlines a square around a point, and the whole of a box."""

    def predict_masks(self, image, point):
        x, y = map(int, point)
        radius = min(image.size) // 10
        square = Box(max(x - radius, 0), max(y - radius, 0), x + radius, y + radius)
        return rasterise_regions([square], image.size)[None], np.ones(1)

    def predict_box_mask(self, image, box):
        return np.ones((segmenter.BOX_INPUT_SIDE,) * 2, bool)


@contextmanager
def override_helper_models():
    """Make the face detector, the object detectors and SAM scripted."""
    with (
        patch.object(objects, "_load_cached_detector", ScriptedDetector),
        patch.object(faces, "detect_faces", detect_faces),
        patch.object(faces, "load_face_detector"),
        patch.object(segmenter, "load_segmenter", ScriptedSegmenter),
    ):
        yield
