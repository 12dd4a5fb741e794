"""The GHOST checks of `bcr doctor --run`: its search and its decoder, with random weights of the published shapes."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from bcr_core.diagnostics.outcomes import CheckFailedError, CheckSkipped
from bcr_core.events import EventGenerator, Step
from bcr_core.methods.configs.ghost import DiffusionConfig, GhostConfig, MlpConfig, PreprocessingConfig
from bcr_core.methods.ghost import decoder
from bcr_core.methods.ghost.encoding import encode_victim_tokens
from bcr_core.methods.ghost.mapper import MlpMapper
from bcr_core.methods.ghost.search import search_embedding
from bcr_core.methods.ghost.settings import GhostSettings
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.encoders.embedder import Embedder
from bcr_core.models.loading import hardware
from bcr_core.models.untrained import build_tokenizer

SEARCH_STEPS = 2
CPU_DECODER_STEPS = 1  # a GPU runs the whole schedule
PEAK_BILLION_VALUES = 2  # of the embedder or of the decoder, with activations; they are created one at a time


@dataclass(frozen=True)
class GhostShapes:
    """The defaults are those of OpenCLIP ViT-H/14, the published mapper and Stable unCLIP 2.1."""

    embedding_width: int = 1024
    vision_tower: tuple[int, int, int] = (1280, 32, 16)  # width, blocks, heads
    text_tower: tuple[int, int, int] = (1024, 24, 16)  # the decoder's text encoder omits the last block
    mapper: MlpConfig = MlpConfig()
    latent_side: int = 96
    unet_channels: tuple[int, ...] = (320, 640, 1280, 1280)
    unet_heads: tuple[int, ...] = (5, 10, 20, 20)
    vae_channels: tuple[int, ...] = (128, 256, 512, 512)


SHAPES = GhostShapes()


def get_ghost_checks(model: Adapter, image: Image.Image) -> dict[str, partial[EventGenerator[str]]]:
    """Return the checks by name. Each returns a description of its result, or raises."""
    return {
        "GHOST search": partial(_check_search, model, image),
        "GHOST decoder": partial(_check_decoder, model, image),
    }


def _check_search(model: Adapter, image: Image.Image) -> EventGenerator[str]:
    """Verify that the victim's gradient changes the embedding, with the regularisers disabled."""
    _require_memory(model)
    _, tokens = encode_victim_tokens(model, image, PreprocessingConfig())
    token_count, token_width = tokens.shape
    mlp = SHAPES.mapper
    with torch.random.fork_rng(devices=[]), hardware.get_device():
        torch.manual_seed(0)
        embedder = build_untrained_embedder(SHAPES)
        mapper = MlpMapper(embedder.width, token_count, token_width, mlp.hidden_width, mlp.context_width)
    # `model_copy` skips validation: with τ = 0, every step yields its embedding.
    config = GhostConfig(lambda_clip=0, lambda_reg=0, weight_decay=0).model_copy(update={"tau": 0.0})
    settings = GhostSettings(method="ghost", seed=0, steps=SEARCH_STEPS, detector=None, config=config)
    embeddings = []
    for item in search_embedding(model, embedder, mapper.requires_grad_(False), image, "boat", settings):
        if isinstance(item, Step):
            yield item
        else:
            embeddings.append(item.embedding)
    change = float((embeddings[-1] - embeddings[0]).abs().max())
    if not change > 0:
        raise CheckFailedError("the victim's gradient did not change the embedding")
    return f"the embedding changed by up to {change:.2g}, through {token_count} mapped tokens"


def _check_decoder(model: Adapter, image: Image.Image) -> EventGenerator[str]:
    """Verify that the decoded image is not constant, which non-finite latents would make it."""
    _require_memory(model)
    with torch.random.fork_rng(devices=[]), hardware.get_device():
        torch.manual_seed(0)
        networks = _build_decoder_networks(SHAPES)
    pipeline = _build_decoder_pipeline(networks)
    config = DiffusionConfig()
    if not hardware.is_on_gpu():
        config = DiffusionConfig(skipped_steps=config.steps - CPU_DECODER_STEPS)
    embedding = torch.randn(SHAPES.embedding_width, generator=torch.Generator().manual_seed(0))
    (decoded,) = yield from decoder.decode_embedding(pipeline, embedding, image, 1, 0, config)
    if not np.ptp(np.asarray(decoded), axis=(0, 1)).any():
        raise CheckFailedError("the decoded image is constant")
    step_count = config.steps - config.skipped_steps
    return f"decoded {decoded.width} x {decoded.height} pixels with {step_count} of {config.steps} steps"


def _require_memory(model: Adapter) -> None:
    required_gb = hardware.estimate_weights_gb(model.spec) + PEAK_BILLION_VALUES * hardware.get_dtype().itemsize
    if required_gb > hardware.get_memory_gb():
        raise CheckSkipped(f"GHOST with {model.spec.id} needs over {required_gb:.0f} GB")


def build_untrained_embedder(shapes: GhostShapes) -> Embedder:
    """Return a CLIP embedder with random weights."""
    config = transformers.CLIPConfig(
        text_config=_build_tower_config(*shapes.text_tower),
        vision_config=_build_tower_config(*shapes.vision_tower) | {"patch_size": 14},
        projection_dim=shapes.embedding_width,
    )
    hf_model = transformers.AutoModel.from_config(config, dtype=hardware.get_dtype()).eval()
    return Embedder(hf_model, transformers.CLIPProcessor(transformers.CLIPImageProcessor(), build_tokenizer()))


def _build_tower_config(width: int, block_count: int, head_count: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": block_count,
        "num_attention_heads": head_count,
        "hidden_act": "gelu",
    }


def _build_decoder_networks(shapes: GhostShapes) -> dict[str, Any]:
    try:
        import diffusers
    except ImportError as error:
        raise CheckSkipped("diffusers is not installed") from error

    text_width, block_count, head_count = shapes.text_tower
    text_config = transformers.CLIPTextConfig(**_build_tower_config(text_width, block_count - 1, head_count))
    dtype = hardware.get_dtype()
    return {
        "text_encoder": transformers.CLIPTextModel(text_config).to(dtype).eval(),
        "image_normalizer": diffusers.StableUnCLIPImageNormalizer(shapes.embedding_width).to(torch_dtype=dtype),
        "unet": diffusers.UNet2DConditionModel(
            shapes.latent_side,
            block_out_channels=shapes.unet_channels,
            attention_head_dim=shapes.unet_heads,
            cross_attention_dim=text_width,
            use_linear_projection=True,
            class_embed_type="projection",
            projection_class_embeddings_input_dim=2 * shapes.embedding_width,  # the embedding and its noise level
        ).to(dtype),
        "vae": diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * len(shapes.vae_channels),
            up_block_types=("UpDecoderBlock2D",) * len(shapes.vae_channels),
            block_out_channels=shapes.vae_channels,
            layers_per_block=2,
        ).to(dtype),
    }


def _build_decoder_pipeline(networks: dict[str, Any]) -> Any:
    import diffusers

    tokenizer = build_tokenizer()
    tokenizer.model_max_length = networks["text_encoder"].config.max_position_embeddings
    scheduler = diffusers.PNDMScheduler(
        beta_schedule="scaled_linear",
        beta_start=0.00085,
        beta_end=0.012,
        skip_prk_steps=True,
        steps_offset=1,
        prediction_type="v_prediction",
    )
    return diffusers.StableUnCLIPImg2ImgPipeline(
        feature_extractor=None,
        image_encoder=None,
        image_noising_scheduler=diffusers.DDPMScheduler(),
        tokenizer=tokenizer,
        scheduler=scheduler,
        **networks,
    )
