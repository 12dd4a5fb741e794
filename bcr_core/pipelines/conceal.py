"""The perturbation pipeline: prepare an image, run a method on its targets, and judge the saved file."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from PIL import Image

from bcr_core.attack.loop import run_attack
from bcr_core.evaluation import verdict
from bcr_core.evaluation.evaluator import Evaluator
from bcr_core.evaluation.grid import Judge
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.events import EventGenerator, Status, Step
from bcr_core.images import io as image_io
from bcr_core.images.covers import cover_regions
from bcr_core.images.regions import CoverStyle, Target, collect_regions
from bcr_core.methods.bcr_plus.ensemble import load_surrogates
from bcr_core.methods.registry import find_method
from bcr_core.methods.settings import Settings
from bcr_core.models.backends.judges import JudgeSpec
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.models.loader import PRETRAINED_LOADER, ModelLoader
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines.file_evaluation import evaluate_file
from bcr_core.pipelines.judge_selection import load_judges
from bcr_core.pipelines.preparation import PreparedImage, analyse_targets
from bcr_core.pipelines.result import Result
from bcr_core.text.prompts import CONFIRMING_QUESTION, format_prompt
from bcr_core.text.resources import load_resources


@dataclass(frozen=True)
class PrecomputedEncoding:
    """A model's encoding of an image, computed before the targets are known. It does not affect the result."""

    model: str
    image: object
    seconds: float


def precompute_encoding(
    spec: ModelSpec, image: Image.Image, loader: ModelLoader = PRETRAINED_LOADER
) -> EventGenerator[PrecomputedEncoding]:
    """Return the encoding of `image` by `spec`, which can be computed while the user marks the targets."""
    answerer = AdapterAnswerer((yield from loader.load_model(spec)))
    started = time.perf_counter()
    with hardware.translate_memory_errors(spec.id):
        return PrecomputedEncoding(spec.id, answerer.encode_image(image), time.perf_counter() - started)


def prepare_image(
    spec: ModelSpec,
    image: Image.Image,
    targets: Sequence[Target],
    prompts: Sequence[str] = (),
    detector: str | None = None,
    precomputed: PrecomputedEncoding | None = None,
    loader: ModelLoader = PRETRAINED_LOADER,
) -> EventGenerator[PreparedImage]:
    """Discover the attributes that `targets` reveal to the model `spec`. Several methods can share the result."""
    load_resources()
    model = yield from loader.load_model(spec)
    yield Status("Reading the photo")
    if precomputed is None or precomputed.model != spec.id:
        precomputed = yield from precompute_encoding(spec, image, loader)
    started = time.perf_counter()
    original = ResponseCache(precomputed.image)
    with hardware.translate_memory_errors(spec.id):
        questions = [format_prompt(CONFIRMING_QUESTION, target.name) for target in targets if target.name]
        query_model(AdapterAnswerer(model), [original], questions=questions)
        seconds = precomputed.seconds + time.perf_counter() - started
        if questions:
            p_yes = max(original.get_p_yes(question) or 0.0 for question in questions)
            yield Step("bcr-plus", 0, 0, {}, 0.0, {"P(yes)": p_yes})
        prepared = yield from analyse_targets(model, image, targets, original, prompts, detector, loader)
    prepared.evaluator.seconds += seconds
    return prepared


def run_method(
    prepared: PreparedImage,
    settings: Settings,
    format: str = "PNG",
    judges: Sequence[JudgeSpec] = (),
    cover: bool = False,
    quality: int | None = None,
) -> EventGenerator[Result]:
    """Return the judged file of `settings.method`. With `cover`, targets that it does not hide are covered."""
    evaluator = prepared.evaluator
    method = find_method(settings.method, settings.reach)
    all_judges = yield from load_judges(evaluator, settings.reach, judges)
    implementation = method.load_implementation()
    yield from load_surrogates(settings)
    # Each method's time includes the judges' cached responses to the original.
    started = time.perf_counter() - evaluator.grid.get_cached_seconds(all_judges)
    with hardware.translate_memory_errors(evaluator.model.spec.id):
        yield Status(f"Preparing {method.label}")
        if not method.steps:
            image, steps = implementation(evaluator.image, evaluator.regions, settings.config), 0
        elif _is_any_target_detected(evaluator, all_judges):
            image, steps = yield from run_attack(implementation(prepared.attack_input, settings))
        else:
            image, steps = evaluator.image, 0
        yield Status(f"Judging {method.label}'s file")
        result = yield from evaluate_file(
            evaluator, all_judges, settings, image_io.encode_image(image, format, quality), steps, started
        )
    return (yield from cover_visible_targets(evaluator, settings, result, judges, quality)) if cover else result


def _is_any_target_detected(evaluator: Evaluator, judges: Sequence[Judge]) -> bool:
    """Return whether any of `judges` detects a target in the original. The named model is checked first."""
    if evaluator.before.signs:
        return True
    rows = (row for judge in judges for row in evaluator.grid.evaluate_original(judge).values())
    return any(output.signs or output.unanswered for row in rows for output in row)


def evaluate_external_file(
    evaluator: Evaluator,
    settings: Settings,
    data: bytes,
    steps: int,
    started: float,
    judges: Sequence[JudgeSpec] = (),
    loader: ModelLoader = PRETRAINED_LOADER,
    covered: Collection[int] = (),
) -> EventGenerator[Result]:
    """Judge the file `data`, whose production began at the `time.perf_counter` value `started`.

    `covered` holds the indices of the targets that are covered in it.
    """
    elapsed_seconds = time.perf_counter() - started
    all_judges = yield from load_judges(evaluator, settings.reach, judges, loader)
    started = time.perf_counter() - elapsed_seconds - evaluator.grid.get_cached_seconds(all_judges)
    with hardware.translate_memory_errors(evaluator.model.spec.id):
        return (yield from evaluate_file(evaluator, all_judges, settings, data, steps, started, covered))


def cover_visible_targets(
    evaluator: Evaluator,
    settings: Settings,
    result: Result,
    judges: Sequence[JudgeSpec] = (),
    quality: int | None = None,
) -> EventGenerator[Result]:
    """Cover each target of `result` that is not hidden, and judge the new file.

    A cover can change another target's verdict, so this repeats until every target is hidden or covered.
    """
    all_judges = yield from load_judges(evaluator, settings.reach, judges)
    format = image_io.detect_format(result.data)
    while any(target.verdict != verdict.HIDDEN and not target.covered for target in result.targets):
        yield Status("Covering what is not hidden")
        started = time.perf_counter() - (result.seconds - evaluator.seconds)
        indices = [
            index for index, target in enumerate(result.targets) if target.verdict != verdict.HIDDEN or target.covered
        ]
        pending = [evaluator.targets[index] for index in indices if not result.targets[index].covered]
        # The models' verdict on a covered target assumes an opaque cover, which pixelation is not.
        style: CoverStyle = "solid" if any(target.cover_style == "solid" for target in pending) else "fill"
        covered_image = cover_regions(result.image, collect_regions(pending), style)
        with hardware.translate_memory_errors(evaluator.model.spec.id):
            data = image_io.encode_image(covered_image, format, quality)
            result = yield from evaluate_file(evaluator, all_judges, settings, data, result.steps, started, indices)
    return result
