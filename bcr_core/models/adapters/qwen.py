"""Qwen2.5-VL, Qwen3-VL and GLM-4.1V: one view near the image's size, rotary positions, tokens in 2 x 2 groups.

Qwen2.5-VL's tower sorts its tokens by window. Here an attention mask implements the windows instead, which is
equivalent and lets any subset of tokens run.
"""

from collections.abc import Iterable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from bcr_core.errors import LoadError
from bcr_core.models.adapters.base import Adapter, Rotation
from bcr_core.models.loading.specs import ModelSpec
from bcr_core.models.responses import THINK_START
from bcr_core.models.views import View, Views

MAX_IMAGE_TOKENS = 1024  # the stock limit is 12 MP or more, whose gradients exceed GPU memory


class Qwen(Adapter):
    """Most blocks attend within windows, and a merger turns each 2 x 2 group into one feature."""

    frames_per_image = 1  # the processor multiplies an image's pixel count by this before applying its limit

    def build_views(self, image: Image.Image) -> Views:
        limits = self.image_processor.size
        max_pixels = MAX_IMAGE_TOKENS * (self.patch * self.image_processor.merge_size) ** 2
        pixel_limit = min(limits["longest_edge"], max_pixels * self.frames_per_image)
        processed = self.preprocess_image(
            image, size={"shortest_edge": limits["shortest_edge"], "longest_edge": pixel_limit}
        )
        grid = processed["image_grid_thw"]
        pixels = self._unpatchify(processed["pixel_values"], grid).to(self.device)
        height, width = pixels.shape[-2:]
        layout = [View.resize_image(image.size, (width, height))]
        cells = get_vision_position_ids(grid, self.image_processor.merge_size)
        placeholder = self.processor.replace_image_token(processed, 0)
        extra = {"grid": grid, **self.precompute_layout(cells.to(self.device), grid)}
        return Views(pixels, layout, cells, self.patch, placeholder, extra)

    def _unpatchify(self, patches: Tensor, grid: Tensor) -> Tensor:
        """Return the image [1, 3, height, width] for the processor's `patches` [token, 3 * frames * patch * patch]."""
        _, rows, columns = grid[0].tolist()
        merge = self.image_processor.merge_size
        grouped = patches.view(rows // merge, columns // merge, merge, merge, 3, -1, self.patch, self.patch)
        first_frame = grouped[..., 0, :, :]
        return first_frame.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * self.patch, columns * self.patch)

    def precompute_layout(self, cells: Tensor, grid: Tensor) -> dict[str, Any]:
        """Return the entries of `Views.extra` that depend only on the view's size."""
        window = cells // (self.tower.window_size // self.patch)
        return {"cells": cells, "windows": (window[:, None] == window).all(-1)}

    @property
    def tower(self) -> Any:
        """The vision model, with its merger."""
        return self.hf_model.model.visual

    @property
    def blocks(self) -> nn.ModuleList:
        return self.tower.blocks

    def embed_patches(self, pixels: Tensor, views: Views) -> Tensor:
        processor = self.image_processor
        patches, _, _ = processor.patchify(pixels, self.patch, processor.merge_size, processor.temporal_patch_size)
        return self.tower.patch_embed(patches[0])[None]

    def get_rotary_embedding(self, views: Views) -> Rotation:
        return self.tower.rotary_emb(views.pixels.new_empty(0, dtype=self.dtype), views.extra["cells"])

    def compute_qkv(self, block: Any, hidden: Tensor, rotation: Rotation) -> Iterable[Tensor]:
        assert rotation is not None
        fused = block.attn.qkv(block.norm1(hidden))
        q, k, v = fused.unflatten(-1, (3, block.attn.num_heads, -1)).unbind(1)
        return *apply_rotary_pos_emb_vision(q, k, *rotation), v

    def get_attention_mask(self, number: int, views: Views) -> Tensor | None:
        return None if number - 1 in self.tower.fullatt_block_indexes else views.extra["windows"]

    def finish_block(self, block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + block.attn.proj(attended)
        return hidden + block.mlp(block.norm2(hidden))

    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        return self.tower.merger(tokens[0])

    def get_position_ids(self, ids: Tensor, views: Views) -> Tensor:
        is_image = (ids == self.hf_model.config.image_token_id).long()
        positions, _ = self.hf_model.model.get_rope_index(ids[None], is_image[None], image_grid_thw=views.extra["grid"])
        return positions[:, 0]


class Qwen3(Qwen):
    """Qwen's layout without windows, with interpolated position embeddings and DeepStack.

    DeepStack adds the features of some inner vision blocks to the outputs of the language model's first layers. Tokens
    and features therefore hold those blocks' values and then the last block's, concatenated along the width.
    """

    replayable = False  # the language model adds DeepStack features through a boolean mask, which syncs with the host

    def __init__(self, spec: ModelSpec, hf_model: Any, processor: Any) -> None:
        super().__init__(spec, hf_model, processor)
        self.connector_blocks = (*(index + 1 for index in self.tower.deepstack_visual_indexes), self.last_block)
        if self.format_prompt("?").rstrip().endswith(THINK_START):
            raise LoadError(f"{spec.id} is a Thinking checkpoint; pass it as --judge, or use its Instruct variant.")

    def precompute_layout(self, cells: Tensor, grid: Tensor) -> dict[str, Any]:
        indices, weights = get_vision_interpolation_indices_and_weights(
            grid.to(self.device),
            num_grid_per_side=self.tower.num_grid_per_side,
            mode=self.tower.interpolation_mode,
            align_corners=self.tower.interpolation_align_corners,
            spatial_merge_size=self.tower.spatial_merge_size,
        )
        return {"cells": cells, "position_embeddings": (self.tower.pos_embed(indices) * weights[..., None]).sum(1)}

    def embed_patches(self, pixels: Tensor, views: Views) -> Tensor:
        return super().embed_patches(pixels, views) + views.extra["position_embeddings"].to(self.dtype)

    def get_attention_mask(self, number: int, views: Views) -> Tensor | None:
        return None

    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        mergers = [*self.tower.deepstack_merger_list, self.tower.merger]
        outputs = tokens[0].chunk(len(mergers), -1)
        return torch.cat([merger(output.contiguous()) for merger, output in zip(mergers, outputs, strict=True)], -1)

    def split_features(self, features: Tensor, is_image: Tensor) -> tuple[Tensor, dict[str, Any]]:
        *deepstack, embeddings = features.chunk(len(self.connector_blocks), -1)
        return embeddings, {
            "visual_pos_masks": is_image.expand(len(features), -1),
            "deepstack_visual_embeds": [level.flatten(0, 1) for level in deepstack],
        }


class Glm(Qwen):
    """Qwen's layout without windows, with learnt positions beside the rotary ones."""

    frames_per_image = 2
    thinks = True

    def precompute_layout(self, cells: Tensor, grid: Tensor) -> dict[str, Any]:
        zeros = torch.zeros(len(cells), self.tower.config.hidden_size, device=self.device, dtype=self.dtype)
        lengths = torch.tensor([len(cells)], device=self.device)
        embeddings = self.tower.embeddings(zeros, lengths, grid.to(self.device), cells[:, 0], cells[:, 1])
        return {"cells": cells, "position_embeddings": embeddings}

    def embed_patches(self, pixels: Tensor, views: Views) -> Tensor:
        return self.tower.post_conv_layernorm(super().embed_patches(pixels, views)) + views.extra["position_embeddings"]

    def get_attention_mask(self, number: int, views: Views) -> Tensor | None:
        return None

    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        merge = self.image_processor.merge_size
        groups = self.tower.post_layernorm(tokens[0]).unflatten(0, (-1, merge, merge)).permute(0, 3, 1, 2)
        return self.tower.merger(self.tower.downsample(groups).flatten(1))
