"""One runner for each task type. On ZeroGPU they run in a forked process, so arguments and outputs must pickle."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bcr_core import api
from bcr_core.evaluation import metrics
from bcr_core.events import EventGenerator, Status, Step, iterate_with_result
from bcr_core.images.covers import cover_targets
from bcr_core.images.io import encode_image, load_image
from bcr_core.images.output import OutputRequest
from bcr_core.methods.ghost.fit import fit_default_mapper, format_scores
from bcr_core.methods.ghost.settings import DECODER, EMBEDDER
from bcr_core.models import model_cache
from bcr_core.models.answerer import Query
from bcr_core.models.backends.judges import load_judge
from bcr_core.models.detectors.objects import load_detector
from bcr_core.models.detectors.segmenter import segment_object
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines import actions, conceal, ghost
from bcr_core.pipelines.ghost_setup import check_components
from bcr_core.pipelines.preparation import PreparedImage
from bcr_core.pipelines.result import Result
from bcr_core.targets import find_target

from .step_limit import limit_steps
from .tasks import (
    AskOutput,
    AskTask,
    CompareTask,
    FindOutput,
    FindTask,
    FitMapperTask,
    GhostTask,
    PrecomputeTask,
    RejudgeTask,
    ScoreOutput,
    ScoreTask,
    SegmentTask,
    TaskSpec,
)


@dataclass
class _PreparationCache:
    """The most recent image encoding and prepared image, for reuse by the next job. It affects only speed."""

    encoding_key: tuple[Any, ...] = ()
    encoding: conceal.PrecomputedEncoding | None = None
    prepared_key: tuple[Any, ...] = ()
    prepared_image: PreparedImage | None = None
    initial_steps: tuple[Step, ...] = ()  # emitted while the image was prepared; replayed on a cache hit


_cache = _PreparationCache()


def run_task(task: TaskSpec, image_path: Path) -> Iterator[Any]:
    """Run `task` on the image at `image_path`, yielding its events and outputs."""
    runners: dict[type, Any] = {
        CompareTask: _run_comparison,
        RejudgeTask: _rejudge_card,
        ScoreTask: _score_card,
        AskTask: _ask_question,
        SegmentTask: _segment_object,
        FindTask: _find_instances,
        PrecomputeTask: _precompute_encoding,
        GhostTask: _run_ghost,
        FitMapperTask: _fit_mapper,
    }
    return runners[type(task)](task, image_path)


def is_small_model(spec: ModelSpec) -> bool:
    """Return whether the model is small enough to be loaded speculatively and to stay referenced by the cache."""
    return spec.gb <= model_cache.LARGE_GB


def _precompute_encoding(task: PrecomputeTask, image_path: Path) -> Iterator[Any]:
    if _cache.encoding_key != (task.model, image_path):
        _cache.encoding = yield from conceal.precompute_encoding(task.model, load_image(image_path))
        _cache.encoding_key = (task.model, image_path)


def _get_prepared_image(task: CompareTask, image_path: Path) -> EventGenerator[PreparedImage]:
    key = (task.model, image_path, task.targets, task.prompts, task.detector)
    if _cache.prepared_image and _cache.prepared_key == key:
        yield from _cache.initial_steps
        return _cache.prepared_image
    is_encoded = _cache.encoding_key == (task.model, image_path) and not task.has_covered_targets
    encoding = _cache.encoding if is_encoded else None
    image = cover_targets(load_image(image_path), task.targets)
    steps = []
    for item in iterate_with_result(
        conceal.prepare_image(
            task.model, image, task.perturbed_targets, task.prompts, task.detector, precomputed=encoding
        )
    ):
        if isinstance(item, PreparedImage):
            prepared_image = item
            break
        if isinstance(item, Step):
            steps.append(item)
        yield item
    if is_small_model(task.model):
        _cache.prepared_image = prepared_image
        _cache.prepared_key = key
        _cache.initial_steps = tuple(steps)
    return prepared_image


def _run_comparison(task: CompareTask, image_path: Path) -> Iterator[Any]:
    """Yield the judge's output on the original, then each method's steps and result."""
    if not task.perturbed_targets:
        output = OutputRequest("JPEG" if task.format == "JPEG" else None).resolve_options(image_path, True)
        yield (yield from actions.conceal_targets(load_image(image_path), task.targets, output, None, task.detector))
        return
    prepared_image = yield from _get_prepared_image(task, image_path)
    yield prepared_image.evaluator.before
    for settings in task.runs:
        if task.shortened:
            settings = limit_steps(prepared_image.attack_input, settings)
        result = yield from conceal.run_method(prepared_image, settings, task.format, task.judges, task.cover)
        yield (yield from _add_covered_targets(result, task, image_path))


def _add_covered_targets(result: Result, task: CompareTask, image_path: Path) -> EventGenerator[Result]:
    """Return `result`, which is about the perturbed targets, with the verdicts on the covered ones."""
    if not task.has_covered_targets:
        return result
    return (yield from actions.add_covered_targets(result, load_image(image_path), task.targets, task.detector))


def _rejudge_card(task: RejudgeTask, image_path: Path) -> Iterator[Any]:
    card = task.card
    prepared_image = yield from _get_prepared_image(card.task, image_path)
    judges = task.result_task.judges
    data = card.path.read_bytes()
    targets = [target for target in card.result.targets if target.action == "perturb"]
    if task.cover:
        result = card.result.model_copy(update={"data": data, "targets": targets})
        result = yield from conceal.cover_visible_targets(prepared_image.evaluator, card.settings, result, judges)
    else:
        if task.format == "JPEG":
            data = encode_image(load_image(data), "JPEG")
        covered = [index for index, target in enumerate(targets) if target.covered]
        result = yield from conceal.evaluate_external_file(
            prepared_image.evaluator,
            card.settings,
            data,
            card.result.steps,
            time.perf_counter(),
            judges,
            covered=covered,
        )
        result.seconds = card.result.seconds
    yield (yield from _add_covered_targets(result, card.task, image_path))


def _score_card(task: ScoreTask, image_path: Path) -> Iterator[Any]:
    result = task.card.result
    yield Status("Computing the paper's metrics")
    captions = (result.before.caption, result.after.caption)
    with hardware.translate_memory_errors(result.model):
        original = load_image(image_path)
        scores = metrics.compute_paper_scores(
            original, load_image(task.card.path), captions, result.object, load_detector()
        )
    yield ScoreOutput(task.card.digest, {**scores, "SSIM": result.ssim})


def _ask_question(task: AskTask, image_path: Path) -> Iterator[Any]:
    answerer = yield from load_judge(task.model)
    for method, path in [(None, image_path), *((card.method, card.path) for card in task.cards)]:
        yield Status(f"Asking {task.model.id}")
        with hardware.translate_memory_errors(task.model.id):
            ((answer,),) = answerer.answer_queries(
                [answerer.encode_image(load_image(path))], [Query(task.prompt, api.ANSWER_TOKENS)]
            )
        yield AskOutput(method, answer.text)


def _segment_object(task: SegmentTask, image_path: Path) -> Iterator[Any]:
    assert task.point
    yield Status("Outlining what you clicked")
    yield segment_object(load_image(image_path), task.point)


def _find_instances(task: FindTask, image_path: Path) -> Iterator[Any]:
    target = yield from find_target(load_image(image_path), task.name, task.detector, task.action)
    yield FindOutput(target.regions, target.action)


def _run_ghost(task: GhostTask, image_path: Path) -> Iterator[Any]:
    return iterate_with_result(ghost.generate_image(task.model, load_image(image_path), task.name, task.settings))


def _fit_mapper(task: FitMapperTask, image_path: Path) -> Iterator[Any]:
    """Check that the decoder and embedder load, fit the mapper, and yield its formatted scores last."""
    yield Status("Loading GHOST's decoder and embedder (a download of several GB the first time)")
    check_components(task.model, EMBEDDER, DECODER)
    scores = yield from fit_default_mapper(task.model, task.source)
    yield format_scores(scores)
