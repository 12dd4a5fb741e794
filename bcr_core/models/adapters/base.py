"""The adapter interface. Its defaults implement a CLIP-like tower and a decoder-only language model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from bcr_core.images.boxes import Box, Size
from bcr_core.models.chat import build_conversation, get_end_tokens, strip_control_tokens
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.models.views import Views
from bcr_core.models.yes_no import compute_yes_margin, get_yes_no_ids

Rotation = tuple[Tensor, Tensor] | None  # cosines and sines of rotary positions, [token, head size]


class Adapter(ABC):
    """A vision-language model in three differentiable parts: the tower, the connector and the language model."""

    reads_prompt = False  # whether `apply_connector` depends on the prompt
    replayable = True  # whether the connector and language model run without host syncs, as CUDA graphs require
    thinks = False  # whether the model reasons before it answers
    has_bidirectional_image = False  # whether the language model's image tokens also attend to later image tokens
    sliding_window: int | None = None  # in tokens, for the language model's "sliding_attention" layers

    def __init__(self, spec: ModelSpec, hf_model: Any, processor: Any) -> None:
        self.spec = spec
        self.hf_model = hf_model
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.image_processor = processor.image_processor
        self.device: torch.device = hf_model.device
        self.dtype: torch.dtype = next(self.blocks.parameters()).dtype
        self.last_block = spec.depth - spec.unread  # 1-based; the last block that the connector reads
        self.connector_blocks: tuple[int, ...] = (self.last_block,)  # their outputs, concatenated, are its input
        self.patch: int = hf_model.config.vision_config.patch_size

    @cached_property
    def activation_budget_gb(self) -> float:
        """The activation memory limit of one pass: a quarter of the memory not used by the weights.

        The tower and the language model each have this budget; auxiliary models and CUDA graphs use the remainder.
        """
        return (hardware.get_memory_gb() - hardware.estimate_weights_gb(self.spec)) / 4

    # Preprocessing

    @abstractmethod
    def build_views(self, image: Image.Image) -> Views:
        """Return the stock processor's output for `image`, with the geometry of each view."""

    @classmethod
    def get_visible_box(cls, size: Size) -> Box:
        """Return the box of an image of `size` that the family's default preprocessing keeps. Needs no weights."""
        return Box(0, 0, *size)

    def preprocess_image(self, image: Image.Image, **options: Any) -> Any:
        """Return the stock image processor's output for `image`, with `options` overridden by `spec.processor`."""
        return self.image_processor(image, return_tensors="pt", **(options | self.spec.processor))

    # The tower

    @property
    @abstractmethod
    def blocks(self) -> nn.ModuleList:
        """The tower's transformer blocks."""

    @abstractmethod
    def embed_patches(self, pixels: Tensor, views: Views) -> Tensor:
        """Return the first block's input [view, token, width] for `pixels` [view, 3, height, width]."""

    def get_rotary_embedding(self, views: Views) -> Rotation:
        """Return the rotary embedding of a view's tokens, or None if the tower has none."""
        return None

    def compute_qkv(self, block: Any, hidden: Tensor, rotation: Rotation) -> Iterable[Tensor]:
        """Return queries, keys and values, each [token, head, head size], for the input `hidden` [token, width]."""
        attention = block.self_attn
        normed = block.layer_norm1(hidden)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        return [project(normed).unflatten(-1, (attention.num_heads, -1)) for project in projections]

    def get_attention_mask(self, number: int, views: Views) -> Tensor | None:
        """Return the boolean attention mask [token, token] of block `number`, or None for full attention."""
        return None

    def finish_block(self, block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        """Return the block's output from its input `hidden` and attention output `attended`, all [token, width]."""
        hidden = hidden + block.self_attn.out_proj(attended)
        return hidden + block.mlp(block.layer_norm2(hidden))

    # The connector

    @abstractmethod
    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        """Return the language model's input [feature, width] for the tower's `tokens` [view, token, width].

        `prompt` is the result of `tokenize_connector_prompt`.
        """

    def tokenize_connector_prompt(self, prompt: str) -> Tensor | None:
        """Return the token ids [1, token] of `prompt`, or None if the connector does not read it."""
        return None

    # The language model

    @property
    def language_model(self) -> Any:
        """The stack of layers without the vocabulary head; for an encoder-decoder, the whole model."""
        return self.hf_model.model.language_model

    @property
    def generation_config(self) -> Any:
        """The checkpoint's decoding settings."""
        return self.hf_model.generation_config

    @cached_property
    def end_tokens(self) -> list[int]:
        """The ids that end an answer."""
        return get_end_tokens(self.generation_config, self.tokenizer)

    def format_prompt(self, prompt: str) -> str:
        """Return `prompt` in the model's template, up to the start of the answer."""
        turn = build_conversation(strip_control_tokens(prompt, self.tokenizer))
        return self.processor.apply_chat_template(turn, add_generation_prompt=True)

    def tokenize_prompt(self, prompt: str, views: Views) -> list[int]:
        """Return the stock processor's token ids for `prompt`, without preprocessing the image again."""
        text = self.format_prompt(prompt)
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        text = text.replace(self.processor.image_token, views.placeholder)
        return self.tokenizer.encode(text, add_special_tokens=not has_bos)

    def get_position_ids(self, ids: Tensor, views: Views) -> Tensor:
        """Return the position ids [..., token] for one prompt's `ids` [token]."""
        return torch.arange(len(ids))

    def split_features(self, features: Tensor, is_image: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return input embeddings and language model kwargs for the connector's `features` [version, feature, width].

        `is_image` [token] is True at the image's tokens in the sequence.
        """
        return features, {}

    def tokenize_text(self, text: str) -> list[int]:
        """Return the token ids of `text`, without special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_answer(self, text: str) -> list[int]:
        """Return the token ids that the model generates for an answer that starts with `text`, without an end token.

        Leading whitespace in `text` is ignored. The first word follows a space unless the prompt ends in whitespace.
        SentencePiece adds that space itself, and would encode an explicit one as a separate token.
        """
        prompt = self.format_prompt("?")
        adds_space = self.tokenizer.tokenize("a")[0].startswith("▁")
        needs_space = not (adds_space or self.thinks or prompt[-1].isspace())
        return self.tokenize_text(" " * needs_space + text.lstrip()) if text.strip() else []

    @cached_property
    def yes_no_ids(self) -> tuple[Tensor, Tensor]:
        """The token ids of the variants of "yes", and of "no"."""
        return get_yes_no_ids(self.tokenizer, self.spec.id, self.device)

    def compute_yes_margin(self, logits: Tensor) -> Tensor:
        """Return the log-odds [...] of yes against no for `logits` [..., vocabulary]. Its sigmoid is P(yes)."""
        return compute_yes_margin(logits, *self.yes_no_ids)
