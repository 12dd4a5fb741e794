"""A mapper's scores on held-out images, with the mean tokens as the baseline."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core.events import EventGenerator, Status
from bcr_core.methods.ghost.encoding import encode_victim_tokens
from bcr_core.methods.ghost.mapper import Mapper
from bcr_core.methods.ghost.pairs import ImagePairs, load_pairs
from bcr_core.methods.ghost.questions import format_questions
from bcr_core.methods.ghost.settings import CLASSES
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.inference.generation import build_direct_turn
from bcr_core.models.inference.prompt_batch import create_prompt_batch

PROBE_OBJECTS = ("person", "car", "chair", "dog", *CLASSES[:4])  # common objects too, so that not every answer is no


def evaluate_mapper(
    model: Adapter, mapper: Mapper, held_out: Sequence[ImagePairs], mean_tokens: Tensor
) -> EventGenerator[dict[str, float]]:
    """Return the mapper's scores, and under "..._of_mean" those of `mean_tokens` [token, width].

    "error" is the mean squared error over all versions of the images, and "pooled_error" that of the tokens' mean over
    positions. "agreement" is the fraction of yes/no answers that equal those for the uncropped image's true tokens.
    The other keys are from `count_answer_changes`, with `predict_near` from each image to the next one's embedding.
    """
    views, _ = encode_victim_tokens(model, Image.new("RGB", (1, 1)), mapper.preprocessing)
    batch = create_prompt_batch(
        model, views, [build_direct_turn(model, format_questions(name)[1]) for name in PROBE_OBJECTS]
    )

    @torch.no_grad()
    def compute_margins(tokens: Tensor) -> Tensor:
        return model.compute_yes_margin(torch.cat(batch.compute_logits_from_features([tokens] * len(PROBE_OBJECTS))))

    mean_tokens = mean_tokens.to(model.device)
    baseline_answers = compute_margins(mean_tokens) > 0
    rows = []
    true_margins = []
    mapped_margins = []
    for index, pairs in enumerate(held_out):
        yield Status(f"Evaluating held-out image {index + 1} of {len(held_out)}")
        embeddings, tokens = (tensor.to(model.device).float() for tensor in load_pairs(pairs))
        (next_embedding,), _ = load_pairs(held_out[(index + 1) % len(held_out)][:1])
        with torch.no_grad():
            predicted = mapper(embeddings)
            mapped_margins.append(
                compute_margins(mapper.predict_near(next_embedding.to(model.device), embeddings[0], tokens[0]))
            )
        true_margins.append(compute_margins(tokens[0]))
        mapper_scores = _compute_scores(
            predicted, tokens, (compute_margins(predicted[0]) > 0) == (true_margins[-1] > 0)
        )
        baseline_scores = _compute_scores(
            mean_tokens.expand_as(tokens), tokens, baseline_answers == (true_margins[-1] > 0)
        )
        rows.append(mapper_scores | {f"{name}_of_mean": value for name, value in baseline_scores.items()})
    changes = count_answer_changes(
        torch.stack(true_margins), torch.stack(true_margins).roll(-1, 0), torch.stack(mapped_margins)
    )
    return {name: fmean(row[name] for row in rows) for name in rows[0]} | changes


def count_answer_changes(start: Tensor, end: Tensor, mapped: Tensor) -> dict[str, float]:
    """Return question counts from the log-odds of yes [image pair, question] for two images and the mapped tokens.

    "differing" counts the answers that differ between `start` and `end`. Of those, "right" counts where `mapped` gives
    the answer of `end`, and "right_way" where it moves the log-odds towards `end`.
    """
    differing = (start > 0) != (end > 0)
    is_correct = (mapped > 0) == (end > 0)
    has_correct_sign = (mapped - start) * (end - start) > 0
    return {
        "differing": int(differing.sum()),
        "right": int(is_correct[differing].sum()),
        "right_way": int(has_correct_sign[differing].sum()),
    }


def _compute_scores(predicted: Tensor, tokens: Tensor, agreement: Tensor) -> dict[str, float]:
    return {
        "error": F.mse_loss(predicted, tokens).item(),
        "pooled_error": F.mse_loss(predicted.mean(1), tokens.mean(1)).item(),
        "agreement": agreement.float().mean().item(),
    }


def format_scores(scores: dict[str, Any]) -> str:
    """Return a three-sentence summary of the result of `MapperTrainer.fit_mapper`."""
    return (
        "Fitted on {pairs} versions of {photos} images. On {held_out} held-out images: "
        "error {error:.3g} (the mean tokens: {error_of_mean:.3g}), "
        "averaged over positions {pooled_error:.3g} ({pooled_error_of_mean:.3g}), "
        "yes/no agreement with {victim} {agreement:.0%} ({agreement_of_mean:.0%}). "
        "Between consecutive held-out images, {differing} answers differ: "
        "the mapped tokens give {right} correctly, and move {right_way} in the correct direction."
    ).format(**scores)
