"""The grid of judges by transforms, evaluated on a saved file."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from PIL import Image

from bcr_core import transforms
from bcr_core.evaluation import verdict
from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.control import Control
from bcr_core.evaluation.evidence import Evidence, Sign, find_signs
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import Cell
from bcr_core.models.answerer import Answerer
from bcr_core.text.prompts import USER_TOKENS

# The labels of the transforms, which results store as `sharing`.
AS_SAVED = "as saved"
JPEG = "JPEG 75"
HALF = "half size"
CROP = "crop"  # one crop around each target
TILED = "stock tiling"  # the file as saved, to a judge whose processor splits it into tiles
UPLOADS = {"1080 px JPEG": 1080, "2048 px JPEG": 2048}  # label -> the longest side to which a site downscales

TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    AS_SAVED: lambda image: image,
    TILED: lambda image: image,
    JPEG: lambda image: transforms.apply_jpeg(image, 75),
    HALF: lambda image: transforms.apply_resize(image, 0.5),
    **{label: partial(transforms.apply_upload, side=side) for label, side in UPLOADS.items()},
}


def get_default_transforms(image: Image.Image) -> tuple[str, ...]:
    """Return the transforms that wide reach applies to `image`, except `TILED`."""
    uploads = [label for label, side in UPLOADS.items() if max(image.size) > side]
    return AS_SAVED, JPEG, HALF, CROP, *uploads


@dataclass(frozen=True)
class Judge:
    """A row of the grid, or a part of one."""

    name: str
    answerer: Answerer
    transforms: tuple[str, ...] = (AS_SAVED,)
    independent: bool = False  # held out from the optimisation


@dataclass
class TargetOutcome:
    """One cell's outputs and verdict for one target."""

    before: JudgeOutput
    after: JudgeOutput
    verdict: str
    signs: list[str] = field(default_factory=list)  # those of `after.signs` that are not inferred
    evidence: list[Evidence] = field(default_factory=list)  # the leaks
    inferred: list[Evidence] = field(default_factory=list)


@dataclass
class CellOutputs:
    """One judge and one transform, with an outcome for each target."""

    judge: str
    sharing: str
    independent: bool
    outcomes: list[TargetOutcome]

    @property
    def before(self) -> list[JudgeOutput]:
        return [outcome.before for outcome in self.outcomes]

    @property
    def after(self) -> list[JudgeOutput]:
        return [outcome.after for outcome in self.outcomes]

    @property
    def verdicts(self) -> list[str]:
        return [outcome.verdict for outcome in self.outcomes]

    @property
    def cell(self) -> Cell:
        """The worst verdict and all remaining signs of the targets that are not `NOT_SEEN`."""
        seen = [outcome for outcome in self.outcomes if outcome.verdict != verdict.NOT_SEEN]
        signs = dict.fromkeys(sign for outcome in seen for sign in outcome.signs)
        worst = verdict.get_worst_verdict([outcome.verdict for outcome in seen] or [verdict.NOT_SEEN])
        return Cell(self.judge, self.sharing, worst, tuple(signs), self.independent)


class Grid:
    """Evaluates any number of files of one image. Responses to the original and the control are computed once."""

    def __init__(
        self,
        image: Image.Image,
        attributes: Sequence[TargetAttributes],
        user_prompts: Sequence[str] = (),
        inpainted: Image.Image | None = None,
    ) -> None:
        """`inpainted` is the control: `image` with the regions removed. Without it, every sign is a leak."""
        self.source_image = image
        self.control_image = inpainted
        self.attributes = attributes
        self.prompts = dict.fromkeys(user_prompts, USER_TOKENS)  # prompt -> token limit
        for target in attributes:
            self.prompts |= verdict.get_open_prompts(target)
        self.questions = [question for target in attributes for question in verdict.get_questions(target)]
        # By answerer id and transform. `CROP` has a view for each target; the others have one view.
        self.originals: dict[tuple[str, str], list[ResponseCache]] = {}
        self.original_seconds: dict[tuple[str, str], float] = {}
        self.controls: dict[tuple[str, str, int], ResponseCache] = {}  # also by view index; encoded on demand

    def evaluate_original(self, judge: Judge) -> dict[str, list[JudgeOutput]]:
        """Return each target's output for the original, by transform."""
        start_time = time.perf_counter()
        keys = [(judge.answerer.id, transform) for transform in judge.transforms]
        new_keys = [key for key in keys if key not in self.original_seconds]
        for key in new_keys:
            if key not in self.originals:
                views = self._build_views(self.source_image, key[1])
                self.originals[key] = [ResponseCache(judge.answerer.encode_image(view)) for view in views]
        caches = [responses for key in new_keys for responses in self.originals[key]]
        query_model(judge.answerer, caches, self.prompts, self.questions)
        for key in new_keys:
            self.original_seconds[key] = (time.perf_counter() - start_time) / len(new_keys)
        return {
            key[1]: [
                verdict.build_judge_output(self.originals[key][_get_view_index(key[1], index)], target, self.prompts)
                for index, target in enumerate(self.attributes)
            ]
            for key in keys
        }

    def get_cached_seconds(self, judges: Sequence[Judge]) -> float:
        """Return the time already spent on the responses of `judges` to the original."""
        keys = {(judge.answerer.id, transform) for judge in judges for transform in judge.transforms}
        return sum(self.original_seconds.get(key, 0.0) for key in keys)

    def evaluate_image(
        self, judge: Judge, saved: Image.Image, covered_indices: Collection[int] = ()
    ) -> list[CellOutputs]:
        """Return one judge's cells for the decoded file `saved`, in which the targets `covered_indices` are covered."""
        answerer = judge.answerer
        self.evaluate_original(judge)
        caches = {transform: self.originals[answerer.id, transform] for transform in judge.transforms}
        if saved != self.source_image:
            for transform, originals in caches.items():
                pairs = zip(self._build_views(saved, transform), originals, strict=True)
                caches[transform] = [ResponseCache(answerer.encode_image(view, like.image)) for view, like in pairs]
        query_model(answerer, [cache for views in caches.values() for cache in views], self.prompts, self.questions)
        cells = []
        for transform, views in caches.items():
            outcomes = [
                self._evaluate_target(judge, transform, index, views, index in covered_indices)
                for index in range(len(self.attributes))
            ]
            cells.append(CellOutputs(judge.name, transform, judge.independent, outcomes))
        return cells

    def _evaluate_target(
        self, judge: Judge, transform: str, index: int, views: Sequence[ResponseCache], is_covered: bool
    ) -> TargetOutcome:
        target, view_index = self.attributes[index], _get_view_index(transform, index)
        caches = self.originals[judge.answerer.id, transform][view_index], views[view_index]
        before, after = (verdict.build_judge_output(responses, target, self.prompts) for responses in caches)
        original_signs, signs = (find_signs(responses, target, self.prompts) for responses in caches)
        get_control = partial(self._get_control, judge.answerer, transform, view_index)
        control = Control(judge.answerer, get_control, target, self.prompts)
        has_control = self.control_image is not None and not is_covered

        # The name of a target with other instances is reported as `ELSEWHERE`, not as inferred.
        own_signs = [sign for sign in signs if sign.kind != "name" or not target.has_others]
        inferable = [sign for sign in own_signs if sign.is_inferable and has_control]
        # A transformed view that fails anyway is not worth encoding a control for, so its other signs are not reported.
        is_failed = any(not sign.is_inferable for sign in own_signs)
        compared, skipped = ([], inferable) if is_failed and transform != AS_SAVED else (inferable, [])
        inferred = signs if is_covered else control.filter_explained(compared)
        leaks = [sign for sign in signs if sign not in inferred]
        inferred_keys = {sign.key for sign in inferred} - {sign.key for sign in leaks}
        is_informative = True
        if has_control and not leaks and not target.has_others:
            is_informative = control.has_informative_sign(original_signs, bool(inferred))

        def build_evidence(sign: Sign) -> Evidence:
            is_compared_yes = sign in compared and sign.p_yes is not None
            control_p_yes = get_control().get_p_yes(sign.prompt) if is_compared_yes else None
            p_yes = (p and round(p, 4) for p in (sign.p_yes, control_p_yes))
            reveals = target.label if sign.kind == "name" else sign.key
            return Evidence(target.label, reveals, judge.name, transform, sign.prompt, sign.answer, *p_yes)

        return TargetOutcome(
            before,
            after,
            verdict.decide_verdict(before, after, target.has_others, inferred_keys, is_informative),
            signs=[key for key in after.signs if key not in inferred_keys],
            evidence=[build_evidence(sign) for sign in leaks if sign not in skipped],
            inferred=[build_evidence(sign) for sign in inferred],
        )

    def _get_control(self, answerer: Answerer, transform: str, view_index: int) -> ResponseCache:
        assert self.control_image is not None
        key = answerer.id, transform, view_index
        if key not in self.controls:
            view = self._build_views(self.control_image, transform)[view_index]
            original = self.originals[answerer.id, transform][view_index]
            self.controls[key] = ResponseCache(answerer.encode_image(view, original.image))
        return self.controls[key]

    def _build_views(self, image: Image.Image, transform: str) -> list[Image.Image]:
        if transform == CROP:
            return [image.crop(transforms.get_padded_box(target.boxes, image.size)) for target in self.attributes]
        return [TRANSFORMS[transform](image)]


def _get_view_index(transform: str, target_index: int) -> int:
    return target_index if transform == CROP else 0
