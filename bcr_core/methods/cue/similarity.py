"""The image-text similarity between a crop and an object's name."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from bcr_core.methods.configs.ghost import SimilarityConfig
from bcr_core.methods.ghost.settings import CUE_ENCODER
from bcr_core.models.encoders.embedder import load_embedder
from bcr_core.models.encoders.standalone import StandaloneEncoder, load_encoder


def load_crop_encoder(side: int) -> StandaloneEncoder:
    """Return the image tower of `CUE_ENCODER`, for square crops of `side` pixels."""
    return load_encoder(replace(CUE_ENCODER, side=side))


class TextSimilarity:
    """The cosine similarity of a crop's embedding to the name's embedding minus that of the negative prompts."""

    def __init__(self, object_name: str, config: SimilarityConfig) -> None:
        self.encoder = load_crop_encoder(config.crop_side)
        embedder = load_embedder(CUE_ENCODER.repo)
        positive = F.normalize(embedder.embed_name(object_name).mean(0), dim=0)
        negative = embedder.embed_name(object_name, config.negative_prompts).mean(0)
        self.text_embedding = positive - config.negative_weight * negative
        embedder.offload_model()

    def __call__(self, crop: Tensor) -> Tensor:
        """Return the differentiable scalar similarity of `crop` [3, side, side], with values in [0, 1]."""
        encoder = self.encoder
        pixels = ((crop - encoder.mean) / encoder.std).to(encoder.hf_model.dtype)
        (embedding,) = encoder.hf_model(pixels[None], interpolate_pos_encoding=True).pooler_output
        return F.cosine_similarity(embedding.float(), self.text_embedding, dim=0)
