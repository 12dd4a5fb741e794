"""The physical objects that a caption asserts and the original image does not show."""

from collections.abc import Iterable, Sequence
from statistics import mean

from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.models.answerer import Answerer
from bcr_core.text.mentions import find_new_objects
from bcr_core.text.prompts import QUESTIONS, format_prompt

ABSENT_THRESHOLD = 0.2  # the original's mean P(yes) below which an object is absent


def find_absent_objects(
    answerer: Answerer,
    original: ResponseCache,
    nouns: Iterable[str],
    templates: Sequence[str],
    threshold: float = ABSENT_THRESHOLD,
) -> list[str]:
    """Return the `nouns` whose mean P(yes) on `original`, over the question `templates`, is below `threshold`.

    A noun with an answer that could not be parsed is not absent.
    """
    questions = {noun: [format_prompt(template, noun) for template in templates] for noun in nouns}
    query_model(answerer, [original], questions=[question for group in questions.values() for question in group])
    absent_nouns = []
    for noun, group in questions.items():
        p_yes = [p for question in group if (p := original.get_p_yes(question)) is not None]
        if len(p_yes) == len(group) and mean(p_yes) < threshold:
            absent_nouns.append(noun)
    return absent_nouns


def find_hallucinations(
    answerer: Answerer, original: ResponseCache, caption: str, reference_texts: Iterable[str]
) -> list[str]:
    """Return the objects of `caption` that no reference text accounts for and that `original` does not show.

    `reference_texts` are the targets' names and the judge's descriptions of the original.
    """
    return find_absent_objects(answerer, original, find_new_objects(caption, reference_texts), QUESTIONS)
