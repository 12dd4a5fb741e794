"""Gemma 3: one resized view through SigLIP, average-pooled to 256 features."""

from typing import Any

from PIL import Image
from torch import Tensor, nn

from bcr_core.models.adapters.base import Adapter
from bcr_core.models.loading.specs import ModelSpec
from bcr_core.models.views import View, Views, build_raster_cells


class Gemma3(Adapter):
    """The embedding module scales word embeddings itself; image features enter unscaled."""

    has_bidirectional_image = True

    def __init__(self, spec: ModelSpec, hf_model: Any, processor: Any) -> None:
        super().__init__(spec, hf_model, processor)
        self.sliding_window = hf_model.config.text_config.sliding_window

    def build_views(self, image: Image.Image) -> Views:
        pixels = self.preprocess_image(image, do_pan_and_scan=False)["pixel_values"].to(self.device)
        side = pixels.shape[-1]
        layout = [View.resize_image(image.size, (side, side))]
        return Views(
            pixels, layout, build_raster_cells(side // self.patch), self.patch, self.processor.full_image_sequence
        )

    @property
    def blocks(self) -> nn.ModuleList:
        return self.hf_model.model.vision_tower.encoder.layers

    def embed_patches(self, pixels: Tensor, views: Views) -> Tensor:
        return self.hf_model.model.vision_tower.embeddings(pixels.to(self.dtype))

    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        return self.hf_model.model.multi_modal_projector(self.hf_model.model.vision_tower.post_layernorm(tokens))[0]
