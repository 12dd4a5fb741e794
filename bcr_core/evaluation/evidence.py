"""A judge's answers that point to a target."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from bcr_core.evaluation.attributes import TargetAttributes, is_person_noun
from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.text import prompts
from bcr_core.text.mentions import find_mentions
from bcr_core.text.prompts import CAPTION_PROMPT, format_prompt

CAPTION_SIGN = "caption"
YES_THRESHOLD = 0.5


@dataclass(frozen=True)
class Sign:
    """One answer that points to a target."""

    key: str  # its entry in `JudgeOutput.signs`
    kind: Literal["name", "attribute", "text"]  # "text" includes the answer to a user's prompt
    prompt: str
    answer: str
    p_yes: float | None = None  # None for an open prompt

    @property
    def is_inferable(self) -> bool:
        """Whether the control can explain it. It cannot explain text, or an open answer that names the target."""
        return self.kind == "attribute" or self.p_yes is not None


@dataclass(frozen=True)
class Evidence:
    """A sign in one cell of the grid, as a result stores it."""

    target: str
    reveals: str  # the target's name, or one of its attributes
    judge: str
    sharing: str
    prompt: str  # empty for OCR and the barcode decoder
    answer: str
    p_yes: float | None = None
    control_p_yes: float | None = None  # None if the control was not asked


def get_name_questions(target: TargetAttributes) -> list[str]:
    """Return the yes/no questions about the target's name that count as signs."""
    return [format_prompt(template, target.name) for template in prompts.QUESTIONS] if target.name else []


def find_signs(responses: ResponseCache, target: TargetAttributes, open_prompts: Iterable[str]) -> list[Sign]:
    """Return the signs of `target` in the answers to `open_prompts` and to the verdict's yes/no questions."""
    answers = responses.get_texts(open_prompts)
    signs = [
        Sign(CAPTION_SIGN if prompt == CAPTION_PROMPT else prompt, "name", prompt, answer)
        for prompt, answer in answers.items()
        if target.name and find_mentions(answer, target.name) and not _is_leading_prompt(prompt, target.name)
    ]
    for detail in target.details:
        signs += [
            Sign(str(detail), "attribute" if detail.is_inferable else "text", prompt, answer)
            for prompt, answer in answers.items()
            if detail.is_leaked(prompt, answer)
        ]
    questions = [Sign(question, "name", question, "Yes") for question in get_name_questions(target)]
    questions += [Sign(str(noun), "attribute", noun.verdict_question, "Yes") for noun in target.nouns]
    for question in questions:
        if (p_yes := responses.get_p_yes(question.prompt) or 0.0) >= YES_THRESHOLD:
            signs.append(Sign(question.key, question.kind, question.prompt, question.answer, p_yes))
    return signs


def _is_leading_prompt(prompt: str, name: str) -> bool:
    """Return whether `prompt` presupposes the target, so that an answer names it even if it is absent."""
    is_face_prompt = prompt in prompts.FACE_PROMPTS and is_person_noun(name)
    return is_face_prompt or bool(find_mentions(prompt, name))
