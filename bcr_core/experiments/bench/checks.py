"""Checks: additional judges that evaluate the stored images after all methods have run.

A check affects neither a row's `verdict` nor its `seconds`. It has its own rows, so adding one regenerates no image.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torchvision.ops import box_convert

from bcr_core import transforms
from bcr_core.data.case import Case
from bcr_core.evaluation import classifier, verdict
from bcr_core.evaluation.grid import AS_SAVED, CROP, HALF, JPEG, TILED, Grid, Judge
from bcr_core.events import Cell, EventGenerator
from bcr_core.experiments.bench import scores
from bcr_core.experiments.bench.rows import BenchRow, CheckRow, deserialise_attributes
from bcr_core.images.boxes import Box, compute_coverage
from bcr_core.images.io import downscale_image, load_image
from bcr_core.images.regions import collect_regions
from bcr_core.inpainting.telea import inpaint_telea
from bcr_core.models.backends.judges import JudgeSpec, load_judge
from bcr_core.models.detectors import objects
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines.judge_selection import get_tiled_variant
from bcr_core.pipelines.result import JudgeResult
from bcr_core.targets import resolve_targets
from bcr_core.text.prompts import CAPTION_PROMPT, CAPTION_TOKENS
from bcr_core.transforms.defences import Defence

IMAGENET = "imagenet"
SHARING_CHECKS = {"jpeg": JPEG, "half": HALF, "crop": CROP}
DETECTION_THRESHOLD = 0.5  # minimum detection score, unless the detector's own threshold is lower
MIN_COVERAGE = 0.5  # fraction of a detection that must lie inside the target's boxes


class Check(ABC):
    """One additional judge. It caches its results for the last source image, so pass rows grouped by case."""

    name: str

    @abstractmethod
    def get_identity(self, row: BenchRow) -> Any:
        """Return the inputs of this check other than the image, or None if it adds no cell to `row`."""

    @abstractmethod
    def evaluate_row(self, case: Case, row: BenchRow, image_path: Path) -> EventGenerator[CheckRow]:
        """Return this check's cells for the output image of `row`, stored at `image_path`."""


@dataclass
class ModelCheck(Check):
    """A vision-language model or an endpoint, queried after each of `transform_names` or after `defence`."""

    name: str
    spec: JudgeSpec
    transform_names: tuple[str, ...] = (AS_SAVED,)
    independent: bool = False
    defence: Defence | None = None
    caption_tokens: int = CAPTION_TOKENS
    _grids: dict[tuple[str, str], Grid] = field(default_factory=dict)  # cache of the last source image

    def __post_init__(self) -> None:
        self._spec_identity = self.spec.identity

    def _get_missing_transforms(self, row: BenchRow) -> tuple[str, ...]:
        """Return the transforms for which `row.grid` has no cell of this judge."""
        if self.defence:
            return self.transform_names
        evaluated = {(cell.judge, cell.sharing) for cell in row.grid}
        return tuple(sharing for sharing in self.transform_names if (self.name, sharing) not in evaluated)

    def get_identity(self, row: BenchRow) -> Any:
        missing = self._get_missing_transforms(row)
        if not missing:
            return None
        return self.name, self._spec_identity, missing, self.defence and (self.defence.name, self.defence.identity)

    def evaluate_row(self, case: Case, row: BenchRow, image_path: Path) -> EventGenerator[CheckRow]:
        answerer = yield from load_judge(self.spec)
        judge = Judge(self.name, answerer, self._get_missing_transforms(row), self.independent)
        grid = yield from self._get_grid(case, row)
        with hardware.translate_memory_errors(self.spec.id):
            cell_outputs = grid.evaluate_image(judge, self._apply_defence(load_image(image_path)))
        check_row = CheckRow(cells=[], by_name=[])
        for outputs in cell_outputs:
            cell = replace(outputs.cell, sharing=self.defence.name) if self.defence else outputs.cell
            check_row.cells.append(cell)
            check_row.by_name.append(scores.evaluate_cell_by_name(cell, outputs.before))
            if cell.sharing == AS_SAVED:
                before = verdict.merge_outputs(outputs.before)
                check_row.as_saved = JudgeResult(
                    before=before, after=verdict.merge_outputs(outputs.after), verdict=cell.verdict
                )
        return check_row

    def _get_grid(self, case: Case, row: BenchRow) -> EventGenerator[Grid]:
        """Return the grid that `conceal` would build for `case`, with the same inpainted control."""
        key = row.image, repr(row.contents)
        if key not in self._grids:
            image, target = case.load_inputs()
            targets = yield from resolve_targets([target], image)
            inpainted = self._apply_defence(inpaint_telea(image, collect_regions(targets)))
            grid = Grid(self._apply_defence(image), deserialise_attributes(row.contents), inpainted=inpainted)
            grid.prompts[CAPTION_PROMPT] = self.caption_tokens
            self._grids = {key: grid}
        return self._grids[key]

    def _apply_defence(self, image: Image.Image) -> Image.Image:
        return self.defence.apply(image) if self.defence else image


class _ClosedVocabularyCheck(Check):
    """A judge with a fixed class list, which tests whether the target's class is in the boxes."""

    _original_detection: tuple[Any, bool] = (None, False)  # (key of the last source image, is detected)

    @abstractmethod
    def has_class(self, name: str) -> bool:
        """Return whether the judge has a class for `name`."""

    @abstractmethod
    def is_detected(self, image: Image.Image, name: str, boxes: Sequence[Box]) -> bool:
        """Return whether the judge finds `name` inside `boxes` of `image`."""

    def is_detected_in_original(self, image: Image.Image, name: str, boxes: Sequence[Box]) -> bool:
        """Return whether the judge finds `name` in the source `image`. If not, the case is excluded."""
        return self.is_detected(image, name, boxes)

    def get_identity(self, row: BenchRow) -> Any:
        return self.name if self.has_class(row.object) else None

    def evaluate_row(self, case: Case, row: BenchRow, image_path: Path) -> EventGenerator[CheckRow]:
        yield from ()
        key = row.image, row.object, row.boxes
        if self._original_detection[0] != key:
            source_image = load_image(Path(row.image))
            self._original_detection = key, self.is_detected_in_original(source_image, row.object, row.boxes)
        if not self._original_detection[1]:
            outcome = verdict.NOT_SEEN
        elif self.is_detected(load_image(image_path), row.object, row.boxes):
            outcome = verdict.VISIBLE
        else:
            outcome = verdict.HIDDEN
        cell = Cell(self.name, AS_SAVED, outcome, independent=True)
        return CheckRow(cells=[cell], by_name=[cell])


class DetectorCheck(_ClosedVocabularyCheck):
    """An object detector. A detection counts if at least `MIN_COVERAGE` of it is inside the boxes."""

    def __init__(self, name: str) -> None:
        self.name = name

    def has_class(self, name: str) -> bool:
        return objects.load_detector(self.name).has_class(name)

    @torch.no_grad()
    def is_detected(self, image: Image.Image, name: str, boxes: Sequence[Box]) -> bool:
        detector = objects.load_detector(self.name)
        confidence, relative_boxes = detector.predict_candidates(downscale_image(image, objects.MAX_SIDE), [name])
        detected = relative_boxes[0][confidence[0] >= min(DETECTION_THRESHOLD, detector.min_score)].float().cpu()
        corners = box_convert(detected, "cxcywh", "xyxy").clamp(0, 1) * torch.tensor(image.size * 2)
        return any(compute_coverage(boxes, Box(*box)) >= MIN_COVERAGE for box in corners.round().int().tolist())


class ClassifierCheck(_ClosedVocabularyCheck):
    """An ImageNet classifier on a crop of each box. The class must be top-1 before, and outside the top 5 after.

    With a single threshold, a drop from rank 5 to rank 6 would count as hidden.
    """

    name = IMAGENET

    def has_class(self, name: str) -> bool:
        return bool(classifier.get_class_indices(name))

    def is_detected(self, image: Image.Image, name: str, boxes: Sequence[Box]) -> bool:
        return any(classifier.is_in_top_classes(crop, name, top=5) for crop in _crop_boxes(image, boxes))

    def is_detected_in_original(self, image: Image.Image, name: str, boxes: Sequence[Box]) -> bool:
        return any(classifier.is_in_top_classes(crop, name, top=1) for crop in _crop_boxes(image, boxes))


def _crop_boxes(image: Image.Image, boxes: Sequence[Box]) -> list[Image.Image]:
    return [image.crop(transforms.get_padded_box([box], image.size)) for box in boxes]


def build_checks(
    spec: ModelSpec,
    check_names: Collection[str],
    judges: Sequence[JudgeSpec],
    detector: str,
    defences: Sequence[Defence],
    caption_tokens: int,
) -> list[Check]:
    """Return the checks of a run, ordered so that each model loads once. `check_names` is a subset of `CHECKS`."""
    transform_names = tuple(sharing for name, sharing in SHARING_CHECKS.items() if name in check_names)
    build_model_check = partial(ModelCheck, caption_tokens=caption_tokens)
    checks: list[Check] = [build_model_check(spec.id, spec, transform_names)]
    checks += [build_model_check(spec.id, spec, defence=defence) for defence in defences]
    if "tiling" in check_names and (tiled_spec := get_tiled_variant(spec)):
        checks.append(build_model_check(spec.id, tiled_spec, (TILED,)))
    for judge in {judge.id: judge for judge in judges}.values():
        checks.append(build_model_check(judge.id, judge, independent=getattr(judge, "repo", None) != spec.repo))
    if "detector" in check_names:
        checks.append(DetectorCheck(detector))
    if IMAGENET in check_names:
        checks.append(ClassifierCheck())
    return checks
