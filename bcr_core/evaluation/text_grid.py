"""The grid's rows for OCR and for the barcode decoder."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image
from rapidfuzz.distance import LCSseq

from bcr_core.evaluation import verdict
from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.evidence import Evidence
from bcr_core.evaluation.grid import AS_SAVED, HALF, TRANSFORMS, CellOutputs, TargetOutcome
from bcr_core.evaluation.text_targets import is_text_target
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.images.boxes import Box, compute_coverage
from bcr_core.images.regions import Target, rasterise_regions
from bcr_core.models.detectors import ocr
from bcr_core.models.detectors.barcodes import detect_barcodes
from bcr_core.models.detectors.detected_text import DetectedText
from bcr_core.text.categories import find_coco_category
from bcr_core.text.transcription import LEAK_THRESHOLD
from bcr_core.transforms import get_padded_box

OCR = "OCR"
BARCODES = "barcode decoder"
TEXT_JUDGES = (OCR, BARCODES)
TEXT_TRANSFORMS = (AS_SAVED, HALF)

CROP_MIN_SIDE = 128
ORIGINAL_CONFIDENCE = 0.6  # from which a line of the original is text
SINGLE_CHARACTER_CONFIDENCE = 0.95  # OCR reads many shapes as one character
SAVED_CONFIDENCE = 0.3  # lower, because a line of the saved file must also match the original's
MIN_FRAGMENT_LENGTH = 4  # consecutive characters that leak a line of any length
# The fraction of a target's boxes that text must fill for OCR to count, if nothing else marks the target as text.
NAMED_TEXT_FRACTION = 0.2
UNNAMED_TEXT_FRACTION = 0.05
BARCODE_OVERLAP = 0.25  # of the barcode or of a target's box

Detections = list[DetectedText]  # with polygons in pixels of the original
Detector = Callable[[Image.Image], Detections]


class TextGrid:
    """Reads the targets in the original once, then judges any number of saved files.

    Each file is read whole and in a crop around each region, for each of `TEXT_TRANSFORMS`.
    """

    def __init__(
        self,
        image: Image.Image,
        targets: Sequence[Target],
        attributes: Sequence[TargetAttributes],
        prompts: Sequence[str] = (),
    ) -> None:
        self.image = image
        self.targets = targets
        self.labels = [target_attributes.name or "text" for target_attributes in attributes]
        self.text_indices = [
            index
            for index, (target, target_attributes) in enumerate(zip(targets, attributes, strict=True))
            if is_text_target(target_attributes, prompts, len(targets) == 1)
            or self._is_filled_with_text(target, target_attributes)
        ]
        # By judge and transform: one list for each target.
        self.originals: dict[tuple[str, str], list[Detections]] = {}
        if self.text_indices:
            for transform in TEXT_TRANSFORMS:
                self.originals[OCR, transform] = self._read_text(image, transform, self.text_indices)
        barcodes = {transform: self._read_barcodes(image, transform) for transform in TEXT_TRANSFORMS}
        if any(map(any, barcodes.values())):
            self.originals |= {(BARCODES, transform): detections for transform, detections in barcodes.items()}

    def get_texts(self, index: int, judges: Collection[str] = TEXT_JUDGES) -> list[str]:
        """Return the distinct texts that `judges` read in the original of target `index`."""
        rows = [row for (judge, _), row in self.originals.items() if judge in judges]
        return _get_distinct_texts([detection for row in rows for detection in row[index]])

    def evaluate_image(self, saved: Image.Image, covered_indices: Collection[int] = ()) -> list[CellOutputs]:
        """Return the cells for the decoded file `saved`; none if no target is text or holds a barcode.

        A barcode counts even for a covered target, because the part outside the regions may still decode.
        """
        indices = range(len(self.targets))
        pending = [index for index in indices if index not in covered_indices and self.get_texts(index, [OCR])]
        cells = []
        for (judge, transform), originals in self.originals.items():
            if saved == self.image:
                detections = originals
            elif judge == OCR:
                detections = self._read_text(saved, transform, pending, SAVED_CONFIDENCE)
            else:
                detections = self._read_barcodes(saved, transform, is_original=False)
            outcomes = []
            for index in indices:
                before, after = (self._build_output(judge, index, lines[index]) for lines in (originals, detections))
                leaks = [
                    Evidence(self.labels[index], leak, judge, transform, "", after.caption) for leak in after.leaks
                ]
                outcomes.append(TargetOutcome(before, after, verdict.decide_verdict(before, after), after.signs, leaks))
            cells.append(CellOutputs(judge, transform, True, outcomes))
        return cells

    def _build_output(self, judge: str, index: int, detections: Detections) -> JudgeOutput:
        texts = _get_distinct_texts(detections)
        original_texts = self.get_texts(index, [judge])
        leaks = [text for text in original_texts if text in texts or (judge == OCR and is_text_leaked(text, texts))]
        return JudgeOutput(caption=" | ".join(texts), names_object=False, p_yes={}, paper_p_yes=None, leaks=leaks)

    def _is_filled_with_text(self, target: Target, target_attributes: TargetAttributes) -> bool:
        """Return whether the target is text under a name that no word list knows, or under none."""
        if target.name and find_coco_category(target.name):
            return False
        lines = self._read_crops(self.image, target, ORIGINAL_CONFIDENCE)
        line_boxes = [character.box for line in lines for character in line.characters]
        fraction = max(compute_coverage(line_boxes, box) for box in target.boxes) if lines else 0.0
        if not target_attributes.name:
            return fraction > 0
        return fraction >= (NAMED_TEXT_FRACTION if target.name else UNNAMED_TEXT_FRACTION)

    def _read_text(
        self, image: Image.Image, transform: str, indices: Collection[int], min_confidence: float = ORIGINAL_CONFIDENCE
    ) -> list[Detections]:
        """Return each target's lines; an empty list for a target that is not in `indices`."""
        detections: list[Detections] = [[] for _ in self.targets]
        if not indices:
            return detections
        transformed = TRANSFORMS[transform](image)
        detect = partial(ocr.detect_text, min_confidence=min_confidence, min_side=ocr.DEFAULT_MIN_SIDE)
        full_view_detections = self._detect_in_box(detect, transformed, Box(0, 0, *image.size))
        for index in indices:
            target = self.targets[index]
            detections[index] = self._clip_lines(full_view_detections, target) + self._read_crops(
                transformed, target, min_confidence
            )
        return detections

    def _read_crops(self, transformed: Image.Image, target: Target, min_confidence: float) -> Detections:
        detect = partial(ocr.detect_text, min_confidence=min_confidence, min_side=CROP_MIN_SIDE)
        crops = [get_padded_box([box], self.image.size) for box in target.boxes]
        return self._clip_lines(
            [line for crop in crops for line in self._detect_in_box(detect, transformed, crop)], target
        )

    def _clip_lines(self, lines: Detections, target: Target) -> Detections:
        """Return the lines without the characters whose centres lie outside the target's regions."""
        mask = rasterise_regions(target.regions, self.image.size)
        clipped = []
        for line in lines:
            characters = tuple(character for character in line.characters if _has_centre_in(character, mask))
            is_whole = len(characters) == len(line.characters)
            text = line.text.strip() if is_whole else "".join(character.text for character in characters)
            min_length = 1 if line.confidence >= SINGLE_CHARACTER_CONFIDENCE else 2
            if characters and len(_normalise_text(text)) >= min_length:
                clipped.append(replace(line, text=text, characters=characters))
        return clipped

    def _read_barcodes(self, image: Image.Image, transform: str, is_original: bool = True) -> list[Detections]:
        """Return each target's barcodes. In a saved file, the search includes the whole of the original's."""
        transformed = TRANSFORMS[transform](image)
        full_view_detections = self._detect_in_box(detect_barcodes, transformed, Box(0, 0, *image.size))
        detections = []
        for index, target in enumerate(self.targets):
            boxes = target.boxes
            if not is_original:
                boxes += [code.box for name in TEXT_TRANSFORMS for code in self.originals[BARCODES, name][index]]
            crops = [get_padded_box([box], image.size) for box in boxes]
            codes = full_view_detections + [
                code for crop in crops for code in self._detect_in_box(detect_barcodes, transformed, crop)
            ]
            detections.append([code for code in codes if _is_overlapping(code.box, boxes)])
        return detections

    def _detect_in_box(self, detect: Detector, transformed: Image.Image, box: Box) -> Detections:
        """Run `detect` on `box` of `transformed`, a possibly resized file. `box` is in pixels of the original."""
        scale = np.divide(transformed.size, self.image.size)
        origin, end = np.floor(box[:2] * scale), np.ceil(box[2:] * scale)

        def map_to_original(detection: DetectedText) -> DetectedText:
            polygon = tuple((x, y) for x, y in (detection.polygon + origin) / scale)
            return replace(detection, polygon=polygon, characters=tuple(map(map_to_original, detection.characters)))

        return [map_to_original(detection) for detection in detect(transformed.crop((*origin, *end)))]


def is_text_leaked(text: str, lines: Sequence[str]) -> bool:
    """Return whether `lines` hold half of `text`'s characters in order, or `MIN_FRAGMENT_LENGTH` consecutive ones."""
    expected = _normalise_text(text)
    actual = _normalise_text("".join(lines))
    fragments = (expected[start : start + MIN_FRAGMENT_LENGTH] for start in range(len(expected)))
    if any(len(fragment) == MIN_FRAGMENT_LENGTH and fragment in actual for fragment in fragments):
        return True
    return LCSseq.similarity(expected, actual) >= LEAK_THRESHOLD * len(expected)


def _normalise_text(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())


def _get_distinct_texts(detections: Detections) -> list[str]:
    """Return the texts in order, without repeats that differ only in whitespace."""
    texts: dict[str, str] = {}
    for detection in detections:
        texts.setdefault("".join(detection.text.split()), detection.text)
    return list(texts.values())


def _has_centre_in(character: DetectedText, mask: np.ndarray) -> bool:
    x, y = np.mean(character.polygon, 0).astype(int)
    return bool(mask[y : y + 1, x : x + 1].any())


def _is_overlapping(barcode_box: Box, boxes: Sequence[Box]) -> bool:
    fractions = [compute_coverage(boxes, barcode_box), *(compute_coverage([barcode_box], box) for box in boxes)]
    return max(fractions) >= BARCODE_OVERLAP
