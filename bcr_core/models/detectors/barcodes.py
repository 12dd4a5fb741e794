"""QR codes and other barcodes, decoded with zxing-cpp."""

import math
from typing import Any

import numpy as np
from PIL import Image

from bcr_core.models.detectors.detected_text import DetectedText

ROTATED_SIDE = 2048  # the longer side at which rotated copies are searched
ROTATIONS = (30, 60)  # degrees; the decoder scans linear barcodes only along rows and columns
LINEAR_SIDE = 1.2  # the side of a linear barcode's square, as a multiple of its length


def detect_barcodes(image: Image.Image) -> list[DetectedText]:
    """Return the payload of each barcode in `image` that decodes. The confidence is always 1."""
    import zxingcpp

    barcodes = zxingcpp.read_barcodes(image.convert("L"))
    return [DetectedText(barcode.text, 1.0, tuple(map(tuple, _get_corners(barcode).tolist()))) for barcode in barcodes]


def locate_barcodes(image: Image.Image) -> list[np.ndarray]:
    """Return the corners [4, 2] of each barcode at any rotation, including QR codes that fail to decode."""
    import cv2
    import zxingcpp

    pixels = np.asarray(image.convert("L"))
    matrix_formats = zxingcpp.BarcodeFormats(zxingcpp.BarcodeFormat.AllMatrix)
    matrix_codes = zxingcpp.read_barcodes(pixels, matrix_formats, return_errors=True)
    polygons = [_get_corners(barcode) for barcode in matrix_codes]
    linear_formats = zxingcpp.BarcodeFormats(zxingcpp.BarcodeFormat.AllLinear)
    squares = [_get_square(_get_corners(barcode)) for barcode in zxingcpp.read_barcodes(pixels, linear_formats)]
    scale = min(1.0, ROTATED_SIDE / max(image.size))
    reduced = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    for degrees in ROTATIONS:
        centre = np.divide(reduced.shape[::-1], 2)
        matrix = cv2.getRotationMatrix2D(tuple(centre), degrees, 1)
        size = np.abs(matrix[:, :2]) @ (2 * centre)
        matrix[:, 2] += size / 2 - centre
        inverse = cv2.invertAffineTransform(matrix) / scale
        for barcode in zxingcpp.read_barcodes(cv2.warpAffine(reduced, matrix, size.astype(int)), linear_formats):
            square = _get_square(_get_corners(barcode) @ inverse[:, :2].T + inverse[:, 2])
            if all(cv2.pointPolygonTest(other.astype(np.float32), square.mean(0), False) < 0 for other in squares):
                squares.append(square)
    return polygons + squares


def _get_corners(barcode: Any) -> np.ndarray:
    position = barcode.position
    corners = position.top_left, position.top_right, position.bottom_right, position.bottom_left
    return np.array([(corner.x, corner.y) for corner in corners], float)


def _get_square(corners: np.ndarray) -> np.ndarray:
    """Return a square that contains a linear barcode. Its `corners` span only the scan lines that decoded."""
    across = (corners[1] - corners[0]) * LINEAR_SIDE / 2
    down = np.array([-across[1], across[0]])
    down *= max(1.0, math.dist(corners[3], corners[0]) / max(math.hypot(*down), 1))
    return corners.mean(0) + np.array([-across - down, across - down, across + down, down - across])
