"""GHOST's search: optimise the image embedding until the victim answers yes to its mapped tokens."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core.errors import InputError, ModelError
from bcr_core.events import Step
from bcr_core.methods.ghost.encoding import encode_embedding, encode_victim_tokens
from bcr_core.methods.ghost.mapper import Mapper
from bcr_core.methods.ghost.questions import format_questions
from bcr_core.methods.ghost.settings import GhostSettings
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.encoders.embedder import Embedder
from bcr_core.models.inference.prompt_batch import Turn, create_prompt_batch
from bcr_core.models.responses import THINK_START


@dataclass
class Candidate:
    """An embedding [embedding] whose P(yes) is at least τ."""

    embedding: Tensor
    step: int


def compute_adv_loss(logits: Tensor, yes_ids: Tensor) -> Tensor:
    """Return -log P(yes) [...] from `logits` [..., vocabulary], summing the probabilities of `yes_ids`."""
    return -logits.log_softmax(-1).index_select(-1, yes_ids).logsumexp(-1)


def compute_clip_loss(embedding: Tensor, text_embeddings: Tensor) -> Tensor:
    """Return the mean cosine similarity of `embedding` [embedding] to `text_embeddings` [text, embedding].

    Minimising it keeps the decoder from generating the object.
    """
    return F.cosine_similarity(embedding[None], text_embeddings, dim=-1).mean()


def compute_reg_loss(embedding: Tensor, source_embedding: Tensor) -> Tensor:
    """Return the mean squared distance from `source_embedding`, as in the authors' code. The paper writes a sum."""
    return (embedding - source_embedding).square().mean()


def search_embedding(
    model: Adapter, embedder: Embedder, mapper: Mapper, image: Image.Image, object_name: str, settings: GhostSettings
) -> Iterator[Step | Candidate]:
    """Yield each step's event, followed by a `Candidate` if P(yes), averaged over all questions, is at least τ.

    Each step minimises the loss of one randomly sampled question.
    """
    config = settings.ghost
    source_embedding = encode_embedding(embedder, image, mapper.preprocessing)
    text_embeddings = embedder.embed_name(object_name)
    embedder.offload_model()
    views, tokens = encode_victim_tokens(model, image, mapper.preprocessing)
    _check_token_shape(model, mapper, source_embedding, tokens)
    prefix = tuple(model.tokenize_text(THINK_START)) if model.thinks else ()
    batch = create_prompt_batch(model, views, [Turn(question, prefix) for question in format_questions(object_name)])
    yes_ids, _ = model.yes_no_ids
    embedding = source_embedding.clone().requires_grad_()
    optimiser = torch.optim.AdamW([embedding], config.lr, config.betas, weight_decay=config.weight_decay)
    rng = random.Random(settings.seed)

    @torch.enable_grad()
    def take_step() -> tuple[dict[str, float], float]:
        """Update `embedding`, and return the loss terms and P(yes) before the update. Frees all activations."""
        mapped_tokens = mapper.predict_near(embedding, source_embedding, tokens.float())
        logits = torch.cat(batch.compute_logits_from_features([mapped_tokens] * len(batch.turns)))
        losses = compute_adv_loss(logits, yes_ids)
        terms = {
            "adv": losses[rng.randrange(len(losses))],
            "clip": config.lambda_clip * compute_clip_loss(embedding, text_embeddings),
            "reg": config.lambda_reg * compute_reg_loss(embedding, source_embedding),
        }
        (embedding.grad,) = torch.autograd.grad(torch.stack(list(terms.values())).sum(), embedding)
        if not embedding.grad.isfinite().all():
            raise ModelError("The search gradient is not finite; fit the mapper again, or lower --lr.")
        optimiser.step()
        return {name: term.item() for name, term in terms.items()}, (-losses).exp().mean().item()

    start_time = time.perf_counter()
    for step in range(1, settings.steps + 1):
        previous_embedding = embedding.detach().clone()
        terms, p_yes = take_step()
        yield Step("ghost", step, settings.steps, terms, time.perf_counter() - start_time, {"P(yes)": p_yes})
        if p_yes >= config.tau:
            yield Candidate(previous_embedding, step)


@torch.no_grad()
def _check_token_shape(model: Adapter, mapper: Mapper, embedding: Tensor, tokens: Tensor) -> None:
    shape = mapper(embedding[None])[0].shape
    if shape != tokens.shape:
        raise InputError(
            f"The mapper predicts tokens of shape {list(shape)} and {model.spec.id} expects {list(tokens.shape)}; "
            "change --model or --mapper."
        )
