"""SmolVLM (Idefics3) and SmolVLM2: one square view, or tiles followed by the global view."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

from bcr_core.images.boxes import Size
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.views import View, Views, build_raster_cells


class SmolVlm(Adapter):
    """SigLIP's tower, a pixel shuffle that outputs 64 features per view, and a small Llama."""

    def build_views(self, image: Image.Image) -> Views:
        processed = self.preprocess_image(image, return_row_col_info=True)
        pixels = processed["pixel_values"][0].to(self.device)
        side = pixels.shape[-1]
        layout = self._compute_layout(image.size, side, int(processed["rows"][0][0]), int(processed["cols"][0][0]))
        placeholder = self.processor.replace_image_token(processed, 0)
        return Views(pixels, layout, build_raster_cells(side // self.patch), self.patch, placeholder)

    def _compute_layout(self, size: Size, side: int, rows: int, columns: int) -> list[View]:
        """Return the views. The processor resizes to its longest edge, the tile grid, then the global view."""
        shape = torch.empty(size[::-1], device="meta")
        height, width = get_resize_output_image_size(shape, self.image_processor.size["longest_edge"])
        sizes = [(width, height)]
        if rows:
            sizes.append((columns * side, rows * side))
        tiled = View.resize_image(size, *sizes)
        tiles = [tiled.with_window(column * side, row * side, side) for row in range(rows) for column in range(columns)]
        return [*tiles, View.resize_image(size, *sizes, (side, side))]

    @property
    def blocks(self) -> nn.ModuleList:
        return self.hf_model.model.vision_model.encoder.layers

    def embed_patches(self, pixels: Tensor, views: Views) -> Tensor:
        embeddings = self.hf_model.model.vision_model.embeddings  # views are never padded, so positions run in order
        patches = embeddings.patch_embedding(pixels.to(self.dtype)).flatten(2).transpose(1, 2)
        return patches + embeddings.position_embedding.weight

    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        return self.hf_model.model.connector(self.hf_model.model.vision_model.post_layernorm(tokens)).flatten(0, 1)

    @property
    def language_model(self) -> Any:
        return self.hf_model.model.text_model
