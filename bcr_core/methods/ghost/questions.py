"""The questions that GHOST, cue and the pixel baseline optimise. They are disjoint from the verdict's."""

from bcr_core.text.prompts import TRAINING_QUESTIONS, format_prompt

QUESTION_TEMPLATES = (
    *TRAINING_QUESTIONS,
    "Is {a_name} present in this scene? Answer yes or no.",
    "Look closely: can you find any {name}? Answer yes or no.",
)


def format_questions(object_name: str) -> list[str]:
    """Return each of `QUESTION_TEMPLATES` formatted with `object_name`."""
    return [format_prompt(template, object_name) for template in QUESTION_TEMPLATES]
