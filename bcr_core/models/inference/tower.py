"""The block loop for every family's vision tower, on all tokens or on a subset with the others cached."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core.models.adapters.base import Adapter, Rotation
from bcr_core.models.inference.checkpointing import should_checkpoint, wrap_with_checkpointing
from bcr_core.models.views import Views

MAX_UNFUSED_KEYS = 1024
MAX_SCORES = 2**20  # attention scores per chunk, so that they stay in the CPU cache


@dataclass
class BlockOutput:
    """One block's outputs for the active tokens, with the views concatenated along the first dimension."""

    number: int  # 1-based
    output: Tensor  # [token, width]
    q: Tensor  # [token, head, head size]
    k: Tensor
    v: Tensor


@dataclass
class ImageFeatures:
    """An image's views and the connector's input for each."""

    views: Views
    tokens: Tensor  # [view, token, width]


def compute_attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """Return weights [head, query, key] for `q`, `k` [token, head, head size] and a boolean `mask` [query, key]."""
    scores = (q.transpose(0, 1) * q.shape[-1] ** -0.5) @ k.permute(1, 2, 0)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1)


def compute_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, save_memory: bool = False) -> Tensor:
    """Return the attention output [query, width] of one view, for `q`, `k` and `v` [token, head, head size]."""
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and len(k) <= MAX_UNFUSED_KEYS:
        # Twice as fast as the fused kernel here, but it saves the attention weights: gigabytes for many tiles.
        unfused = wrap_with_checkpointing(_compute_unfused_attention) if save_memory else _compute_unfused_attention
        attended = unfused(q, k, v, mask)
    else:
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, mask)[0]
    return attended.transpose(0, 1).flatten(1)


def _compute_unfused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Return the attention output [head, query, head size], in chunks of heads that fit the CPU cache."""
    heads = max(1, MAX_SCORES // max(1, len(q) * len(k)))
    parts = zip(q.split(heads, 1), k.split(heads, 1), v.split(heads, 1), strict=True)
    return torch.cat([compute_attention_weights(q, k, mask) @ v.transpose(0, 1) for q, k, v in parts])


def run_blocks(
    model: Adapter, views: Views, pixels: Tensor, cache: "TokenCache | None" = None, window: Tensor | None = None
) -> Iterator[BlockOutput]:
    """Yield each block's output lazily, so that blocks after the last one consumed do not run.

    `pixels` [view, 3, height, width] are some or all of the views. With `cache`, only its active tokens run.
    With `window`, token indices into a single view, other tokens are dropped and attention weights are detached.
    """
    hidden = model.embed_patches(pixels, views).flatten(0, 1)
    rotation = model.get_rotary_embedding(views)
    indices = cache.index if cache else window
    if indices is not None:
        hidden = hidden.index_select(0, indices)
        if rotation:  # rotary towers have one view, so `indices` index its tokens
            rotation = rotation[0][indices], rotation[1][indices]
    counts = cache.counts if cache else [len(hidden) // len(pixels)] * len(pixels)
    run_block = partial(_run_block, model, views, rotation, counts, cache, window)
    if should_checkpoint(model, hidden, len(model.blocks)):
        run_block = wrap_with_checkpointing(run_block)  # type: ignore[assignment]
    for number in range(1, len(model.blocks) + 1):
        block = run_block(number, hidden)
        hidden = block.output
        yield block


def _run_block(
    model: Adapter,
    views: Views,
    rotation: Rotation,
    counts: list[int],
    cache: "TokenCache | None",
    window: Tensor | None,
    number: int,
    hidden: Tensor,
) -> BlockOutput:
    """Return the block's output for `hidden` [token, width], which has `counts` tokens per view. Views are isolated."""
    block = model.blocks[number - 1]
    q, k, v = model.compute_qkv(block, hidden, rotation)
    view_mask = model.get_attention_mask(number, views)
    if window is not None:
        q, k = q.detach(), k.detach()
        view_mask = None if view_mask is None else view_mask[window][:, window]
    save_memory = len(counts) > 1 and hidden.requires_grad
    attended = []
    for view, (queries, keys, values) in enumerate(zip(q.split(counts), k.split(counts), v.split(counts), strict=True)):
        mask = view_mask
        if cache:
            active = cache.active_indices[view]
            keys = cache.keys[number - 1][view].index_copy(0, active, keys)
            values = cache.values[number - 1][view].index_copy(0, active, values)
            mask = None if view_mask is None else view_mask[active]
        attended.append(compute_attention(queries, keys, values, mask, save_memory))
    return BlockOutput(number, model.finish_block(block, hidden, torch.cat(attended)), q, k, v)


def compute_output_tokens(model: Adapter, views: Views, pixels: Tensor, cache: "TokenCache | None" = None) -> Tensor:
    """Return the connector's input [token, width]: the outputs of `model.connector_blocks`, concatenated."""
    blocks = islice(run_blocks(model, views, pixels, cache), model.last_block)
    return torch.cat([block.output for block in blocks if block.number in model.connector_blocks], -1)


@torch.no_grad()
def encode_image(model: Adapter, image: Image.Image, like: ImageFeatures | None = None) -> ImageFeatures:
    """Return the vision features of `image`, reusing those of views that equal the views of `like`."""
    views = model.build_views(image)
    cached_views = list(zip(like.views.pixels, like.tokens, strict=True)) if like else []
    tokens = []
    for index, pixels in enumerate(views.pixels):
        if index < len(cached_views) and torch.equal(pixels, cached_views[index][0]):
            tokens.append(cached_views[index][1])
        else:
            tokens.append(compute_output_tokens(model, views, pixels[None]))
    return ImageFeatures(views, torch.stack(tokens))


class TokenCache:
    """Every block's keys and values for entire views, so that only the active tokens are recomputed.

    Other tokens keep their values from the last `refresh_all`, which writes in place for captured CUDA graphs.
    """

    def __init__(self, model: Adapter, views: Views, active_mask: Tensor) -> None:
        """`active_mask` [view, token] selects the tokens to recompute."""
        self.model = model
        self.views = views
        self.active_indices = [
            view.nonzero()[:, 0].to(model.device) for view in active_mask
        ]  # indices within each view
        self.counts = [len(indices) for indices in self.active_indices]
        self.index = active_mask.flatten().nonzero()[:, 0].to(model.device)  # the same tokens, into [view * token]
        self.keys: list[Tensor] = []  # for each block [view, token, head, head size]
        self.values: list[Tensor] = []
        self.all_tokens = torch.empty(0)  # [view * token, width]

    @torch.no_grad()
    def refresh_all(self, pixels: Tensor) -> Tensor:
        """Recompute and cache all tokens of `pixels` [view, 3, height, width]. Return them as [view * token, width]."""
        is_first = not self.keys
        outputs = []
        for block in islice(run_blocks(self.model, self.views, pixels), self.model.last_block):
            keys = block.k.unflatten(0, (len(pixels), -1))
            values = block.v.unflatten(0, (len(pixels), -1))
            if is_first:
                self.keys.append(keys.contiguous())
                self.values.append(values.contiguous())
            else:
                self.keys[block.number - 1].copy_(keys)
                self.values[block.number - 1].copy_(values)
            if block.number in self.model.connector_blocks:
                outputs.append(block.output)
        tokens = torch.cat(outputs, -1)
        self.all_tokens = tokens if is_first else self.all_tokens.copy_(tokens)
        return self.all_tokens

    def compute_tokens(self, pixels: Tensor) -> Tensor:
        """Return tokens [view * token, width]: active ones recomputed from `pixels`, the others from the cache."""
        return self.all_tokens.index_copy(0, self.index, compute_output_tokens(self.model, self.views, pixels, self))
