"""Validation of form values into tasks, for both the page and the API."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, Field

from bcr_core.errors import InputError
from bcr_core.images.boxes import Box, Size, compute_coverage, parse_box
from bcr_core.images.regions import Mask, Region, Target
from bcr_core.methods.ghost.settings import parse_ghost_settings
from bcr_core.methods.registry import METHODS, find_method
from bcr_core.methods.settings import (
    DEFAULT_EPS,
    DEFAULT_REACH,
    MethodOptions,
    Settings,
    parse_integer,
    parse_method,
    parse_reach,
    parse_settings,
)
from bcr_core.models.detectors.finder import check_findable
from bcr_core.models.detectors.names import parse_detector
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.models.model_cache import get_adapter_class
from bcr_core.pipelines.actions import COVER_METHOD
from bcr_core.targets import Mark, parse_search_name, parse_single_name, parse_targets
from bcr_core.text.lists import split_names
from bcr_core.text.names import parse_name
from bcr_core.text.prompts import parse_prompts

from ..hosting.settings import HostingSettings
from ..queue.tasks import COVER_SETTINGS, CompareTask, GhostTask
from .messages import DrawnRegion, DrawnTarget, NormalizedBox

DEFAULT_METHODS = ("bcr-plus", "vip", "bcr")
RUN_ORDER = ("bcr-plus", "mask", "blur", "inpaint", "none", "vip", "bcr", "prm")  # slow methods last
MAX_COVERED_REGIONS = 500

RawValue = str | float | None


class ConcealForm(BaseModel):
    """The raw values of the Conceal form. An empty field takes its default."""

    model: str = ""
    reach: str = DEFAULT_REACH
    layers: RawValue = ""
    eps: RawValue = DEFAULT_EPS
    methods: list[str] = Field(default_factory=lambda: list(DEFAULT_METHODS))
    steps: RawValue = ""
    seed: RawValue = ""
    whole_image: bool = False
    weights: str = ""
    judges: list[str] = []
    prompts: str | list[str] = ""  # one per line
    cover: bool = False
    detector: str = ""

    def get_model(self, hosting: HostingSettings) -> ModelSpec:
        """Return the selected model, or the default if `model` is empty."""
        return hosting.get_model(self.model) if self.model else hosting.default_model

    def get_detector(self) -> str | None:
        """Return the selected object detector, or None for the default."""
        return parse_detector(self.detector or None)

    def parse_search(self, raw_name: str) -> str:
        """Return the normalised name to find; raise `InputError` if the selected detector cannot find it."""
        if not raw_name.strip():
            raise InputError("There is no name to find; type one, such as face, text, code or dog.")
        if len(split_names(raw_name)) > 1:
            raise InputError(f"“{raw_name.strip()}” names several things; find each separately.")
        name = parse_search_name(raw_name)
        detector = self.get_detector()
        try:
            check_findable(name, detector)
        except InputError as error:
            raise InputError(
                f"The detector detr knows only COCO’s 80 categories and cannot find “{name}”; set the detector to "
                "owlv2 or grounding-dino, which take any name, or find “text” for plates, badges and signs."
            ) from error
        return name

    def build_settings(self, hosting: HostingSettings, method: str) -> Settings:
        """Return the settings for `method`. Only a default step count is capped at `hosting.max_steps`."""
        default_steps = find_method(method, parse_reach(self.reach)).steps
        steps = _parse_steps(self.steps, hosting) or min(default_steps, hosting.max_steps) or None
        options = MethodOptions(
            eps=str(self.eps),
            layers=str(self.layers) if self.layers else None,
            steps=steps,
            seed=_parse_number(self.seed) or 0,
            whole_image=self.whole_image,
            weights=self.weights.replace(",", " ").split(),
            reach=self.reach,
        )
        return parse_settings(self.get_model(hosting), method, options)

    def build_task(self, hosting: HostingSettings, targets: tuple[Target, ...], size: Size) -> CompareTask:
        """Return the comparison task for `targets` on an image of `size`."""
        spec = self.get_model(hosting)
        perturbed_targets = [target for target in targets if target.action == "perturb"]
        if not perturbed_targets:
            return CompareTask(spec, targets, (COVER_SETTINGS,), detector=self.get_detector())
        visible_box = get_adapter_class(spec).get_visible_box(size)
        if not all(compute_coverage(target.boxes, visible_box) for target in perturbed_targets):
            raise InputError(f"{spec.id} never sees the shaded margin; move the box, or pick another model.")
        methods = sort_by_run_order([parse_method(method) for method in self.methods])
        if not methods:
            raise InputError("No method is selected; select at least one under Methods and more.")
        return CompareTask(
            model=spec,
            targets=targets,
            runs=tuple(self.build_settings(hosting, method) for method in methods),
            judges=tuple(hosting.get_model(judge) for judge in dict.fromkeys(self.judges) if judge != spec.id),
            prompts=self._parse_prompts(),
            cover=self.cover,
            detector=self.get_detector(),
            shortened=not _parse_number(self.steps),
        )

    def _parse_prompts(self) -> tuple[str, ...]:
        lines = self.prompts.splitlines() if isinstance(self.prompts, str) else self.prompts
        return tuple(parse_prompts([line for line in lines if line.strip()]))


class GhostForm(BaseModel):
    """The raw values of the GHOST form. An empty field takes its default."""

    name: str = ""
    model: str = ""
    method: str = ""
    steps: RawValue = ""
    seed: RawValue = ""
    tau: RawValue = ""
    attempts: RawValue = ""
    source: str = ""  # image source for fitting a mapper

    def get_model(self, hosting: HostingSettings) -> ModelSpec:
        """Return the selected model, or the default if `model` is empty."""
        return hosting.get_model(self.model) if self.model else hosting.default_model

    def build_task(self, hosting: HostingSettings) -> GhostTask:
        """Return the GHOST task. Only a default step count is capped at `hosting.max_steps`."""
        spec = self.get_model(hosting)
        numbers = {name: _parse_number(getattr(self, name)) for name in ("seed", "tau", "attempts")}
        numbers["steps"] = _parse_steps(self.steps, hosting)
        options: dict[str, Any] = {name: number for name, number in numbers.items() if number is not None}
        if isinstance(options.get("tau"), str):
            raise InputError(f"τ is {self.tau!r}; expected a probability between 0 and 1.")
        settings = parse_ghost_settings(spec, self.method or None, **options)
        if "steps" not in options and settings.steps > hosting.max_steps:
            settings = parse_ghost_settings(spec, settings.method, **options, steps=hosting.max_steps)
        return GhostTask(spec, parse_name(self.name), settings)


def sort_by_run_order(methods: Sequence[str]) -> list[str]:
    """Return the unique `methods` in execution order."""
    return sorted(set(methods), key=[COVER_METHOD, *RUN_ORDER, *METHODS].index)


def parse_drawn_targets(
    drawn_targets: Sequence[DrawnTarget], masks: Mapping[str, Mask], size: Size
) -> tuple[Target, ...]:
    """Return the editor's targets in pixels of `size`, the perturbed ones first. `masks` has the completed masks."""
    marks: list[Mark] = []
    covered_targets = []
    for target in drawn_targets:
        name = target.name.strip()
        if name and not target.regions and name != target.searched_name:
            raise InputError(f"There is no box for “{name}” yet: drag one around it, click it, or click Find.")
        if name and len(split_names(name)) > 1:
            raise InputError(f"“{name}” names several objects; give each its own row with Add a target.")
        regions = tuple(_parse_region(region, masks, size) for region in target.regions)
        if regions and target.action == "cover":
            covered_targets.append(Target(parse_single_name(name or None), regions, "cover", target.cover_style))
        elif regions:
            marks += [("mask" if isinstance(region, Mask) else "box", region) for region in regions]
            marks.append(("object", name or None))
    if sum(len(target.regions) for target in covered_targets) > MAX_COVERED_REGIONS:
        raise InputError(f"More than {MAX_COVERED_REGIONS} regions are to be covered; draw larger boxes instead.")
    if marks or covered_targets:
        return (*(validate_targets(tuple(marks), size) if marks else ()), *covered_targets)
    if searched_names := [f"“{target.name}”" for target in drawn_targets if target.name]:
        raise InputError(f"No {' and no '.join(searched_names)} was found; if the search missed one, drag a box.")
    raise InputError("There is no box yet: drag one, click the object, or type its name and click Find.")


def _parse_region(region: DrawnRegion, masks: Mapping[str, Mask], size: Size) -> Region:
    if region.box:
        return parse_box(_denormalize_box(region.box, size), size)
    if region.mask is None or region.mask not in masks:
        raise InputError("The clicked object is still being segmented.")
    return masks[region.mask]


@lru_cache(maxsize=256)  # called on every poll
def validate_targets(marks: tuple[Mark, ...], size: Size) -> tuple[Target, ...]:
    """Return the validated targets for `marks` (boxes, masks, names and options) on an image of `size`."""
    return tuple(
        Target(target.name, tuple(target.regions), target.action, target.cover_style)
        for target in parse_targets(marks, size)
    )


def normalize_box(box: Sequence[float], size: Size) -> list[float]:
    """Return the pixel `box` as fractions of `size`."""
    return [coordinate / side for coordinate, side in zip(box, size * 2, strict=True)]


def _denormalize_box(normalized_box: NormalizedBox, size: Size) -> Box:
    return Box(*(round(fraction * side) for fraction, side in zip(normalized_box, size * 2, strict=True)))


def _parse_steps(raw_value: RawValue, hosting: HostingSettings) -> int | None:
    """Return the step count, from 1 to `hosting.max_steps`; None if `raw_value` is empty."""
    steps = _parse_number(raw_value)
    return None if steps is None else parse_integer(steps, "The number of steps", 1, hosting.max_steps)


def _parse_number(raw_value: RawValue) -> Any:
    """Parse `raw_value`: None if it is empty, and unchanged if not numeric, so that the core reports the error."""
    if raw_value is None or not str(raw_value).strip():
        return None
    try:
        number = float(str(raw_value).replace(",", "."))
    except ValueError:
        return raw_value
    return int(number) if number.is_integer() else number
