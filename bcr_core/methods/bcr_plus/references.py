"""BCR+'s references: the image with each target's outline inpainted."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from PIL import Image

from bcr_core.errors import ModelError
from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Mask, Region, Target, rasterise_regions
from bcr_core.inpainting.fills import fill_regions
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.configs.bcr_plus import ReferenceConfig
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.models.inference.tower import ImageFeatures, encode_image
from bcr_core.text.prompts import CONFIRMING_QUESTION, format_prompt

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class References:
    regions: Sequence[Region]  # what was inpainted
    images: Sequence[Image.Image]  # one for each fill
    responses: ResponseCache  # of the named model, whose image is the mean of its tokens over the fills

    @property
    def features(self) -> ImageFeatures:
        return self.responses.image


def build_references(attack_input: AttackInput, config: ReferenceConfig) -> References:
    """Return references without the targets' outlines; without their whole regions if an outline leaves one visible."""
    pairs = list(zip(attack_input.targets, attack_input.attributes, strict=True))
    outlines = [_find_outlines(attack_input, target, attributes, config) for target, attributes in pairs]
    references = _fill_and_encode(attack_input, outlines, config)
    corrected = [
        target.regions
        if regions != target.regions and _is_left_visible(attack_input, references, attributes, config)
        else regions
        for (target, attributes), regions in zip(pairs, outlines, strict=True)
    ]
    return references if corrected == outlines else _fill_and_encode(attack_input, corrected, config)


def _find_outlines(
    attack_input: AttackInput, target: Target, attributes: TargetAttributes, config: ReferenceConfig
) -> tuple[Region, ...]:
    """Return the target's regions with each box reduced to its object. A box without a name means all its content."""
    if not config.segments_boxes or target.name is None or attributes.has_text:
        return target.regions
    try:
        return tuple(_segment_box(attack_input, r, config) if isinstance(r, Box) else r for r in target.regions)
    except ModelError as error:
        logger.warning("BCR+ inpaints whole boxes, because the segmenter is unavailable: %s", error)
        return target.regions


def _segment_box(attack_input: AttackInput, box: Box, config: ReferenceConfig) -> Region:
    """Return the dilated outline of the object in `box`; `box` itself if the outline is implausibly small."""
    size = attack_input.image.size
    outline = rasterise_regions([attack_input.loader.segment_box(attack_input.image, box)], size)
    if outline.sum() < config.min_outline_fraction * box.area:
        return box
    inside = outline[box.y0 : box.y1, box.x0 : box.x1]
    distances = cv2.distanceTransform((~inside).astype(np.uint8), cv2.DIST_L2, 3)
    inside |= distances <= config.dilation_fraction * box.area**0.5
    return Mask.from_pixels(outline)


def _fill_and_encode(
    attack_input: AttackInput, outlines: Sequence[Sequence[Region]], config: ReferenceConfig
) -> References:
    """Each fill has its own artefacts, so the mean of their tokens keeps only the background that they share."""
    regions = [region for outline in outlines for region in outline]
    images = [fill_regions(attack_input.image, regions, fill, config.fill) for fill in config.fills]
    encodings = [encode_image(attack_input.model, image, like=attack_input.clean) for image in images]
    tokens = torch.stack([encoding.tokens for encoding in encodings]).mean(0)
    return References(regions, images, ResponseCache(ImageFeatures(encodings[0].views, tokens)))


def _is_left_visible(
    attack_input: AttackInput, references: References, attributes: TargetAttributes, config: ReferenceConfig
) -> bool:
    """Return whether the model sees the target in `references` much more than with its whole regions inpainted."""
    assert attributes.name
    questions = [
        format_prompt(CONFIRMING_QUESTION, attributes.name),
        *(noun.training_question for noun in attributes.nouns),
    ]
    caches = references.responses, attack_input.inpainted
    query_model(AdapterAnswerer(attack_input.model), caches, questions=questions)
    p_yes = [[cache.get_p_yes(question) or 0.0 for cache in caches] for question in questions]
    return any(outline - whole > config.max_yes_increase for outline, whole in p_yes)
