"""Decoding an embedding with Stable unCLIP, from the source image's partially noised latent.

The stock pipeline cannot skip timesteps, so this module calls its components directly.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from bcr_core.events import EventGenerator, Status
from bcr_core.methods.configs.ghost import DiffusionConfig
from bcr_core.models.encoders.embedder import get_offload_device
from bcr_core.models.loading import hardware
from bcr_core.models.loading.hub import load_pretrained


def load_pipeline(repo: str) -> Any:
    """Return the Stable unCLIP pipeline of `repo` without its image encoder, which duplicates the embedder."""
    return _load_pretrained_pipeline(repo, "StableUnCLIPImg2ImgPipeline", image_encoder=None)


@lru_cache(maxsize=2)
def _load_pretrained_pipeline(repo: str, class_name: str, **components: None) -> Any:
    import diffusers

    diffusers.logging.disable_progress_bar()

    def load_checkpoint(**hub_options: bool) -> Any:
        return getattr(diffusers, class_name).from_pretrained(
            repo, dtype=hardware.get_dtype(), **components, **hub_options
        )

    pipeline = load_pretrained(repo, load_checkpoint, "the method pixel")
    pipeline.vae.enable_slicing()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(get_offload_device())


@contextmanager
def _move_to_device(pipeline: Any) -> Iterator[None]:
    """Move `pipeline` to the compute device, and back to the offload device on exit."""
    try:
        pipeline.to(hardware.get_device())
        yield
    finally:
        pipeline.to(get_offload_device())


def get_embedding_width(pipeline: Any) -> int:
    """Return the embedding width that `pipeline` expects."""
    return pipeline.image_normalizer.config.embedding_dim


def compute_weights_gb(pipeline: Any) -> float:
    """Return the total size of the parameters of `pipeline`, in GB."""
    modules = [component for component in pipeline.components.values() if isinstance(component, torch.nn.Module)]
    return sum(weight.nbytes for module in modules for weight in module.parameters()) / 1e9


def resize_for_decoder(pipeline: Any, image: Image.Image) -> Image.Image:
    """Return `image` resized to about the decoder's native area (768 x 768), keeping its aspect ratio."""
    side = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
    multiple = 8 * pipeline.vae_scale_factor  # the U-Net halves a latent three times
    scale = side / (image.width * image.height) ** 0.5
    width, height = (max(1, round(length * scale / multiple)) * multiple for length in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def decode_embedding(
    pipeline: Any,
    embedding: Tensor,
    image: Image.Image,
    count: int,
    seed: int,
    config: DiffusionConfig,
) -> EventGenerator[list[Image.Image]]:
    """Return `count` images decoded from `embedding` [embedding]. With no skipped steps they start from pure noise."""
    generator = torch.Generator().manual_seed(seed)
    with _move_to_device(pipeline):
        scheduler, timesteps = _build_schedule(pipeline, config.steps, config.skipped_steps)
        text, labels = _build_conditions(pipeline, embedding, count, generator, config)
        clean = _encode_latent(pipeline, image)
        noise = torch.randn((count, *clean.shape[1:]), generator=generator, dtype=clean.dtype).to(clean.device)
        if config.skipped_steps:
            latents = scheduler.add_noise(clean, noise, timesteps[:1])
        else:
            latents = noise * scheduler.init_noise_sigma
        step_options = pipeline.prepare_extra_step_kwargs(generator, eta=config.eta)
        for number, timestep in enumerate(timesteps, 1):
            yield Status(f"Decoding: step {number} of {len(timesteps)}")
            with torch.no_grad():
                model_input = scheduler.scale_model_input(torch.cat([latents] * 2), timestep)
                predictions = pipeline.unet(model_input, timestep, text, class_labels=labels).sample
                unconditional, conditional = predictions.chunk(2)
                prediction = unconditional + config.guidance_scale * (conditional - unconditional)
                latents = scheduler.step(prediction, timestep, latents, **step_options).prev_sample
        with torch.no_grad():
            pixels = pipeline.vae.decode(latents / pipeline.vae.config.scaling_factor).sample
    return pipeline.image_processor.postprocess(pixels)


def _build_schedule(pipeline: Any, steps: int, skipped_steps: int) -> tuple[Any, Tensor]:
    """Return a new scheduler, and the timesteps to run."""
    scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config)
    scheduler.set_timesteps(steps, device=pipeline.device)
    if not skipped_steps:
        return scheduler, scheduler.timesteps
    # PNDM, the checkpoint's scheduler, lists one timestep twice, so the slice is taken from the end.
    timesteps = scheduler.timesteps[-(steps - skipped_steps) * scheduler.order :]
    if "PNDM" in type(scheduler).__name__:  # its second call repeats the first interval
        timesteps = torch.cat([timesteps[:2], timesteps[1:]])
    return scheduler, timesteps


@torch.no_grad()
def _build_conditions(
    pipeline: Any, embedding: Tensor, count: int, generator: torch.Generator, config: DiffusionConfig
) -> tuple[Tensor, Tensor]:
    """Return the text states [2 * count, token, width] and class labels [2 * count, width], unconditional first."""
    positive, negative = pipeline.encode_prompt(config.prompt, pipeline.device, count, True, config.negative_prompt)
    embeddings = embedding[None].to(pipeline.device, pipeline.unet.dtype)
    label = pipeline.noise_image_embeddings(embeddings, noise_level=config.noise_level, generator=generator)
    label = label.expand(count, -1)
    return torch.cat([negative, positive]), torch.cat([torch.zeros_like(label), label])


@torch.no_grad()
def _encode_latent(pipeline: Any, image: Image.Image) -> Tensor:
    """Return the scaled VAE latent of `image`, [1, channel, height, width]."""
    pixels = pipeline.image_processor.preprocess(resize_for_decoder(pipeline, image))  # in [-1, 1]
    encoded = pipeline.vae.encode(pixels.to(pipeline.device, pipeline.unet.dtype))
    return encoded.latent_dist.mode() * pipeline.vae.config.scaling_factor


def run_diffusion_baseline(repo: str, image: Image.Image, seed: int, config: DiffusionConfig) -> Image.Image:
    """Return the paper's baseline: Stable Diffusion's output from the same noised latent, with no embedding."""
    pipeline = _load_pretrained_pipeline(repo, "StableDiffusionImg2ImgPipeline")
    with _move_to_device(pipeline):
        output = pipeline(
            config.prompt,
            resize_for_decoder(pipeline, image),
            strength=1 - config.skipped_steps / config.steps,
            num_inference_steps=config.steps,
            guidance_scale=config.guidance_scale,
            negative_prompt=config.negative_prompt,
            generator=torch.Generator().manual_seed(seed),
        )
    return output.images[0]
