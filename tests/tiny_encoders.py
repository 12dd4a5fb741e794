"""Tiny, randomly initialised instances of the catalogue's encoder classes."""

import torch
import transformers

from bcr_core.models.encoders.standalone import FAMILIES

GEOMETRY = {  # the published image and patch sizes
    "siglip-base": (224, 16),
    "dinov2-small": (518, 14),
    "clip-large-336": (336, 14),
    "siglip-so400m": (384, 14),
    "siglip2-base": (224, 16),
    "siglip2-so400m": (384, 16),
    "clip-base": (224, 16),
}


def build_tiny_encoder(spec):
    model_class = getattr(transformers, FAMILIES[spec.family][0])
    image_size, patch_size = GEOMETRY[spec.id]
    config = model_class.config_class(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=image_size,
        patch_size=patch_size,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return model_class(config)
