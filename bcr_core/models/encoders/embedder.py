"""The joint image-text embedding model of GHOST's search: CLIP or SigLIP."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from bcr_core.errors import LoadError
from bcr_core.models.loading import hardware
from bcr_core.models.loading.hub import load_pretrained
from bcr_core.text.prompts import format_prompt

TEMPLATES = ("a photo of {a_name}", "a picture of {a_name}", "an image with {a_name} in it", "{a_name}")
NO_OFFLOAD_MIN_GB = 40  # GPU memory that holds a 7B victim, the embedder and the decoder together


def get_offload_device() -> torch.device:
    """Return the device that stores GHOST's embedder and decoder while the victim model runs."""
    return hardware.get_device() if hardware.get_memory_gb() >= NO_OFFLOAD_MIN_GB else torch.device("cpu")


class Embedder:
    """A CLIP or SigLIP checkpoint. Each call moves it to the compute device, also after `offload_model`."""

    def __init__(self, hf_model: Any, processor: Any) -> None:
        self.hf_model = hf_model
        self.processor = processor

    @property
    def width(self) -> int:
        """The embedding dimension."""
        return getattr(self.hf_model.config, "projection_dim", None) or self.hf_model.config.vision_config.hidden_size

    @torch.no_grad()
    def embed_image(self, image: Image.Image) -> Tensor:
        """Return the embedding [width] of `image`, unnormalised as unCLIP expects."""
        hf_model = self.hf_model.to(hardware.get_device())
        pixels = self.processor(images=image, return_tensors="pt")["pixel_values"]
        output = hf_model.get_image_features(pixel_values=pixels.to(hf_model.device, hf_model.dtype))
        return output.pooler_output[0].float()

    @torch.no_grad()
    def embed_name(self, name: str, templates: Sequence[str] = TEMPLATES) -> Tensor:
        """Return the unit-norm embeddings [template, width] of `name` formatted with each of `templates`."""
        hf_model = self.hf_model.to(hardware.get_device())
        length = hf_model.config.text_config.max_position_embeddings  # SigLIP was trained on fully padded text
        text = [format_prompt(template, name) for template in templates]
        ids = self.processor(text=text, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        output = hf_model.get_text_features(**ids.to(hf_model.device))
        return F.normalize(output.pooler_output.float(), dim=-1)

    def offload_model(self) -> None:
        """Move the model to the offload device until the next call."""
        self.hf_model.to(get_offload_device())


def load_embedder(repo: str) -> Embedder:
    """Return the embedder for `repo`, a Hub ID or a directory. The most recent one is cached."""
    return _load_cached_embedder(repo)


@lru_cache(maxsize=1)
def _load_cached_embedder(repo: str) -> Embedder:
    def load_checkpoint(**hub_options: bool) -> tuple[Any, Any]:
        options = {"dtype": hardware.get_dtype(), "device_map": hardware.get_device()}
        hf_model = transformers.AutoModel.from_pretrained(repo, **options, **hub_options)
        return hf_model, transformers.AutoProcessor.from_pretrained(repo, **hub_options)

    hf_model, processor = load_pretrained(repo, load_checkpoint)
    if not hasattr(hf_model, "get_text_features"):
        raise LoadError(f"{repo} is not an image-text embedding model; use a CLIP or SigLIP model.")
    return Embedder(hf_model, processor)
