"""Any catalogue model with random weights, built offline with the real classes, processors and image settings.

`bcr doctor --run` and `bcr speed --random-weights` use the published shapes. The tests pass smaller ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from bcr_core.errors import InputError
from bcr_core.models.encoders import EncoderSpec
from bcr_core.models.loading.catalogue import CATALOGUE, ModelSpec
from bcr_core.models.untrained.configs import (
    ENCODER_SHAPES,
    SHAPES,
    TextShape,
    VisionShape,
    build_config,
    build_encoder_config,
)
from bcr_core.models.untrained.processors import IMAGE_TOKENS, build_processor, build_tokenizer

__all__ = [
    "ENCODER_SHAPES",
    "SHAPES",
    "build_processor",
    "build_tokenizer",
    "build_untrained_model",
    "build_untrained_encoder",
]


def build_untrained_model(
    spec: ModelSpec, dtype: torch.dtype, device: torch.device, shapes: tuple[Sequence[int], Sequence[int]] | None = None
) -> tuple[Any, Any]:
    """Return the model and its processor. `shapes`, a `VisionShape` and a `TextShape`, override the published ones."""
    if not shapes and spec.id not in CATALOGUE:
        raise InputError(f"The shapes of {spec.id} are not known offline; use an id from `bcr models`.")
    vision, text = shapes or SHAPES[spec.repo]
    stock_processor = build_processor(spec.family)
    image_token = stock_processor.tokenizer.convert_tokens_to_ids(IMAGE_TOKENS.get(spec.family, "<image>"))
    config = build_config(spec.family, spec.depth, VisionShape(*vision), TextShape(*text), image_token)
    model = _initialise_model(transformers.AutoModelForImageTextToText, config, dtype, device)
    if spec.family == "gemma3":
        stock_processor.image_processor.size.height = config.vision_config.image_size
        stock_processor.image_processor.size.width = config.vision_config.image_size
        weight = model.model.multi_modal_projector.mm_input_projection_weight  # initialised to 0, so no gradient
        weight.data.copy_(0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    return model, stock_processor


def build_untrained_encoder(spec: EncoderSpec, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """Return the randomly initialised model of `spec`. `options` are passed to `from_config`."""
    return _initialise_model(transformers.AutoModel, build_encoder_config(spec), dtype, device, **options)


def _initialise_model(auto_class: Any, config: Any, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    with torch.random.fork_rng(devices=[]), device:
        torch.manual_seed(0)
        return auto_class.from_config(config, dtype=dtype, **options)
