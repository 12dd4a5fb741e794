"""Queries to a judge, cached so that no image is encoded twice and no prompt is answered twice."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bcr_core.models.answerer import Answer, Answerer, Query


@dataclass
class ResponseCache:
    """One judge's encoding of one image, and its answers."""

    image: Any
    answers: dict[str, Answer] = field(default_factory=dict)  # by prompt
    max_tokens: dict[str, int] = field(default_factory=dict)  # each answer's token limit

    def get_text(self, prompt: str) -> str:
        """Return the answer to `prompt`, which must have been queried; empty if the judge gave none."""
        return self.answers[prompt].text or ""

    def get_texts(self, prompts: Iterable[str]) -> dict[str, str]:
        """Return `get_text` of each prompt, by prompt."""
        return {prompt: self.get_text(prompt) for prompt in prompts}

    def get_p_yes(self, question: str) -> float | None:
        """Return P(yes) for `question`; None if the answer could not be parsed."""
        return self.answers[question].p_yes


def query_model(
    answerer: Answerer,
    response_caches: Sequence[ResponseCache],
    prompts: Mapping[str, int] | None = None,
    questions: Iterable[str] = (),
) -> None:
    """Add the missing answers to each cache. Caches that lack the same answers share a batch.

    `prompts` maps open prompts to their token limits. `questions` are yes/no questions.
    """
    limits = dict(prompts or {})
    for question in questions:
        limits.setdefault(question, 1)
    batches: dict[tuple[str, ...], list[ResponseCache]] = {}
    for responses in response_caches:
        if missing := tuple(prompt for prompt in limits if responses.max_tokens.get(prompt, 0) < limits[prompt]):
            batches.setdefault(missing, []).append(responses)
    for missing, batch in batches.items():
        queries = [Query(prompt, limits[prompt]) for prompt in missing]
        rows = answerer.answer_queries([responses.image for responses in batch], queries)
        for responses, answers in zip(batch, rows, strict=True):
            responses.answers.update(zip(missing, answers, strict=True))
            responses.max_tokens.update({prompt: limits[prompt] for prompt in missing})
