"""Gradient checkpointing, for passes whose activations exceed the memory budget.

A checkpointed block stores only its input and is recomputed in the backward pass. The gradient is unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bcr_core.models.adapters.base import Adapter

# An upper bound on the activations saved per token and block, in multiples of the hidden size.
# Llama 7B saves about 20, and Qwen2.5 7B, with its wide feed-forward layers, about 26.
ACTIVATION_FACTOR = 28


def should_checkpoint(model: Adapter, hidden: Tensor, blocks: int) -> bool:
    """Return whether the activations of `hidden` [..., width] in `blocks` blocks exceed the model's budget."""
    saved_bytes = hidden.numel() * hidden.element_size() * blocks * ACTIVATION_FACTOR
    return hidden.requires_grad and saved_bytes > model.activation_budget_gb * 1e9


def wrap_with_checkpointing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with checkpointing. The models are deterministic, so the RNG state is not preserved."""
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def enable_checkpointing(blocks: nn.ModuleList) -> Iterator[None]:
    """Checkpoint `blocks` within the context. The option in transformers needs training mode, which enables dropout."""
    for block in blocks:
        block.forward = wrap_with_checkpointing(block.forward)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for block in blocks:
            del block.forward
