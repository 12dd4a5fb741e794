"""The work on one image that all methods share: discovering what its targets reveal to the named model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from bcr_core.attack.surrogate import get_region_token_mask
from bcr_core.errors import InputError, ModelError
from bcr_core.evaluation import discovery, other_instances
from bcr_core.evaluation.evaluator import Evaluator
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.events import EventGenerator, Status
from bcr_core.images.regions import Target, collect_regions
from bcr_core.inpainting.fills import fill_regions
from bcr_core.inpainting.telea import inpaint_telea
from bcr_core.methods.attack_input import AttackInput
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.detectors.objects import Detector, load_detector
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.models.inference.tower import ImageFeatures
from bcr_core.models.loader import ModelLoader


@dataclass(frozen=True)
class PreparedImage:
    """One image after its targets' attributes were discovered. Any number of methods can run on it."""

    attack_input: AttackInput
    evaluator: Evaluator


def analyse_targets(
    model: Adapter,
    image: Image.Image,
    targets: Sequence[Target],
    original: ResponseCache,
    prompts: Sequence[str],
    detector: str | None,
    loader: ModelLoader,
) -> EventGenerator[PreparedImage]:
    """Discover the targets' attributes and other instances. `original` is the model's cache for `image`."""
    start_time = time.perf_counter()
    answerer = AdapterAnswerer(model)
    check_in_view(model, original.image, targets)
    yield Status("Reading a copy without the marked parts")
    inpainted_image = inpaint_telea(image, collect_regions(targets))
    inpainted = ResponseCache(answerer.encode_image(inpainted_image, like=original.image))
    marked_boxes = [box for target in targets for box in target.boxes]
    mirrored = ResponseCache(answerer.encode_image(fill_regions(image, marked_boxes, "mirror"), like=original.image))
    attributes = yield from discovery.discover_attributes(
        answerer, image, targets, original, inpainted, mirrored, prompts
    )

    yield Status("Looking for others of their kind")
    named_targets = [target for target in attributes if target.name]
    search_targets = [
        target for target in named_targets if other_instances.may_have_others(answerer, original, inpainted, target)
    ]
    loading_start_time = time.perf_counter()
    loaded_detector = _load_optional_detector(detector) if search_targets else None
    loading_seconds = time.perf_counter() - loading_start_time
    attributes = [
        other_instances.add_other_instances(target, answerer, image, marked_boxes, loaded_detector)
        if target in search_targets
        else target
        for target in attributes
    ]

    yield Status("Asking about the original")
    evaluator = Evaluator(model, image, targets, attributes, original, inpainted_image, inpainted, prompts)
    query_model(answerer, [original], evaluator.grid.prompts, evaluator.grid.questions)
    if search_targets and not loaded_detector:
        evaluator.note = "The detector could not be fetched, so the model alone looked for others outside the boxes."
    evaluator.seconds = time.perf_counter() - start_time - loading_seconds
    attack_input = AttackInput(model, image, targets, attributes, original, inpainted, prompts, loader)
    return PreparedImage(attack_input, evaluator)


def check_in_view(model: Adapter, clean: ImageFeatures, targets: Sequence[Target]) -> None:
    """Raise `InputError` if a target lies entirely in the margin that the model's processor crops away."""
    if all(get_region_token_mask(clean.views, target.regions).any() for target in targets):
        return
    x0, y0, x1, y1 = clean.views.visible_box
    raise InputError(
        f"{model.spec.id} crops the photo to {x0},{y0},{x1},{y1} and never sees the box; "
        "move the box, or use a model that sees the whole photo."
    )


def _load_optional_detector(name: str | None) -> Detector | None:
    """Return the detector `name`. If `name` is None and the default cannot be loaded, as offline, return None."""
    try:
        return load_detector(name)
    except ModelError:
        if name:
            raise
        return None
