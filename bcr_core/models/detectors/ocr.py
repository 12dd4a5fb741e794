"""OCR with RapidOCR and the PP-OCR weights in its wheel."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bcr_core.images.boxes import compute_coverage
from bcr_core.images.io import downscale_image
from bcr_core.models.detectors.detected_text import DetectedText, Polygon

# Without explicit paths, RapidOCR downloads a file whose checksum differs from its index.
WEIGHT_PATTERNS = {"Det": "*_det_*.onnx", "Cls": "*_cls_*.onnx", "Rec": "*_rec_*.onnx"}
STROKES = set("一丨-_|—. ")  # what the recogniser outputs for a plain edge
DEFAULT_MIN_SIDE = 736  # RapidOCR's own
NO_UPSCALING = 32  # the `min_side` that is the detector's stride
LOCATE_MIN_SIDE = 960  # `locate_text` resizes the longer side into this range
LOCATE_MAX_SIDE = 1600
# The minimum score by a line's height, as a fraction of the longer side: tall lines of low score are objects.
LINE_HEIGHTS = (0.06, 0.1, 0.2)
MIN_LINE_SCORES = (0.35, 0.6, 0.8)
LOCATE_THRESHOLDS = {"Det.thresh": 0.2, "Det.box_thresh": min(MIN_LINE_SCORES)}
COARSE_SIDE = 400  # the longer side at which it searches for large text
MIN_COARSE_HEIGHT = 24  # of a line at `COARSE_SIDE`
MIN_COARSE_CONFIDENCE = 0.8
MAX_DUPLICATE_COVERAGE = 0.8


def detect_text(
    image: Image.Image, min_confidence: float = 0.5, min_side: int = DEFAULT_MIN_SIDE
) -> list[DetectedText]:
    """Return the lines of text in `image` whose confidence is at least `min_confidence`, in reading order.

    For detection, the image is upscaled until its shorter side has `min_side` pixels. Time grows with that area.
    """
    output = _load_engine(min_side)(image.convert("RGB"))
    if not getattr(output, "txts", None):
        return []
    lines = []
    for text, score, vertices, words in zip(output.txts, output.scores, output.boxes, output.word_results, strict=True):
        if score >= min_confidence and not STROKES.issuperset(text):
            characters = tuple(DetectedText(word, float(p), _to_polygon(box)) for word, p, box in words)
            lines.append(DetectedText(text, float(score), _to_polygon(vertices), characters))
    return lines


def locate_text(image: Image.Image) -> list[np.ndarray]:
    """Return the corners [4, 2] of each line of text. Only very large lines must be recognised; any script is found."""
    import cv2

    scale = min(LOCATE_MAX_SIDE, max(LOCATE_MIN_SIDE, *image.size)) / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    pixels = cv2.resize(np.asarray(image), size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    output = _load_engine(NO_UPSCALING, recognises=False)(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    polygons = [
        vertices / scale
        for vertices, score in (() if output.boxes is None else zip(output.boxes, output.scores, strict=True))
        if score >= np.interp(_get_line_height(vertices) / max(size), LINE_HEIGHTS, MIN_LINE_SCORES)
    ]

    # The detector misses or fragments large text. At a small size it mistakes textures for text, so those are read.
    coarse_image = downscale_image(Image.fromarray(pixels), COARSE_SIDE)
    coarse_scale = max(coarse_image.size) / max(image.size)
    boxes = [DetectedText("", 1, _to_polygon(vertices * coarse_scale)).box for vertices in polygons]
    for line in detect_text(coarse_image, MIN_COARSE_CONFIDENCE, NO_UPSCALING):
        is_large = _get_line_height(np.array(line.polygon)) >= MIN_COARSE_HEIGHT
        if is_large and len(line.text) > 1 and compute_coverage(boxes, line.box) < MAX_DUPLICATE_COVERAGE:
            polygons.append(np.array(line.polygon) / coarse_scale)
    return polygons


def _get_line_height(corners: np.ndarray) -> float:
    """Return the shorter side of the rectangle `corners` [4, 2]."""
    return float(np.linalg.norm(np.diff(corners, axis=0), axis=1).min())


def _to_polygon(vertices: Iterable[Sequence[float]]) -> Polygon:
    return tuple((float(x), float(y)) for x, y in vertices)


@cache
def _load_engine(min_side: int, recognises: bool = True) -> Any:
    import cv2
    import rapidocr

    weights_directory = Path(rapidocr.__file__).parent / "models"
    paths = {f"{stage}.model_path": str(max(weights_directory.glob(glob))) for stage, glob in WEIGHT_PATTERNS.items()}
    thread_count = int(os.environ.get("OMP_NUM_THREADS") or cv2.getNumberOfCPUs())
    options = {
        "Det.limit_side_len": min_side,
        "Global.use_cls": recognises,
        "Global.use_rec": recognises,
        "Global.log_level": "critical",
        "Global.text_score": 0.0,
        "Global.return_word_box": True,
        "Global.return_single_char_box": True,
        "EngineConfig.onnxruntime.intra_op_num_threads": thread_count,
        "EngineConfig.onnxruntime.enable_cpu_mem_arena": not recognises,
    }
    return rapidocr.RapidOCR(params=paths | options | ({} if recognises else LOCATE_THRESHOLDS))
