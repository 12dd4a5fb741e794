"""Greedy decoding and P(yes), for standard and reasoning models."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from PIL import Image
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from bcr_core.models import responses
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.answerer import Answer, Query
from bcr_core.models.inference.prompt_batch import Turn, create_prompt_batch
from bcr_core.models.inference.tower import ImageFeatures, encode_image
from bcr_core.models.responses import ANSWER_START, THINK_END, THINK_START
from bcr_core.models.yes_no import MAX_MARKUP_TOKENS, is_markup

MAX_BATCH_IMAGES = 6
MAX_BATCH_TOKENS = 4096  # image tokens per batch, which bounds the KV cache: 2 GB for LLaVA-1.5


@dataclass
class Generation:
    """One turn's greedy answer."""

    tokens: list[int] = field(default_factory=list)  # including the end token
    p_tracked: float = 0.0  # the maximum over positions of the total probability of `tracked_ids`
    p_yes: float | None = None  # at the first token that is not markup
    is_finished: bool = False


def generate_answers(
    model: Adapter,
    image: ImageFeatures,
    turns: Sequence[Turn],
    limits: Sequence[int],
    process_logits: Callable[[Tensor], Tensor] | None = None,
    stop_text: str | None = None,
    tracked_ids: Tensor | None = None,
) -> list[Generation]:
    """Return one `Generation` per turn, of at most `limits` tokens.

    `process_logits` maps logits [..., vocabulary] to scores. Decoding also stops at `stop_text`.
    `tracked_ids` are the token ids for `Generation.p_tracked`.
    """
    return _Decoder(model, turns, limits, process_logits, stop_text, tracked_ids).decode_turns([image])[0]


def generate_per_image(
    model: Adapter, images: Sequence[ImageFeatures], turns: Sequence[Turn], limits: Sequence[int]
) -> list[list[Generation]]:
    """Return generations [image][turn]. Images with the same placeholder and view shape are decoded in one batch."""
    indices_by_layout = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_layout[image.views.placeholder, image.views.pixels.shape].append(index)
    answers: dict[int, list[Generation]] = {}
    for (placeholder, _), indices in indices_by_layout.items():
        size = max(1, min(MAX_BATCH_IMAGES, MAX_BATCH_TOKENS // len(model.tokenize_text(placeholder))))
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            decoded = _Decoder(model, turns, limits).decode_turns([images[index] for index in batch])
            answers.update(zip(batch, decoded, strict=True))
    return [answers[index] for index in range(len(images))]


@dataclass
class _Decoder:
    """Batched greedy decoding. A turn is dropped from the batch once it has finished for every image."""

    model: Adapter
    turns: Sequence[Turn]
    limits: Sequence[int]
    process_logits: Callable[[Tensor], Tensor] | None = None
    stop_text: str | None = None
    tracked_ids: Tensor | None = None

    @torch.no_grad()
    def decode_turns(self, images: Sequence[ImageFeatures]) -> list[list[Generation]]:
        """Return generations [image][turn]."""
        batch = create_prompt_batch(self.model, images[0].views, self.turns)
        logits = batch.prefill_cache(*(batch.compute_features(image.tokens, image.views) for image in images))
        rows = [[Generation() for _ in self.turns] for _ in images]
        active_turns = list(range(len(self.turns)))
        while True:
            scores = logits  # [image, active turn, vocabulary]
            if self.process_logits:
                scores = self.process_logits(scores)
            elif self.model.generation_config.repetition_penalty not in (None, 1.0):
                self._penalise_repeats(scores, batch.prompts, rows, active_turns)
            for row, row_scores, row_tokens in zip(rows, scores, scores.max(-1).indices.tolist(), strict=True):
                for turn, turn_scores, token in zip(active_turns, row_scores, row_tokens, strict=True):
                    if not row[turn].is_finished:
                        self._append_token(row[turn], token, turn_scores, self.limits[turn])
            active_turns = [turn for turn in active_turns if not all(row[turn].is_finished for row in rows)]
            if not active_turns:
                return rows
            tokens = torch.tensor(
                [[row[turn].tokens[-1] for turn in active_turns] for row in rows], device=self.model.device
            )
            logits = batch.decode_step(active_turns, tokens)

    def _penalise_repeats(
        self, scores: Tensor, prompts: list[list[int]], rows: list[list[Generation]], active_turns: list[int]
    ) -> None:
        """Apply the checkpoint's repetition penalty to `scores` in place, as stock `generate` does when greedy."""
        apply_penalty = RepetitionPenaltyLogitsProcessor(self.model.generation_config.repetition_penalty)
        for row, row_scores in zip(rows, scores, strict=True):
            for turn, turn_scores in zip(active_turns, row_scores, strict=True):
                input_ids = [*prompts[turn], *self.turns[turn].prefix, *row[turn].tokens]
                turn_scores.copy_(apply_penalty(torch.tensor([input_ids], device=scores.device), turn_scores[None])[0])

    def _append_token(self, answer: Generation, token: int, scores: Tensor, limit: int) -> None:
        answer.tokens.append(token)
        if self.tracked_ids is not None:
            answer.p_tracked = max(answer.p_tracked, float(scores.float().softmax(-1)[self.tracked_ids].sum()))
        is_end_token = token in self.model.end_tokens
        if answer.p_yes is None and (is_end_token or not self._is_markup(answer.tokens)):
            answer.p_yes = float(self.model.compute_yes_margin(scores).sigmoid())
        reached_limit = answer.p_yes is not None and len(answer.tokens) >= limit
        reached_stop_text = self.stop_text is not None and self.stop_text in self.model.tokenizer.decode(
            answer.tokens[-12:]
        )
        answer.is_finished = is_end_token or reached_limit or reached_stop_text

    def _is_markup(self, tokens: list[int]) -> bool:
        """Return whether `tokens` are only a reasoning model's markup tags."""
        return self.model.thinks and len(tokens) <= MAX_MARKUP_TOKENS and is_markup(self.model.tokenizer.decode(tokens))


def build_direct_turn(model: Adapter, prompt: str, continuation: Sequence[int] = ()) -> Turn:
    """Return a turn whose prefix makes a reasoning model skip its reasoning, for use in losses."""
    prefix = model.tokenize_text(THINK_START + THINK_END + ANSWER_START) if model.thinks else []
    return Turn(prompt, tuple(prefix), tuple(continuation))


def decode_generation(model: Adapter, generation: Generation) -> str:
    """Return the text of `generation` without markup."""
    return responses.strip_markup(model.tokenizer.decode(generation.tokens, skip_special_tokens=True))


@dataclass
class AdapterAnswerer:
    """The `Answerer` for an `Adapter`. All prompts share one copy of each image's tokens."""

    model: Adapter

    @property
    def id(self) -> str:
        return self.model.spec.id

    def encode_image(self, image: Image.Image, like: ImageFeatures | None = None) -> ImageFeatures:
        """Return the vision features of `image`, reusing those of views that equal the views of `like`."""
        return encode_image(self.model, image, like)

    def answer_queries(self, images: Sequence[ImageFeatures], queries: Sequence[Query]) -> list[list[Answer]]:
        """Return answers [image][query]."""
        if not queries:
            return [[] for _ in images]
        if self.model.thinks:
            return [self._answer_after_reasoning(image, queries) for image in images]
        turns = [Turn(query.prompt) for query in queries]
        rows = generate_per_image(self.model, images, turns, [query.max_tokens for query in queries])
        return [[self._build_answer(generation) for generation in row] for row in rows]

    def _answer_after_reasoning(self, image: ImageFeatures, queries: Sequence[Query]) -> list[Answer]:
        """Return one answer per query; it is empty if the reasoning exceeds `MAX_THINKING_TOKENS`."""
        model = self.model
        turns = [Turn(query.prompt) for query in queries]
        limits = [responses.MAX_THINKING_TOKENS] * len(turns)
        texts = [
            model.tokenizer.decode(reasoning.tokens)
            for reasoning in generate_answers(model, image, turns, limits, stop_text=THINK_END)
        ]
        for index, text in enumerate(texts):
            if THINK_END in text:
                prefix = text.partition(THINK_END)[0] + THINK_END + ANSWER_START
                turns[index] = Turn(queries[index].prompt, tuple(model.tokenize_text(prefix)))
        answers = generate_answers(model, image, turns, [query.max_tokens for query in queries])
        return [
            Answer(None, None) if THINK_START in text and THINK_END not in text else self._build_answer(answer)
            for text, answer in zip(texts, answers, strict=True)
        ]

    def _build_answer(self, generation: Generation) -> Answer:
        text = responses.extract_final_text(decode_generation(self.model, generation))
        is_empty = text is None and generation.tokens[-1] in self.model.end_tokens
        return Answer(text, None if is_empty else generation.p_yes)
