"""Finds the text that a model reads in a target's regions, and that OCR confirms."""

from collections.abc import Sequence
from functools import cache

from PIL import Image

from bcr_core.evaluation.attributes import Text
from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.models.detectors import ocr
from bcr_core.text.parsing import split_words
from bcr_core.text.prompts import DISCOVERY_PROMPTS, DISCOVERY_READING_PROMPTS
from bcr_core.text.transcription import (
    LEAK_THRESHOLD,
    MIN_DISTINCTIVE_LENGTH,
    compute_read_fraction,
    extract_transcription,
)

AGREEMENT_THRESHOLD = 0.7  # the fraction of a text that a second answer must repeat, because models invent text
OCR_CONFIDENCE = 0.3
OCR_MIN_SIDE = 320


def find_transcriptions(
    isolated_image: Image.Image, isolated: ResponseCache, original: ResponseCache, inpainted: ResponseCache
) -> list[str]:
    """Return the texts read in `isolated` and `original` that another answer and OCR confirm and `inpainted` lacks."""
    reading_prompt = next(iter(DISCOVERY_READING_PROMPTS))
    isolated_answers = isolated.get_texts(DISCOVERY_PROMPTS)
    other_answers = [answer for prompt, answer in isolated_answers.items() if prompt != reading_prompt]
    get_ocr_lines = cache(lambda: read_lines(isolated_image))
    texts: list[str] = []
    for responses, confirmations in (
        (isolated, [*other_answers, *original.get_texts(DISCOVERY_PROMPTS).values()]),
        (original, list(isolated_answers.values())),
    ):
        text = extract_transcription(responses.get_text(reading_prompt))
        is_new = len(text) > 1 and not any(is_contained_in(text, earlier) for earlier in texts)
        is_confirmed = any(compute_read_fraction(text, answer) >= AGREEMENT_THRESHOLD for answer in confirmations)
        is_in_regions = _compute_chance_fraction(text, inpainted) < AGREEMENT_THRESHOLD
        if is_new and is_confirmed and is_in_regions and _has_ocr_agreement(text, get_ocr_lines()):
            texts.append(text)
    return texts


def read_lines(isolated_image: Image.Image) -> list[str]:
    """Return the lines that OCR reads in `isolated_image`."""
    return [line.text for line in ocr.detect_text(isolated_image, OCR_CONFIDENCE, OCR_MIN_SIDE)]


def build_text_attribute(text: str, surface: str, inpainted: ResponseCache, user_prompts: tuple[str, ...]) -> Text:
    """Return `text` as an attribute, with how much of it the answers about `inpainted` match by chance."""
    context_words = split_words(" ".join(inpainted.get_texts(DISCOVERY_PROMPTS).values()))
    shared_words = tuple(word for word in split_words(text) if word in context_words)
    return Text(text, surface, _compute_chance_fraction(text, inpainted), user_prompts, shared_words)


def is_contained_in(part: str, text: str) -> bool:
    """Return whether `text` contains `part`, allowing for misread characters."""
    return compute_read_fraction(part, f'"{text}"') >= AGREEMENT_THRESHOLD


def _has_ocr_agreement(text: str, ocr_lines: Sequence[str]) -> bool:
    """Return whether `ocr_lines` hold half of `text`, or a line that is part of `text`."""
    if compute_read_fraction(text, f'"{" ".join(ocr_lines)}"') >= LEAK_THRESHOLD:
        return True
    return any(len(line) >= MIN_DISTINCTIVE_LENGTH and is_contained_in(line, text) for line in ocr_lines)


def _compute_chance_fraction(text: str, inpainted: ResponseCache) -> float:
    return max(compute_read_fraction(text, inpainted.get_text(prompt)) for prompt in DISCOVERY_READING_PROMPTS)
