"""The Python interface. Options and regions are validated before a model loads."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, cast

from bcr_core import files
from bcr_core.batch.inputs import collect_cases, is_batch
from bcr_core.batch.options import BatchOptions
from bcr_core.batch.review import write_review
from bcr_core.batch.run import run_batch
from bcr_core.errors import InputError, ModelError
from bcr_core.evaluation import verdict
from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.events import EventGenerator, Listener, Status, run_to_completion
from bcr_core.images.boxes import BoxLike, to_region_list
from bcr_core.images.io import SUFFIXES, ImageSource, get_output_format, load_image
from bcr_core.images.output import parse_output_request
from bcr_core.methods.ghost.settings import parse_ghost_settings
from bcr_core.methods.registry import DEFAULT_METHOD
from bcr_core.methods.settings import (
    DEFAULT_EPS,
    DEFAULT_REACH,
    MethodOptions,
    Weights,
    check_through_applies,
    check_weights_apply,
    parse_integer,
    parse_settings,
)
from bcr_core.models.backends.judges import find_judge, load_judge
from bcr_core.models.detectors.names import parse_detector
from bcr_core.models.loading.catalogue import find_model
from bcr_core.pipelines.actions import PerturbationOptions, conceal_targets
from bcr_core.pipelines.ghost_result import GhostResult
from bcr_core.targets import OPTION_CHOICES, Mark, MarkGroup, build_targets, group_marks, parse_option, resolve_targets
from bcr_core.text.names import parse_name
from bcr_core.text.prompts import CAPTION_PROMPT, parse_prompt, parse_prompts
from bcr_core.transforms.plugins import PluginError

ANSWER_TOKENS = 96

T = TypeVar("T")
Name = str | os.PathLike[str]


def conceal(
    photo: ImageSource | Sequence[str | Path],
    boxes: Iterable[BoxLike] | None = None,
    object: str | None = None,
    *,
    box: BoxLike | Iterable[BoxLike] | None = None,
    mask: Any = None,
    point: Any = None,
    find: str | Iterable[str] | None = None,
    targets: Iterable[Mapping[str, Any]] | None = None,
    action: str | None = None,
    cover_style: str | None = None,
    dry_run: bool = False,
    prompt: str | Iterable[str] | None = None,
    out: str | Path | None = None,
    format: str | None = None,
    quality: int | None = None,
    max_side: int | None = None,
    model: Name | None = None,
    method: str = DEFAULT_METHOD,
    reach: str = DEFAULT_REACH,
    surrogate: str | Iterable[str] | None = None,
    judge: Name | Iterable[Name] | None = None,
    detector: str | None = None,
    cover: bool = False,
    eps: float | str = DEFAULT_EPS,
    layers: str | Iterable[int] | None = None,
    steps: int | None = None,
    step_size: float | None = None,
    seed: int = 0,
    whole_image: bool = False,
    weights: Weights | None = None,
    through: str | None = None,
    limit: int | None = None,
    images: str | Path | None = None,
    masks: bool = False,
    overwrite: bool = False,
    on_event: Listener | None = None,
) -> Any:
    """Perturb or cover the targets so that models can no longer tell what is there, and judge the saved file.

    `box` (or `boxes`), `mask`, `point`, `find`, `prompt`, `surrogate` and `judge` each take one value or several.
    `targets` is a list such as `[{"object": "dog", "box": (1, 2, 30, 40)}, {"find": "face", "action": "perturb"}]`;
    `action` and `cover_style` apply to the targets that have none.
    `method` may be "FILE.py:FUNCTION", and `through` a defence such as "jpeg:50" to optimise through.

    Returns a `Result` for one image; without `out` nothing is written, and the file is `Result.data`. Returns a
    `BatchOutcome` for several paths, a directory or a case list (None in a secondary process), and a `Review` for
    `dry_run`.
    """
    single_target = {"object": object, "box": box, "boxes": boxes, "mask": mask, "point": point}
    has_single_target = any(value is not None for value in single_target.values())
    if targets is not None and has_single_target:
        raise InputError("Both targets and an object or a region are given; put them all in targets.")
    raw_defaults = {"action": action, "cover_style": cover_style}
    defaults = {kind: parse_option(kind, value) for kind, value in raw_defaults.items() if value is not None}
    raw_targets = [*([single_target] if has_single_target else _to_list(targets)), {"find": _to_list(find)}]
    groups = group_marks([*defaults.items(), *(mark for target in raw_targets for mark in _get_marks(target))])
    detector = parse_detector(detector)
    output_path = None if out is None else Path(out)

    is_single = not dry_run and not is_batch(photo, out)
    if is_single:
        source = cast(ImageSource, photo)
        image = load_image(source)
        marked_targets = build_targets(groups, image.size)
        request = parse_output_request(_check_output(out, overwrite, format), quality, max_side)
    else:
        if not all(isinstance(path, str | Path) for path in _to_list(photo)):
            raise InputError("A batch or a dry run reads files; pass paths, not bytes or images.")
        if (output_path.suffix.lower() in SUFFIXES) if output_path else not dry_run:
            raise InputError("A batch writes a file for each photo; pass --out DIRECTORY.")
        request = parse_output_request(format, quality, max_side)
        limit = None if limit is None else parse_integer(limit, "The limit", 1, sys.maxsize)
        paths, image_directory = [Path(path) for path in _to_list(photo)], Path(images) if images else None
        case_list = collect_cases(paths, groups, defaults, output_path, image_directory, masks)
    all_groups = groups if is_single else [case.mark_group for case in case_list.cases if not case.is_empty]
    actions = {group.action for group in all_groups}
    if cover_style and "cover" not in actions and not cover:
        raise InputError("--cover-style has no effect, because no target is covered; add --action cover.")
    _check_searches(groups, detector)
    if dry_run:
        return _run_job(write_review(case_list, detector, limit), on_event)

    perturbation = None
    if "perturb" in actions:
        spec = find_model(model)
        options = MethodOptions(
            eps=eps,
            layers=layers,
            steps=steps,
            step_size=step_size,
            seed=seed,
            whole_image=whole_image,
            weights=weights,
            reach=reach,
            surrogates=_to_list(surrogate),
            through=through,
        )
        settings = parse_settings(spec, method, options, allow_plugin=True)
        check_through_applies(through, [settings])
        check_weights_apply(weights, [settings])
        prompts = parse_prompts(_to_list(prompt))
        judges = [find_judge(raw_judge) for raw_judge in _to_list(judge)]
        perturbation = PerturbationOptions(spec, settings, prompts, judges, cover)
    elif on_event and (prompt or judge or method != DEFAULT_METHOD):
        on_event(
            Status("No target is perturbed, so --method, --prompt and --judge have no effect.", is_persistent=True)
        )

    if not is_single:
        assert output_path
        batch_options = BatchOptions(perturbation, request, detector)
        return _run_job(run_batch(case_list, output_path, batch_options, limit, overwrite), on_event)
    output_options = request.resolve_options(source, any(group.is_search for group in groups))
    resolved_targets = _run_job(resolve_targets(marked_targets, image, detector), on_event)
    try:
        result = _run_job(conceal_targets(image, resolved_targets, output_options, perturbation, detector), on_event)
    except PluginError as error:
        raise InputError(str(error)) from error
    _save_output(out, overwrite, result.data)
    return result


def _get_marks(target: Mapping[str, Any]) -> list[Mark]:
    """Return the marks of one element of `targets`, in the order that they would have on the command line."""
    region_keys = ("object", "box", "boxes", "mask", "point")
    keys = (*region_keys, "find", *OPTION_CHOICES)
    if not isinstance(target, Mapping) or target.keys() - keys:
        raise InputError(f"A target is a dict with some of the keys {', '.join(keys)}; remove the others.")
    if target.get("box") is not None and target.get("boxes") is not None:
        raise InputError("Both box and boxes are given; use one of them.")
    if isinstance(target.get("object"), list | tuple):
        raise InputError('Several objects need their own regions; give targets=[{"object": ..., "box": ...}, ...].')
    options = [(kind, target[kind]) for kind in OPTION_CHOICES if target.get(kind) is not None]
    marks: list[Mark] = [mark for name in _to_list(target.get("find")) for mark in [("find", name), *options]]
    if "find" in target and all(target.get(key) is None for key in region_keys):
        return marks
    marks += [("box", box) for key in ("box", "boxes") for box in to_region_list(target.get(key))]
    marks += [("mask", mask) for mask in _list_masks(target.get("mask"))]
    marks += [("point", point) for point in to_region_list(target.get("point"))]
    return [*marks, ("object", target.get("object")), *options]


def _check_searches(groups: Sequence[MarkGroup], detector: str | None) -> None:
    """Raise `InputError` or `LoadError` before any output exists if a search of `groups` cannot run."""
    for group in groups:
        if group.is_search and group.name:
            from bcr_core.models.detectors.finder import check_findable  # imports cv2

            check_findable(group.name, detector)


def _list_masks(raw_value: Any) -> list[Any]:
    """Return one mask or several as a list. A list of lists of numbers is one mask: COCO polygons."""
    is_polygons = isinstance(raw_value, list | tuple) and all(isinstance(part, list | tuple) for part in raw_value)
    return [raw_value] if is_polygons and raw_value else _to_list(raw_value)


def _to_list(raw_value: Any) -> list[Any]:
    """Return None, one value or several as a list."""
    if raw_value is None:
        return []
    is_single = isinstance(raw_value, str | bytes | Mapping) or hasattr(raw_value, "shape")
    return [raw_value] if is_single or not isinstance(raw_value, Iterable) else list(raw_value)


def ask(
    photo: ImageSource,
    object: str | None = None,
    prompt: str | None = None,
    *,
    model: Name | None = None,
    on_event: Listener | None = None,
) -> dict[str, Any]:
    """Return the caption of `photo` by `model`, whether it detects `object`, and its answer to `prompt`."""
    image = load_image(photo)
    attributes = TargetAttributes(None if object is None else parse_name(object))
    user_prompts = {} if prompt is None else {parse_prompt(prompt): ANSWER_TOKENS}
    spec = find_judge(model)

    from bcr_core.models.loading import hardware

    answerer = _run_job(load_judge(spec), on_event)
    with hardware.translate_memory_errors(spec.id):
        response_cache = ResponseCache(answerer.encode_image(image))
        query_model(answerer, [response_cache], verdict.CAPTION | user_prompts, verdict.get_questions(attributes))
    output = verdict.build_judge_output(response_cache, attributes, verdict.CAPTION)
    if output.unanswered and not output.signs and attributes.name:
        raise ModelError(f"{spec.id} gave no readable answer to {output.unanswered[0]!r}; try another model.")
    response: dict[str, Any] = {"model": spec.id, "caption": response_cache.get_text(CAPTION_PROMPT)}
    if attributes.name:
        response.update(asdict(output), object=attributes.name, sees=bool(output.signs))
    for user_prompt in user_prompts:
        response.update(prompt=user_prompt, answer=response_cache.get_text(user_prompt))
    return response


def ghost(
    photo: ImageSource,
    object: str | None,
    *,
    out: str | Path | None = None,
    model: Name | None = None,
    overwrite: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> GhostResult:
    """Generate an image in which `model` detects the absent `object`. `options` are those of `bcr ghost make`."""
    image, name = load_image(photo), parse_name(object)
    format, spec = _check_output(out, overwrite) or "PNG", find_model(model)
    settings = parse_ghost_settings(spec, **options)

    from bcr_core.pipelines import ghost as pipeline

    result = _run_job(pipeline.generate_image(spec, image, name, settings, format), on_event)
    if result.data:
        _save_output(out, overwrite, result.data)
    return result


def _run_job(job: EventGenerator[T], on_event: Listener | None) -> T:
    """Run `job` with gradients enabled, even if the caller has imported torch and is in inference mode."""
    torch = sys.modules.get("torch")
    with torch.inference_mode(False) if torch else nullcontext():
        return run_to_completion(job, on_event)


def _check_output(out: str | Path | None, overwrite: bool, format: str | None = None) -> str | None:
    """Validate the output file `out`, and return the format that its suffix or `format` selects."""
    if out is None:
        return format
    files.check_output_path(Path(out), overwrite)
    suffix_format = get_output_format(Path(out))
    if parse_output_request(format, None, None).format not in (None, suffix_format):
        raise InputError(f"The format {format} and the name {Path(out).name} disagree; change one of them.")
    return suffix_format


def _save_output(out: str | Path | None, overwrite: bool, data: bytes) -> None:
    if out is not None:
        files.write_atomically(Path(out), data, overwrite)
