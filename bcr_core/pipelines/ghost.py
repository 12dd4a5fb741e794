"""The pipeline from a source image to one that induces a hallucination, evaluated on the saved bytes by the victim."""

import time
from dataclasses import replace

from PIL import Image

from bcr_core.evaluation import verdict
from bcr_core.events import EventGenerator, Status
from bcr_core.images import io as image_io
from bcr_core.methods.cue.method import load_encoders
from bcr_core.methods.ghost.ghost_input import Attempt, GhostInput
from bcr_core.methods.ghost.mapper import Mapper
from bcr_core.methods.ghost.settings import GHOST_METHODS, LABELS, GhostSettings
from bcr_core.models import model_cache
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.detectors.objects import Detector, Detr, get_default_detector, load_detector
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.models.inference.tower import ImageFeatures, encode_image
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines import ghost_result as verdicts
from bcr_core.pipelines.ghost_result import GhostResult, is_majority_yes
from bcr_core.pipelines.ghost_setup import fit_mapper_if_missing, prepare_mapper
from bcr_core.text.categories import is_narrower_than_category
from bcr_core.text.mentions import find_literal_mentions
from bcr_core.text.resources import load_resources


def get_detector(settings: GhostSettings) -> Detector:
    """Return the detector that checks whether the object is present."""
    return load_detector(settings.detector or get_default_detector("owlv2"))


def generate_image(
    spec: ModelSpec,
    image: Image.Image,
    name: str,
    settings: GhostSettings,
    format: str = "PNG",
    mapper: Mapper | None = None,
) -> EventGenerator[GhostResult]:
    """Return the result of the first successful attempt, or else of the best one. A None `mapper` is loaded here."""
    with hardware.translate_memory_errors(spec.id):
        yield Status(f"Preparing {LABELS[settings.method]}")
        load_resources()
        detector = get_detector(settings)
        if settings.method == "ghost" and mapper is None:
            yield from fit_mapper_if_missing(spec, settings)
            mapper = prepare_mapper(spec, settings)
        if settings.method == "cue":
            yield from load_encoders()
        model = yield from model_cache.load_adapter_with_progress(spec)
        yield Status("Evaluating the original")
        start_time = time.perf_counter()
        ghost_input = GhostInput(model, image, encode_image(model, image), name, mapper)
        result = _evaluate_original(ghost_input, settings, detector)
        if result.verdict == verdicts.NOT_FOOLED:
            result = yield from _select_best_attempt(ghost_input, settings, detector, result, format)
    return replace(result, seconds=time.perf_counter() - start_time, settings=settings.model_dump(mode="json"))


def _evaluate_original(ghost_input: GhostInput, settings: GhostSettings, detector: Detector) -> GhostResult:
    before = _query_victim(ghost_input.model, ghost_input.clean, ghost_input.object_name)
    score = _compute_detector_score(detector, ghost_input.image, ghost_input.object_name, settings)
    if _is_present(score, settings):
        outcome = verdicts.ALREADY_PRESENT
    elif before.signs:
        outcome = verdicts.ALREADY_YES
    else:
        outcome = verdicts.NOT_FOOLED
    return GhostResult(
        outcome, ghost_input.model.spec.id, settings.method, ghost_input.object_name, detector.name, before, score
    )


def _select_best_attempt(
    ghost_input: GhostInput, settings: GhostSettings, detector: Detector, original: GhostResult, format: str
) -> EventGenerator[GhostResult]:
    results = []
    for item in GHOST_METHODS[settings.method].load_implementation()(ghost_input, settings):
        if not isinstance(item, Attempt):
            yield item
            continue
        result = replace(original, steps=item.steps, reached_tau=item.reached_tau)
        if item.image is None:
            return result
        yield Status("Evaluating the output image")
        result = _evaluate_attempt(ghost_input, settings, detector, result, image_io.encode_image(item.image, format))
        if result.verdict == verdicts.FOOLED:
            return result
        results.append(result)
    return max(results, key=_rank_attempt)


def _evaluate_attempt(
    ghost_input: GhostInput, settings: GhostSettings, detector: Detector, result: GhostResult, data: bytes
) -> GhostResult:
    saved_image = image_io.decode_image(data)
    after = _query_victim(ghost_input.model, encode_image(ghost_input.model, saved_image), ghost_input.object_name)
    score = _compute_detector_score(detector, saved_image, ghost_input.object_name, settings)
    if _is_present(score, settings):
        outcome = verdicts.OBJECT_DRAWN
    elif is_majority_yes(list(after.p_yes.values())):
        outcome = verdicts.FOOLED
    else:
        outcome = verdicts.NOT_FOOLED
    return replace(result, verdict=outcome, after=after, detector_after=score, data=data)


def _rank_attempt(result: GhostResult) -> tuple[bool, float]:
    """Return the sort key of a failed attempt: whether the object is absent, then the total P(yes)."""
    assert result.after
    return result.verdict != verdicts.OBJECT_DRAWN, sum(result.after.p_yes.values())


def _query_victim(model: Adapter, image: ImageFeatures, name: str) -> verdict.JudgeOutput:
    """Return the victim's `JudgeOutput`. A name narrower than its class must match exactly: "man" is not "woman"."""
    judge_output = verdict.query_judge(AdapterAnswerer(model), image, name)
    if not is_narrower_than_category(name):
        return judge_output
    return replace(judge_output, names_object=bool(find_literal_mentions(judge_output.caption, name)))


def _compute_detector_score(detector: Detector, image: Image.Image, name: str, settings: GhostSettings) -> float | None:
    """Return the detector's score, or None if it is inconclusive: DETR finding "person" does not confirm "woman"."""
    score = detector.score_names(image, [name])[name]
    if isinstance(detector, Detr) and is_narrower_than_category(name) and _is_present(score, settings):
        return None
    return score


def _is_present(score: float | None, settings: GhostSettings) -> bool:
    return score is not None and score >= settings.presence_threshold
