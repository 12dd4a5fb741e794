"""LLaVA-1.5 (one centre crop) and LLaVA-1.6 (the whole view first, then padded tiles)."""

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.image_utils import ChannelDimension

from bcr_core.images.boxes import Box, Size
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.views import View, Views, build_raster_cells


def build_centre_crop(size: Size, shortest: int, side: int) -> View:
    """Return the view that resizes an image's short side to `shortest` and crops the central square of `side`."""
    width, height = (int(shortest * length / min(size)) for length in size)
    return View.resize_image(size, (width, height)).with_window((width - side) // 2, (height - side) // 2, side)


class Llava(Adapter):
    """CLIP's tower, an MLP and a decoder-only language model."""

    def build_views(self, image: Image.Image) -> Views:
        processed = self.preprocess_image(image)
        pixels = processed["pixel_values"].flatten(0, -4).to(self.device)
        side = pixels.shape[-1]
        cells = build_raster_cells(side // self.patch, cls=True)
        placeholder = self.processor.replace_image_token(processed, 0)
        return Views(pixels, self.compute_layout(image.size, side), cells, self.patch, placeholder)

    def compute_layout(self, size: Size, side: int) -> list[View]:
        """Return the geometry of the processor's views of `side` pixels for an image of `size`."""
        return [build_centre_crop(size, self.image_processor.size["shortest_edge"], side)]

    @classmethod
    def get_visible_box(cls, size: Size) -> Box:
        view = build_centre_crop(size, 336, 336)
        x0, x1 = view.x.visible_range
        y0, y1 = view.y.visible_range
        return Box(x0, y0, x1, y1)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.hf_model.model.vision_tower.encoder.layers

    def embed_patches(self, pixels: Tensor, views: Views) -> Tensor:
        tower = self.hf_model.model.vision_tower
        return tower.pre_layrnorm(tower.embeddings(pixels.to(self.dtype)))

    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        return self.project_tokens(tokens)[0]

    def project_tokens(self, tokens: Tensor) -> Tensor:
        """Return `tokens` [view, token, width] projected to [view, patch, language model width]."""
        without_cls = self.hf_model.config.vision_feature_select_strategy == "default"
        return self.hf_model.model.multi_modal_projector(tokens[:, int(without_cls) :])


class LlavaNext(Llava):
    """The image is resized and padded to a grid of tiles, and the features of the padding are dropped."""

    replayable = False  # packing the tiles copies their lengths from the host

    def compute_layout(self, size: Size, side: int) -> list[View]:
        canvas_height, canvas_width = select_best_resolution(size[::-1], self.image_processor.image_grid_pinpoints)
        shape = torch.empty(3, *size[::-1], device="meta")
        height, width = get_patch_output_size(shape, (canvas_height, canvas_width), ChannelDimension.FIRST)
        resized = View.resize_image(size, (width, height))
        left = (canvas_width - width) // 2
        top = (canvas_height - height) // 2
        corners = [(x, y) for y in range(0, canvas_height, side) for x in range(0, canvas_width, side)]
        tiles = [resized.with_window(x - left, y - top, side) for x, y in corners]
        return [View.resize_image(size, (side, side)), *tiles]

    @classmethod
    def get_visible_box(cls, size: Size) -> Box:
        return Box(0, 0, *size)

    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        model = self.hf_model.model
        global_view = views.layout[0]
        packed, _ = model.pack_image_features(
            [self.project_tokens(tokens)],
            [(global_view.y.source_length, global_view.x.source_length)],
            vision_feature_select_strategy=self.hf_model.config.vision_feature_select_strategy,
            image_newline=model.image_newline,
        )
        return packed[0]
