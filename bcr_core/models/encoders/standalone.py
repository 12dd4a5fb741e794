"""SigLIP, CLIP and DINOv2 as encoders."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import image_utils

from bcr_core.models.encoders import EncoderSpec
from bcr_core.models.encoders.base import Encoder, Position
from bcr_core.models.loading import hardware
from bcr_core.models.loading.hub import load_pretrained

# family -> (transformers class name, pixel mean, pixel standard deviation)
FAMILIES = {
    "siglip": ("SiglipVisionModel", image_utils.IMAGENET_STANDARD_MEAN, image_utils.IMAGENET_STANDARD_STD),
    "clip": ("CLIPVisionModel", image_utils.OPENAI_CLIP_MEAN, image_utils.OPENAI_CLIP_STD),
    "dinov2": ("Dinov2Model", image_utils.IMAGENET_DEFAULT_MEAN, image_utils.IMAGENET_DEFAULT_STD),
}


class StandaloneEncoder(Encoder):
    """A crop is the encoder's entire input, so `positions` is ignored."""

    def __init__(self, spec: EncoderSpec, hf_model: Any) -> None:
        patch = hf_model.config.patch_size
        super().__init__(spec.id, patch, spec.side // patch, hf_model.config.num_hidden_layers)
        self.hf_model = hf_model.eval().requires_grad_(False)
        for name, module in hf_model.named_modules():
            if name.endswith(("q_proj", "k_proj")):
                module.register_forward_hook(lambda module, inputs, output: output.detach())
        _, mean, std = FAMILIES[spec.family]
        self.mean = torch.tensor(mean, device=hf_model.device)[:, None, None]
        self.std = torch.tensor(std, device=hf_model.device)[:, None, None]

    def extract_features(self, crops: Tensor, positions: Sequence[Position], depths: Sequence[float]) -> Tensor:
        pixels = ((crops - self.mean) / self.std).to(self.hf_model.dtype)
        states = self.hf_model(pixels, output_hidden_states=True).hidden_states
        features = torch.stack([states[number] for number in self.get_block_numbers(depths)], 1)
        return features[:, :, -(self.grid**2) :]  # without CLS


def select_attention_implementation() -> str:
    """Return the faster `attn_implementation` on this device for a few hundred tokens."""
    return "sdpa" if hardware.is_on_gpu() else "eager"


def load_encoder(spec: EncoderSpec) -> StandaloneEncoder:
    """Return the pretrained encoder for `spec`. It is cached."""
    return _load_cached_encoder(spec)


@cache
def _load_cached_encoder(spec: EncoderSpec) -> StandaloneEncoder:
    model_class = getattr(transformers, FAMILIES[spec.family][0])
    attention = select_attention_implementation()

    def load_checkpoint(**hub_options: bool) -> Any:
        hf_model = model_class.from_pretrained(
            spec.repo, dtype=hardware.get_dtype(), attn_implementation=attention, **hub_options
        )
        return hf_model.to(hardware.get_device())

    # Tensors created in a caller's inference mode cannot be used in autograd.
    with hardware.translate_memory_errors(spec.id), torch.inference_mode(False):
        hf_model = load_pretrained(spec.repo, load_checkpoint, "--reach model")
        return StandaloneEncoder(spec, hf_model)
