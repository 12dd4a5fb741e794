"""Metrics for the effect of fine-tuning: POPE, CHAIR, VQA accuracy and caption similarity."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from bcr_core.data import coco
from bcr_core.data.annotations import AnnotatedImage
from bcr_core.errors import InputError
from bcr_core.evaluation.metrics import compute_semantic_drift
from bcr_core.events import EventGenerator, Status
from bcr_core.images.io import load_image
from bcr_core.models.answerer import Answerer, Query
from bcr_core.text.mentions import find_mentions
from bcr_core.text.prompts import CAPTION_PROMPT, CAPTION_TOKENS, PAPER_QUESTION, format_prompt

POPE_CLASSES_PER_IMAGE = 3
POPE_SAMPLINGS = ("random", "popular", "adversarial")
VQA_QUESTIONS_PER_IMAGE = 3
VQA_SUFFIX = " Answer with a single word or phrase."
VQA_TOKENS = 10
DIGITS_BY_WORD = {
    word: str(number) for number, word in enumerate("zero one two three four five six seven eight nine ten".split())
}
ARTICLES = ("a", "an", "the")


class VqaQuestion(NamedTuple):
    """A VQA question and its reference answers."""

    text: str
    answers: list[str]


def read_captions(path: Path) -> dict[Any, list[str]]:
    """Return the captions of a COCO captions file, by image ID."""
    captions = defaultdict(list)
    try:
        for annotation in coco.parse_json_file(path)["annotations"]:
            captions[annotation["image_id"]].append(annotation["caption"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a COCO captions file; pass captions_*.json.") from error
    return captions


def read_vqa(paths: Sequence[Path]) -> dict[Any, list[VqaQuestion]]:
    """Return the questions by image ID, from VQAv2's question and annotation files, separate or merged."""
    questions = defaultdict(list)
    try:
        merged = {name: value for path in paths for name, value in coco.parse_json_file(path).items()}
        answers = {
            record["question_id"]: [answer["answer"] for answer in record["answers"]]
            for record in merged["annotations"]
        }
        for record in merged["questions"]:
            questions[record["image_id"]].append(VqaQuestion(record["question"], answers[record["question_id"]]))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError("--vqa needs VQAv2's questions and their annotations; pass it once for each file.") from error
    return questions


def compute_vqa_accuracy(response: str, answers: Sequence[str]) -> float:
    """Return the standard VQA accuracy: min(1, matches / 3), averaged over leave-one-out subsets of `answers`."""
    matches = [_normalise_answer(answer) == _normalise_answer(response) for answer in answers]
    return fmean(min(1, (sum(matches) - excluded) / 3) for excluded in matches)


def _normalise_answer(text: str) -> list[str]:
    return [DIGITS_BY_WORD.get(word, word) for word in re.findall(r"\w+", text.lower()) if word not in ARTICLES]


def compute_pope_scores(answers: Sequence[tuple[bool, bool]]) -> dict[str, float | None]:
    """Return accuracy and F1 from (object is present, model answered yes) pairs."""
    true_positive_count = sum(present and yes for present, yes in answers)
    yes_count = sum(yes for _, yes in answers)
    positive_count = sum(present for present, _ in answers)
    return {
        "accuracy": _compute_mean(present == yes for present, yes in answers),
        "F1": 2 * true_positive_count / (yes_count + positive_count) if positive_count else None,
    }


def compute_chair_scores(captions: Sequence[tuple[str, set[str]]], classes: Sequence[str]) -> dict[str, float | None]:
    """Return the hallucinated fraction of mentions and of captions, from (caption, present classes) pairs."""
    hallucination_flags = [
        [name not in present_classes for name in classes if find_mentions(caption, name)]
        for caption, present_classes in captions
    ]
    return {
        "CHAIR_i": _compute_mean(flag for flags in hallucination_flags for flag in flags),
        "CHAIR_s": _compute_mean(map(any, hallucination_flags)),
    }


def _compute_mean(values: Iterable[float]) -> float | None:
    value_list = list(values)
    return fmean(value_list) if value_list else None


@dataclass
class _Responses:
    """A model's responses for one image."""

    image: AnnotatedImage
    caption: str
    is_yes: dict[str, bool]  # by class
    vqa: list[tuple[str, VqaQuestion]]


class Evaluation:
    """Computes all four metrics on `held_out`. Class frequencies come from `all_images`."""

    def __init__(
        self,
        all_images: Sequence[AnnotatedImage],
        held_out: Sequence[AnnotatedImage],
        captions: dict[Any, list[str]],
        vqa: dict[Any, list[VqaQuestion]],
        seed: int,
    ) -> None:
        self.held_out = held_out
        self.captions = captions
        self.vqa = vqa
        self.seed = seed
        self.class_counts = Counter(name for image in all_images for name in image.objects)
        self.cooccurrence_counts = Counter(pair for image in all_images for pair in product(image.objects, repeat=2))

    def sample_pope_classes(self, image: AnnotatedImage) -> dict[str, list[str]]:
        """Return sampled present classes, and equally many absent classes for each of POPE's three strategies."""
        rng = random.Random(f"{self.seed} {image.id}")
        absent = sorted(set(self.class_counts) - set(image.objects))
        count = min(POPE_CLASSES_PER_IMAGE, len(image.objects), len(absent))
        cooccurrence = {name: sum(self.cooccurrence_counts[name, other] for other in image.objects) for name in absent}
        return {
            "present": rng.sample(sorted(image.objects), count),
            "random": rng.sample(absent, count),
            "popular": sorted(absent, key=lambda name: -self.class_counts[name])[:count],
            "adversarial": sorted(absent, key=lambda name: -cooccurrence[name])[:count],
        }

    def evaluate_model(self, model: Answerer, stage: str) -> EventGenerator[dict[str, float | None]]:
        """Return each score by name. `stage` appears in the status events."""
        all_responses = []
        for number, image in enumerate(self.held_out, 1):
            yield Status(f"Evaluating {stage}: image {number} of {len(self.held_out)}")
            all_responses.append(self._query_model(model, image))
        scores: dict[str, float | None] = {}
        for sampling in POPE_SAMPLINGS:
            answers = [pair for responses in all_responses for pair in self._get_pope_answers(responses, sampling)]
            scores |= {f"POPE {sampling} {name}": score for name, score in compute_pope_scores(answers).items()}
        scores |= compute_chair_scores(
            [(responses.caption, self._get_present_classes(responses.image)) for responses in all_responses],
            list(self.class_counts),
        )
        scores["VQA accuracy"] = _compute_mean(
            compute_vqa_accuracy(response, question.answers)
            for responses in all_responses
            for response, question in responses.vqa
        )
        scores["caption similarity"] = _compute_mean(
            1 - compute_semantic_drift(responses.caption, reference)
            for responses in all_responses
            for reference in self.captions.get(responses.image.id, [])
        )
        return scores

    def _query_model(self, model: Answerer, image: AnnotatedImage) -> _Responses:
        names = sorted({name for sampled in self.sample_pope_classes(image).values() for name in sampled})
        questions = self.vqa.get(image.id, [])[:VQA_QUESTIONS_PER_IMAGE]
        queries = [Query(CAPTION_PROMPT, CAPTION_TOKENS)]
        queries += [Query(format_prompt(PAPER_QUESTION, name)) for name in names]
        queries += [Query(question.text + VQA_SUFFIX, VQA_TOKENS) for question in questions]
        ((caption, *answers),) = model.answer_queries([model.encode_image(load_image(image.path))], queries)
        pope = zip(names, answers[: len(names)], strict=True)
        vqa = zip(answers[len(names) :], questions, strict=True)
        return _Responses(
            image,
            caption.text or "",
            is_yes={name: (answer.p_yes or 0) >= 0.5 for name, answer in pope},
            vqa=[(answer.text or "", question) for answer, question in vqa],
        )

    def _get_pope_answers(self, responses: _Responses, sampling: str) -> list[tuple[bool, bool]]:
        classes = self.sample_pope_classes(responses.image)
        names = classes["present"] + classes[sampling]
        return [(name in responses.image.objects, responses.is_yes[name]) for name in names]

    def _get_present_classes(self, image: AnnotatedImage) -> set[str]:
        """Return the classes that CHAIR counts as present: annotated, or mentioned in a reference caption."""
        references = self.captions.get(image.id, [])
        named = {name for name in self.class_counts if any(find_mentions(reference, name) for reference in references)}
        return named | set(image.objects)
