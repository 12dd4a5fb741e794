"""Load or sample cases from a JSON Lines file, a COCO instances file or a directory of VOC files."""

import difflib
import os
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bcr_core.data import coco, jsonl, voc
from bcr_core.data.annotations import AnnotatedImage, Instance, SkippedInput
from bcr_core.data.case import Case
from bcr_core.data.paths import normalize_name
from bcr_core.errors import InputError

OVER_LIMIT_REASON = "past the limit"
OTHER_CATEGORY = "other category"
MIN_TYPO_SIMILARITY = 0.7  # difflib ratio at which a missing file name may be a misspelling of another


@dataclass(frozen=True)
class CaseSource:
    """The location of a case list, and options for reading it."""

    path: Path
    images: Path | None = None  # image directory; None selects the format's default
    masks: bool = False  # whether to use COCO segmentations instead of boxes
    is_result: Callable[[Path], bool] = lambda path: False  # True for files that the image search must exclude


@dataclass(frozen=True)
class SamplingRules:
    """Sampling parameters for an annotated data set. JSON Lines are used in file order."""

    seed: int = 0
    limit: int | None = None
    categories: tuple[str, ...] = ()
    max_instances: int = 3
    min_area: float = 0.02  # total box area, as a fraction of the image
    max_area: float = 0.9

    def __post_init__(self) -> None:
        if (self.limit is not None and self.limit < 1) or self.max_instances < 1:
            raise InputError("--limit and --max-instances must be 1 or more.")
        if not 0 <= self.min_area < self.max_area:
            raise InputError(f"--min-area is {self.min_area}; use a fraction of the image from 0 to {self.max_area}.")


@dataclass
class CaseList:
    """Cases, with the source's skipped and excluded entries."""

    source: CaseSource
    cases: list[Case]
    skips: list[SkippedInput]
    images: list[Path]  # every image path in the source, including unused and missing ones
    excluded: Counter[str] = field(default_factory=Counter)  # reason -> image count


def load_cases(source: CaseSource) -> CaseList:
    """Return a case for each line or annotated object. Every returned `SkippedInput` has an `image`.

    Raise `InputError` for an entry whose image is unknown: it could mark any image, so none could be called hidden.
    """
    case_list, annotated = _read_source(source)
    for skip in case_list.skips:
        if skip.image is None:
            raise InputError(f"{source.path}, {skip} The entry could belong to any photo, so none was processed.")
    if not annotated:
        _check_misspelled_images(case_list)
    for image in annotated:
        for name, instances in image.objects.items():
            case_list.cases += [
                _build_case(f"{image.location}, {name}", image, name, [instance]) for instance in instances
            ]
        if not image.objects:
            case_list.excluded["no annotation"] += 1
    return _require_cases(case_list)


def sample_cases(source: CaseSource, rules: SamplingRules) -> CaseList:
    """Return the lines in order, or one sampled case per annotated image, filtered by `rules`."""
    case_list, annotated = _read_source(source)
    listed_cases = case_list.cases
    case_list.cases = []
    _select_in_order(listed_cases, rules, case_list)
    _sample_images(annotated, rules, case_list)
    return _require_cases(case_list)


def _read_source(source: CaseSource) -> tuple[CaseList, list[AnnotatedImage]]:
    """Return the cases of a JSON Lines source, or the annotated images of a COCO or VOC source."""
    path = source.path
    if not path.exists():
        raise InputError(f"{path} does not exist; pass a JSON Lines file, a COCO file or a directory of VOC files.")
    document = None if path.is_dir() else coco.parse_json_file(path, source.masks)
    cases: list[Case] = []
    annotated: list[AnnotatedImage] = []
    if isinstance(document, dict) and "annotations" in document:
        annotated, skips = coco.read_annotations(document, path, source.images)
    elif source.masks:
        raise InputError(f'--masks uses COCO segmentations, and {path} is not a COCO file; set "mask" in each case.')
    elif path.is_dir():
        annotated, skips = voc.read_annotations(path, source.images, source.is_result)
    else:
        cases, skips = jsonl.parse_cases(coco.read_json_text(path), path.parent, source.images or path.parent)
    image_paths = [case.image for case in cases]
    image_paths += [image.path for image in annotated]
    image_paths += [skip.image for skip in skips if skip.image]
    return CaseList(source, cases, skips, image_paths), annotated


def _check_misspelled_images(case_list: CaseList) -> None:
    """Raise `InputError` if a missing image's name resembles that of an existing image in the list."""
    stems = {normalize_name(path.stem): path for path in case_list.images if os.path.isfile(path)}
    entries = [(case.location, case.image) for case in case_list.cases] + [
        (skip.location, skip.image) for skip in case_list.skips
    ]
    for location, path in entries:
        if path is None or os.path.isfile(path):
            continue
        if matches := difflib.get_close_matches(normalize_name(path.stem), stems, 1, MIN_TYPO_SIMILARITY):
            raise InputError(
                f"{case_list.source.path}, {location}: {path} does not exist, and may mean {stems[matches[0]]}; "
                "correct or remove the entry. No photo was processed."
            )


def _require_cases(case_list: CaseList) -> CaseList:
    if case_list.cases:
        return case_list
    exclusions = ", ".join(f"{count} left out: {reason}" for reason, count in case_list.excluded.items())
    cause = str(case_list.skips[0]).rstrip(".") if case_list.skips else exclusions or "it lists none"
    raise InputError(f"{case_list.source.path} has no usable case ({cause}); see docs/inputs.md for the formats.")


def _build_case(location: str, image: AnnotatedImage, name: str, instances: Sequence[Instance]) -> Case:
    boxes = [("box", instance.box) for instance in instances if not instance.segmentation]
    masks = [("mask", instance) for instance in instances if instance.segmentation]
    return Case(location, image.path, name, (*boxes, *masks), image.size)


def _select_in_order(cases: list[Case], rules: SamplingRules, sample: CaseList) -> None:
    for case in cases:
        if rules.categories and case.object not in rules.categories:
            sample.excluded[OTHER_CATEGORY] += 1
        elif len(sample.cases) == rules.limit:
            sample.excluded[OVER_LIMIT_REASON] += 1
        else:
            sample.cases.append(case)


def _sample_images(images: list[AnnotatedImage], rules: SamplingRules, sample: CaseList) -> None:
    """Add one case per image. Its RNG depends only on the seed and file name, so a larger limit only adds cases."""
    generators = [(random.Random(f"{rules.seed} {image.path.name}"), image) for image in images]
    for generator, image in sorted(generators, key=lambda pair: pair[0].random()):
        reasons = {name: _get_exclusion_reason(image, name, rules) for name in sorted(image.objects)}
        eligible = [name for name, reason in reasons.items() if not reason]
        if not eligible:
            sample.excluded[min(reasons.values(), default="no annotation")] += 1
        elif len(sample.cases) == rules.limit:
            sample.excluded[OVER_LIMIT_REASON] += 1
        elif not image.path.is_file():
            sample.excluded["photo not found (see --images)"] += 1
        else:
            name = generator.choice(eligible)
            sample.cases.append(_build_case(image.location, image, name, image.objects[name]))


def _get_exclusion_reason(image: AnnotatedImage, name: str, rules: SamplingRules) -> str:
    """Return why category `name` of `image` cannot be sampled, or "" if it can."""
    boxes = [instance.box for instance in image.objects[name]]
    area = sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes)
    area_fraction = area / (image.size[0] * image.size[1])
    if rules.categories and name not in rules.categories:
        return OTHER_CATEGORY
    if name in image.crowds:
        return "crowd"
    if len(boxes) > rules.max_instances:
        return "many instances"
    if not rules.min_area <= area_fraction <= rules.max_area:
        return "area out of range"
    return ""
