"""Face detection with YuNet (Wu et al. 2023), through OpenCV."""

import os
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import cv2
import numpy as np
from PIL import Image

from bcr_core.errors import LoadError
from bcr_core.models.loading.hub import load_pretrained

REPO = "opencv/face_detection_yunet"
FILE_NAME = "face_detection_yunet_2023mar.onnx"
PATH_VARIABLE = "BCR_FACE_MODEL"

MIN_SCORE = 0.5  # low, because a missed face costs more than a covered false positive
STRICT_SCORE = 0.75  # for rotated and for large faces, among which most low scores are false positives
LARGE_FRACTION = 0.2  # of the longer side of the image
MAX_ROTATED_SIDE = 1024  # the largest level that is also searched in three rotations
NMS_IOU = 0.3
MAX_SIDE = 4096  # the largest level of the pyramid; at half resolution, half of the 32-pixel faces are missed
MIN_SIDE = 160  # its smallest level
PYRAMID_FACTOR = 2.5  # YuNet detects faces of about 10 to 300 pixels

_lock = threading.Lock()  # the input size is state of the shared detector


def detect_faces(image: Image.Image) -> list[np.ndarray]:
    """Return the corners [4, 2] of each face's box, from the forehead to the chin, in pixels of `image`."""
    pixels = np.asarray(image)
    candidates = []  # x, y, width, height, score
    side = float(min(max(image.size), MAX_SIDE))
    while True:
        scale = side / max(image.size)
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        for quarter_turns in range(4 if side <= MAX_ROTATED_SIDE else 1):
            candidates += [[*(box / scale), score] for box, score in _detect_rotated(pixels, quarter_turns)]
        if (side := side / PYRAMID_FACTOR) < MIN_SIDE:
            break
    rows = np.reshape(candidates, (-1, 5))
    kept_indices = cv2.dnn.NMSBoxes(rows[:, :4].tolist(), rows[:, 4].tolist(), 0, NMS_IOU)
    unit_square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    return [rows[index, :2] + unit_square * rows[index, 2:4] for index in kept_indices]


def _detect_rotated(pixels: np.ndarray, quarter_turns: int) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the box (x, y, width, height) in `pixels` and the score of each face found after rotating `pixels`."""
    rotated = cv2.cvtColor(np.rot90(pixels, quarter_turns), cv2.COLOR_RGB2BGR)
    detector = load_face_detector()
    with _lock:
        detector.setInputSize(rotated.shape[1::-1])
        _, faces = detector.detect(rotated)
    for x, y, width, height, *_, score in () if faces is None else faces:
        rows, columns = rotated.shape[:2]
        for _ in range(quarter_turns):  # undo one counterclockwise turn
            x, y, width, height, rows, columns = rows - y - height, x, height, width, columns, rows
        box = np.array([x, y, width, height], float)
        is_strict = quarter_turns or min(width, height) > LARGE_FRACTION * max(rows, columns)
        if np.isfinite(box).all() and (score >= STRICT_SCORE or not is_strict):
            yield box, float(score)


def load_face_detector() -> Any:
    """Return YuNet from the file that `PATH_VARIABLE` names, or else from the Hub (0.2 MB)."""
    return _load_cached_detector(os.environ.get(PATH_VARIABLE))


@cache
def _load_cached_detector(path: str | None) -> Any:
    alternative = f"a local copy of {FILE_NAME} by setting {PATH_VARIABLE} to its path"
    path = os.path.expanduser(path) if path else load_pretrained(REPO, _download_model, alternative)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # OpenCV 5 warns about its default backend
    try:
        return cv2.FaceDetectorYN.create(path, "", (MIN_SIDE, MIN_SIDE), MIN_SCORE, NMS_IOU)
    except cv2.error as error:
        raise LoadError(f"Cannot open {path} as YuNet; set {PATH_VARIABLE} to a copy of {FILE_NAME}.") from error


def _download_model(local_files_only: bool) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(REPO, FILE_NAME, local_files_only=local_files_only)
