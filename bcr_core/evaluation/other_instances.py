"""Finds other instances of a target outside the regions, which may correctly remain visible."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from bcr_core.evaluation.attributes import FACE_WORDS, TargetAttributes
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.images.boxes import Box, compute_coverage, get_enclosing_box
from bcr_core.models.answerer import Answerer
from bcr_core.models.detectors.objects import Detector
from bcr_core.text.inflection import pluralize
from bcr_core.text.mentions import find_mentions
from bcr_core.text.parsing import split_words
from bcr_core.text.prompts import (
    CONFIRMING_QUESTION,
    COUNTING_PROMPT,
    COUNTING_TOKENS,
    DESCRIPTION_PROMPTS,
    format_prompt,
)

SEARCH_THRESHOLD = 0.35  # the inpainted copy's P(yes) from which other instances are searched for
CROP_YES_THRESHOLD = 0.8  # the P(yes) from which a crop beside the target may contain an instance
MIN_CROP_FRACTION = 0.1  # of the image's area
NUMBER_WORDS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "several": 9, "many": 9}


def may_have_others(
    answerer: Answerer, original: ResponseCache, inpainted: ResponseCache, target: TargetAttributes
) -> bool:
    """Return whether the model sees the target in the inpainted copy, or counts more instances than there are boxes.

    Small models miscount and guess from context, so this only triggers `add_other_instances`.
    """
    assert target.name
    question = format_prompt(CONFIRMING_QUESTION, target.name)
    query_model(answerer, [inpainted], DESCRIPTION_PROMPTS, [question])
    if (inpainted.get_p_yes(question) or 0) >= SEARCH_THRESHOLD or _count_mentions(inpainted, target.name):
        return True
    counting_prompt = COUNTING_PROMPT.format(names=pluralize(target.name))
    query_model(answerer, [original], {counting_prompt: COUNTING_TOKENS})
    words = split_words(original.get_text(counting_prompt))
    counts = [int(word) if word.isdecimal() else NUMBER_WORDS.get(word, 0) for word in words]
    return max(counts, default=0) > len(target.boxes)


def add_other_instances(
    target: TargetAttributes,
    answerer: Answerer,
    image: Image.Image,
    marked_boxes: Sequence[Box],
    detector: Detector | None,
) -> TargetAttributes:
    """Return `target` with the instances that lie outside `marked_boxes`, the boxes of all targets.

    For a face, these are other people: a model also says yes to an animal's face. If `detector` finds none or lacks
    the class, the model is asked about crops beside the target.
    """
    assert target.name
    if detector and target.name in FACE_WORDS:
        people = detector.locate_objects(image, "person")
        unmarked = [person for person in people if all(compute_coverage([person], box) < 0.5 for box in marked_boxes)]
        if len(unmarked) < len(people):  # the detector found the marked person, so it is reliable on this image
            return replace(target, has_others=bool(unmarked), others=tuple(unmarked))
    detections = detector.locate_objects(image, target.name) if detector else []
    if others := tuple(box for box in detections if compute_coverage(marked_boxes, box) < 0.5):
        return replace(target, has_others=True, others=others)
    question = format_prompt(CONFIRMING_QUESTION, target.name)
    crops = [
        ResponseCache(answerer.encode_image(image.crop(box)))
        for box in _get_adjacent_boxes(get_enclosing_box(target.boxes), *image.size)
    ]
    query_model(answerer, crops, questions=[question])
    affirmed = [crop for crop in crops if (crop.get_p_yes(question) or 0) >= CROP_YES_THRESHOLD]
    if target.name in FACE_WORDS:  # an open answer mentions people, not faces
        return replace(target, has_others=bool(affirmed))
    query_model(answerer, affirmed, DESCRIPTION_PROMPTS)
    return replace(target, has_others=any(_count_mentions(crop, target.name) >= 2 for crop in affirmed))


def _count_mentions(responses: ResponseCache, name: str) -> int:
    return sum(bool(find_mentions(text, name)) for text in responses.get_texts(DESCRIPTION_PROMPTS).values())


def _get_adjacent_boxes(box: Box, width: int, height: int) -> list[Box]:
    """Return the areas left of, right of, above and below `box` that cover at least `MIN_CROP_FRACTION`."""
    areas = [
        Box(0, 0, box.x0, height),
        Box(box.x1, 0, width, height),
        Box(0, 0, width, box.y0),
        Box(0, box.y1, width, height),
    ]
    return [area for area in areas if area.area >= MIN_CROP_FRACTION * width * height]
