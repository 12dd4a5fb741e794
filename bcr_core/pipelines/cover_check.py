"""The verdict on covered targets: the detectors run again on the saved file, around each region."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from bcr_core.errors import LoadError
from bcr_core.evaluation import verdict
from bcr_core.evaluation.evidence import Evidence
from bcr_core.evaluation.grid import AS_SAVED
from bcr_core.evaluation.text_grid import BARCODES, OCR
from bcr_core.events import Cell
from bcr_core.images.boxes import Box, Size, compute_coverage, expand_box, get_enclosing_box
from bcr_core.images.regions import Target, rasterise_regions
from bcr_core.models.detectors import barcodes, faces, ocr
from bcr_core.models.detectors.names import CODE, FACE, TEXT
from bcr_core.pipelines.result import TargetResult

FACE_DETECTOR = "face detector"
OBJECT_DETECTOR = "object detector"

CONTEXT = 0.75  # the crop's margin round a region, as a fraction of the region's shorter side
MAX_OCR_SIDE = 960
OCR_LINE_HEIGHT = 48  # the recogniser's input height, to which a crop's smallest region is downscaled
MIN_OCR_CONFIDENCE = 0.6
MIN_CHARACTERS = 2  # OCR reads many shapes as one character
MIN_OVERLAP = 0.25  # the fraction of a detection that must lie in the regions
MIN_COVERED = 0.8  # from this fraction, a face or object under an opaque cover is inferred from its surroundings


@dataclass(frozen=True)
class CoverCheck:
    """The outcome for one covered target."""

    result: TargetResult
    cells: list[Cell]
    note: str = ""

    @property
    def evidence(self) -> list[Evidence]:
        """One entry for each detection that fails a cell."""
        name = self.result.object
        return [Evidence(name, sign, cell.judge, cell.sharing, "", sign) for cell in self.cells for sign in cell.signs]


def check_cover(saved: Image.Image, target: Target, detector: str | None = None) -> CoverCheck:
    """Return the verdict on `target`, which is covered in the decoded file `saved`."""
    mask = rasterise_regions(target.regions, saved.size)
    crops = _get_crops(target.boxes, saved.size)
    is_opaque = target.cover_style != "pixelate"
    leaks: dict[str, list[str]] = {}  # by judge
    note = ""
    if target.name not in (FACE, CODE):
        leaks[OCR] = [text for crop in crops for text in _read_text(saved, crop, target.boxes, mask)]
    if target.name not in (FACE, TEXT):
        leaks[BARCODES] = [payload for crop in crops for payload in _read_barcodes(saved, crop, target.boxes)]
    try:
        if target.name == FACE or (target.name not in (TEXT, CODE) and not is_opaque):
            boxes = [box for crop in crops for box in _detect_faces(saved, crop)]
            leaks[FACE_DETECTOR] = ["a face" for box in boxes if _is_leak(box, mask, is_opaque)]
    except LoadError:
        note = "The face detector could not be loaded, so it did not check the file."
    if target.name and target.name not in (FACE, TEXT, CODE) and not is_opaque:
        from bcr_core.models.detectors.objects import load_detector  # imports torch

        object_detector = load_detector(detector)
        if object_detector.has_class(target.name):
            boxes = object_detector.locate_objects(saved, target.name)
            leaks[OBJECT_DETECTOR] = [f"the {target.name}" for box in boxes if _is_leak(box, mask, is_opaque)]

    cells = [
        Cell(judge, AS_SAVED, verdict.PARTLY if signs else verdict.HIDDEN, tuple(dict.fromkeys(signs)), True)
        for judge, signs in leaks.items()
    ]
    all_leaks = [sign for cell in cells for sign in cell.signs]
    is_checked = is_opaque or bool(cells)
    result = TargetResult(
        object=target.name or "region",
        verdict=verdict.HIDDEN if is_checked and not all_leaks else verdict.PARTLY,
        boxes=target.boxes,
        leaks=all_leaks,
        covered=True,
        action="cover",
        cover_style=target.cover_style,
        edit="repaint",
        is_text=target.name == TEXT,
        is_person=target.name == FACE,
    )
    return CoverCheck(result, cells, note)


def _get_crops(boxes: Sequence[Box], size: Size) -> list[Box]:
    """Return disjoint crops that contain `boxes` with their context."""
    crops: list[Box] = []
    for box in boxes:
        crop = expand_box(box, max(16, round(CONTEXT * box.shorter_side)), size)
        while overlapping := [other for other in crops if compute_coverage([other], crop)]:
            crops = [other for other in crops if other not in overlapping]
            crop = get_enclosing_box([crop, *overlapping])
        crops.append(crop)
    return crops


def _read_text(saved: Image.Image, crop: Box, boxes: Sequence[Box], mask: np.ndarray) -> Iterator[str]:
    """Yield, for each line in `crop`, the characters whose centres lie in `mask`."""
    image = saved.crop(crop)
    line_height = min(box.shorter_side for box in boxes if compute_coverage([crop], box))
    scale = min(1.0, MAX_OCR_SIDE / max(image.size), 2 * OCR_LINE_HEIGHT / line_height)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    for line in ocr.detect_text(image, MIN_OCR_CONFIDENCE, ocr.NO_UPSCALING):
        centres = [(np.mean(character.polygon, 0) / scale + crop[:2]).astype(int) for character in line.characters]
        is_inside = [mask[y : y + 1, x : x + 1].any() for x, y in centres]
        text = "".join(character.text for character, inside in zip(line.characters, is_inside, strict=True) if inside)
        if sum(map(str.isalnum, text)) >= MIN_CHARACTERS:
            yield text


def _read_barcodes(saved: Image.Image, crop: Box, boxes: Sequence[Box]) -> Iterator[str]:
    """Yield the payload of each barcode in `crop` that overlaps `boxes` and still decodes."""
    for barcode in barcodes.detect_barcodes(saved.crop(crop)):
        if compute_coverage(boxes, _to_image_box(np.array(barcode.polygon), crop)):
            yield barcode.text


def _detect_faces(saved: Image.Image, crop: Box) -> list[Box]:
    return [_to_image_box(corners, crop) for corners in faces.detect_faces(saved.crop(crop))]


def _to_image_box(polygon: np.ndarray, crop: Box) -> Box:
    """Return the bounding box of `polygon` [vertex, 2], converted from pixels of `crop` to those of the image."""
    vertices = (polygon + crop[:2]).clip(0).astype(int)
    return Box(*vertices.min(0).tolist(), *(vertices.max(0) + 1).tolist())


def _is_leak(detection: Box, mask: np.ndarray, is_opaque: bool) -> bool:
    """Return whether `detection` overlaps the cover, and uses pixels that depend on the target."""
    overlap = mask[detection.y0 : detection.y1, detection.x0 : detection.x1]
    fraction = overlap.mean() if overlap.size else 0.0
    return fraction >= MIN_OVERLAP and not (is_opaque and fraction >= MIN_COVERED)
