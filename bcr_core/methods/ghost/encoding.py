"""A mapper's input and target for one image: its embedding, and the victim's visual tokens."""

import torch
from PIL import Image
from torch import Tensor

from bcr_core.methods.configs.ghost import PreprocessingConfig
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.encoders.embedder import Embedder
from bcr_core.models.inference.tower import encode_image
from bcr_core.models.views import Views

NEUTRAL_QUESTION = "What is in the image?"  # for InstructBLIP's Q-Former, which is conditioned on the prompt


@torch.no_grad()
def encode_victim_tokens(model: Adapter, image: Image.Image, config: PreprocessingConfig) -> tuple[Views, Tensor]:
    """Return the victim's views of the resized image, and its language model's visual tokens [token, width]."""
    encoded = encode_image(model, _resize_to_square(image, config))
    tokens = model.apply_connector(encoded.tokens, encoded.views, model.tokenize_connector_prompt(NEUTRAL_QUESTION))
    return encoded.views, tokens


def encode_embedding(embedder: Embedder, image: Image.Image, config: PreprocessingConfig) -> Tensor:
    """Return the unnormalised image embedding, [embedding]."""
    return embedder.embed_image(_resize_to_square(image, config) if config.resizes_embedder_input else image)


def _resize_to_square(image: Image.Image, config: PreprocessingConfig) -> Image.Image:
    return image.resize((config.side, config.side), Image.Resampling[config.resampling])
