"""BLIP-2 and InstructBLIP: one view resized to a square, pooled by a Q-Former."""

from collections.abc import Iterable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from bcr_core.models.adapters.base import Adapter, Rotation
from bcr_core.models.chat import strip_control_tokens
from bcr_core.models.views import View, Views, build_raster_cells


class Blip2(Adapter):
    """The image features are the Q-Former's 32 query outputs, independent of the prompt."""

    template = "Question: {} Answer:"  # BLIP-2 has no chat template; this is its paper's prompt
    replayable = False  # T5 reads its attention mask on the host

    def build_views(self, image: Image.Image) -> Views:
        pixels = self.preprocess_image(image)["pixel_values"].to(self.device)
        side = pixels.shape[-1]
        placeholder = str(self.processor.image_token) * self.hf_model.config.num_query_tokens
        layout = [View.resize_image(image.size, (side, side))]
        return Views(pixels, layout, build_raster_cells(side // self.patch, cls=True), self.patch, placeholder)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.hf_model.vision_model.encoder.layers

    def embed_patches(self, pixels: Tensor, views: Views) -> Tensor:
        return self.hf_model.vision_model.embeddings(pixels.to(self.dtype))

    def compute_qkv(self, block: Any, hidden: Tensor, rotation: Rotation) -> Iterable[Tensor]:
        fused = block.self_attn.qkv(block.layer_norm1(hidden))
        return fused.unflatten(-1, (3, block.self_attn.num_heads, -1)).unbind(1)

    def finish_block(self, block: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + block.self_attn.projection(attended)
        return hidden + block.mlp(block.layer_norm2(hidden))

    def apply_connector(self, tokens: Tensor, views: Views, prompt: Tensor | None = None) -> Tensor:
        queries = self.hf_model.query_tokens
        text = {"input_ids": prompt} if self.reads_prompt else {}
        normed = self.hf_model.vision_model.post_layernorm(tokens)
        query_outputs = self.hf_model.qformer(query_embeds=queries, encoder_hidden_states=normed, **text)[0]
        return self.hf_model.language_projection(query_outputs[0, : queries.shape[1]].to(self.dtype))

    @property
    def language_model(self) -> Any:
        model = self.hf_model.language_model
        return model if model.config.is_encoder_decoder else model.base_model

    @property
    def generation_config(self) -> Any:
        return self.hf_model.language_model.generation_config

    def format_prompt(self, prompt: str) -> str:
        return self.template.format(strip_control_tokens(prompt, self.tokenizer))

    def tokenize_prompt(self, prompt: str, views: Views) -> list[int]:
        return self.tokenize_text(views.placeholder) + self.tokenizer.encode(self.format_prompt(prompt))


class InstructBlip(Blip2):
    """Its Q-Former also reads the prompt, so each prompt has image features of its own."""

    template = "{}"
    reads_prompt = True
    replayable = True

    def tokenize_connector_prompt(self, prompt: str) -> Tensor | None:
        ids = self.processor.qformer_tokenizer.encode(prompt, truncation=True, max_length=512)
        return torch.tensor([ids], device=self.device)
