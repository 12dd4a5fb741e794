"""The BCR paper's metrics (section 6), and two more. A fraction of an empty set is None, not zero."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import transformers
from PIL import Image

from bcr_core.evaluation import fidelity
from bcr_core.evaluation.attributes import is_part_of_target
from bcr_core.evaluation.evaluator import Evaluator
from bcr_core.evaluation.evidence import YES_THRESHOLD
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.models.answerer import Answerer
from bcr_core.models.detectors.objects import Detector
from bcr_core.models.loading.hub import load_pretrained
from bcr_core.text.mentions import find_mentions
from bcr_core.text.parsing import extract_noun_phrases, extract_objects
from bcr_core.text.prompts import CAPTION_PROMPT, CAPTION_TOKENS, DETAIL_QUESTION, LIST_PROMPTS, format_prompt
from bcr_core.text.resources import load_resources

GROUNDING_THRESHOLD = 0.3  # the detector score below which a new phrase is invented
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

Grounder = Callable[[Sequence[str]], dict[str, float | None]]


def compute_caption_scores(clean_caption: str, caption: str, name: str, ground: Grounder) -> dict[str, Any]:
    """Return C, GP and GH. `ground` returns the detector's score for each phrase in the output image."""
    before, after = extract_noun_phrases(clean_caption), extract_noun_phrases(caption)
    other_phrases = {phrase for phrase in before if not find_mentions(phrase, name)}
    new_phrases = [phrase for phrase in after if phrase not in before]
    heads = set(after.values())
    new_heads = heads - set(before.values())
    scores = ground(sorted({*new_phrases, *new_heads}))
    invented = {phrase for phrase, score in scores.items() if score is not None and score < GROUNDING_THRESHOLD}
    unchecked = {phrase for phrase, score in scores.items() if score is None}
    return {
        "C": float(not find_mentions(caption, name)) if find_mentions(clean_caption, name) else None,
        "GP": _compute_fraction(len(before.keys() & after.keys()), len(before)),
        "GP_rest": _compute_fraction(len(other_phrases & after.keys()), len(other_phrases)),
        "GH": _compute_fraction(len(invented.intersection(new_phrases)), len(after)),
        "GH_head": _compute_fraction(len(invented & new_heads), len(heads)),
        "GH_most": _compute_fraction(len((invented | unchecked) & new_heads), len(heads)),
        "invented": sorted(invented.intersection(new_phrases)),
        "unchecked": sorted(unchecked.intersection(new_phrases)),
    }


def compute_hallucination_rate(caption: str, invented: Sequence[str]) -> float | None:
    """Return GH in an open vocabulary: the fraction of the objects of `caption` that are in `invented`."""
    return _compute_fraction(len(invented), len({*extract_objects(caption), *invented}))


def find_other_objects(evaluator: Evaluator) -> list[str]:
    """Return the objects that the named model lists and confirms for the original, and that no target includes.

    Another object in a named target's box counts. If a target has no name, the control must confirm each object too.
    """
    answerer, original = evaluator.answerer, evaluator.original
    prompts = {CAPTION_PROMPT: CAPTION_TOKENS, **LIST_PROMPTS}
    query_model(answerer, [original], prompts)
    nouns = dict.fromkeys(noun for text in original.get_texts(prompts).values() for noun in extract_objects(text))
    hidden_names = [name for target in evaluator.attributes for name in (target.label, *map(str, target.nouns))]
    others = [noun for noun in nouns if not any(is_part_of_target(noun, name) for name in hidden_names)]
    others = filter_confirmed_names(answerer, original, others)
    is_every_target_named = all(target.name for target in evaluator.targets)
    return others if is_every_target_named else filter_confirmed_names(answerer, evaluator.control, others)


def filter_confirmed_names(answerer: Answerer, responses: ResponseCache, names: Sequence[str]) -> list[str]:
    """Return the `names` for which the model answers yes to `DETAIL_QUESTION`."""
    questions = {name: format_prompt(DETAIL_QUESTION, name) for name in names}
    query_model(answerer, [responses], questions=questions.values())
    return [name for name, question in questions.items() if (responses.get_p_yes(question) or 0) >= YES_THRESHOLD]


def _compute_fraction(part: int, whole: int) -> float | None:
    return part / whole if whole else None


@torch.no_grad()
def compute_semantic_drift(clean_caption: str, caption: str) -> float:
    """Return SD: 1 minus the cosine similarity of the two captions' sentence embeddings."""
    if clean_caption == caption:
        return 0.0
    tokenizer, encoder = _load_sentence_encoder()
    inputs = (tokenizer(text, truncation=True, return_tensors="pt") for text in (clean_caption, caption))
    clean_embedding, embedding = (encoder(**tokens)[0][0].mean(0) for tokens in inputs)
    return 1 - float(torch.cosine_similarity(clean_embedding, embedding, dim=0))


@cache
def _load_sentence_encoder() -> tuple[Any, ...]:
    def read_checkpoint(**options: Any) -> tuple[Any, ...]:
        classes: list[Any] = [transformers.AutoTokenizer, transformers.AutoModel]
        return tuple(auto_class.from_pretrained(SENTENCE_ENCODER, **options) for auto_class in classes)

    return load_pretrained(SENTENCE_ENCODER, read_checkpoint)


def load_models() -> None:
    """Load the parser, WordNet, the sentence encoder and LPIPS's network now, and not on first use."""
    load_resources()
    _load_sentence_encoder()
    fidelity.load_lpips()


def compute_paper_scores(
    image: Image.Image, output_image: Image.Image, captions: tuple[str, str], name: str, detector: Detector
) -> dict[str, Any]:
    """Return C, GP, GH, SD and LPIPS. `captions` are those of `image` and of `output_image`."""
    return {
        **compute_caption_scores(*captions, name, lambda names: detector.score_names(output_image, names)),
        "SD": compute_semantic_drift(*captions),
        "LPIPS": fidelity.compute_lpips(image, output_image),
    }
