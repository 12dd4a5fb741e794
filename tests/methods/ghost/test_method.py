import diffusers
import numpy as np
import pytest
import torch

from bcr_core.events import Step, run_to_completion
from bcr_core.methods.configs.ghost import DiffusionConfig, GhostConfig, PreprocessingConfig
from bcr_core.methods.ghost import decoder, method, ridge
from bcr_core.methods.ghost.encoding import encode_embedding, encode_victim_tokens
from bcr_core.methods.ghost.ghost_input import Attempt, GhostInput
from bcr_core.methods.ghost.mapper import LEGACY_PREPROCESSING
from bcr_core.methods.ghost.search import search_embedding
from bcr_core.methods.ghost.settings import GhostSettings
from bcr_core.models.encoders.embedder import load_embedder
from bcr_core.models.loading import hardware
from tests.conftest import FAMILIES, make_image

IMAGES = [make_image(48, 48, seed) for seed in range(3)]


def build_mapper(model, checkpoint_directory):
    embedder = load_embedder(str(checkpoint_directory / "clip"))
    tokens = torch.stack([encode_victim_tokens(model, image, PreprocessingConfig())[1] for image in IMAGES])
    # A tiny random Q-Former gives nearly the same tokens for every image, so the gradient would be near zero.
    tokens += tokens.std() * torch.randn(tokens.shape, generator=torch.Generator().manual_seed(0)).to(tokens)
    mapper = ridge.solve_ridge(
        torch.stack([embedder.embed_image(image) for image in IMAGES]), [tokens], 0.3, 0.3, rank=3
    )
    mapper.embedder = str(checkpoint_directory / "clip")
    return mapper


def build_settings(**config):
    return GhostSettings(method="ghost", seed=0, steps=6, detector=None, config=GhostConfig(**config))


@pytest.mark.parametrize("family", FAMILIES)
def test_search_increases_p_yes(ghost_checkpoints, load_tiny_model, family):
    settings = build_settings(lr=0.01, lambda_clip=0, lambda_reg=0)
    model = load_tiny_model(family)
    mapper = build_mapper(model, ghost_checkpoints)
    steps = search_embedding(model, load_embedder(mapper.embedder), mapper, IMAGES[0], "boat", settings)
    p_yes = [step.watched["P(yes)"] for step in steps]
    assert p_yes[-1] > p_yes[0]


def test_embedding_covers_whole_image_unless_mapper_is_legacy(ghost_checkpoints):
    embedder = load_embedder(str(ghost_checkpoints / "clip"))
    image = make_image(128, 64)
    edited = image.copy()
    edited.paste("red", (0, 0, 16, 64))  # outside CLIP's centre crop
    for config, is_visible in ((PreprocessingConfig(), True), (LEGACY_PREPROCESSING, False)):
        embeddings = [encode_embedding(embedder, version, config) for version in (image, edited)]
        assert torch.equal(*embeddings) != is_visible


def test_search_resumes_between_attempts(ghost_checkpoints, load_tiny_model, monkeypatch):
    decoded = []

    def record_decode(pipeline, embedding, image, count, seed, config):
        decoded.append((tuple(embedding.tolist()), seed))
        yield from ()
        return [image]

    monkeypatch.setattr(decoder, "decode_embedding", record_decode)
    model = load_tiny_model("llava-1.5-7b")
    ghost_input = GhostInput(model, IMAGES[0], None, "boat", build_mapper(model, ghost_checkpoints))
    items = method.generate_attempts(
        ghost_input, build_settings(tau=1e-12, attempts=3, decoder=str(ghost_checkpoints / "unclip"))
    )
    assert [type(item) for item in items] == [Step, Attempt] * 3
    embeddings, seeds = zip(*decoded, strict=True)
    assert len(set(embeddings)) == len(set(seeds)) == 3


def test_decode_without_skipped_steps_matches_stock_pipeline(ghost_checkpoints):
    pipeline, embedding = decoder.load_pipeline(str(ghost_checkpoints / "unclip")), torch.randn(16)
    actual = run_to_completion(
        decoder.decode_embedding(
            pipeline, embedding, make_image(48, 48), 2, 3, DiffusionConfig(steps=4, skipped_steps=0)
        )
    )
    stock_pipeline = diffusers.StableUnCLIPImg2ImgPipeline.from_pretrained(
        ghost_checkpoints / "unclip", dtype=hardware.get_dtype()
    )
    stock_pipeline.vae.enable_slicing()
    expected = stock_pipeline.to(hardware.get_device())(
        image_embeds=embedding[None].to(hardware.get_device(), hardware.get_dtype()),
        negative_prompt="low quality, ugly, unrealistic",
        generator=torch.Generator().manual_seed(3),
        num_inference_steps=4,
        guidance_scale=5,
        num_images_per_prompt=2,
    ).images
    assert np.array_equal(np.stack(actual), np.stack(expected)) and not np.array_equal(*actual)


def test_decode_offloads_pipeline_when_closed(ghost_checkpoints, monkeypatch):
    pipeline, devices = decoder.load_pipeline(str(ghost_checkpoints / "unclip")), []
    original_method = type(pipeline).to
    monkeypatch.setattr(decoder, "get_offload_device", lambda: "host")
    monkeypatch.setattr(
        type(pipeline),
        "to",
        lambda self, device: devices.append(device) or device == "host" or original_method(self, device),
    )
    events = decoder.decode_embedding(pipeline, torch.randn(16), make_image(32, 32), 1, 0, DiffusionConfig())
    next(events)
    events.close()
    assert devices == [hardware.get_device(), "host"] and pipeline.image_encoder is None


def test_decode_with_skipped_steps_recovers_source_latent(ghost_checkpoints, monkeypatch):
    """A U-Net that predicts the true velocity must recover the source latent; a wrong timestep leaves noise."""
    pipeline, image = decoder.load_pipeline(str(ghost_checkpoints / "unclip")), make_image(32, 32)
    pixels = pipeline.image_processor.preprocess(image).to(pipeline.device, pipeline.unet.dtype)
    clean, final_latents = (
        pipeline.vae.encode(pixels).latent_dist.mode().detach() * pipeline.vae.config.scaling_factor,
        [],
    )

    def predict_true_velocity(latents, timestep, *_, **__):
        alpha_bar = float(pipeline.scheduler.alphas_cumprod[timestep])
        return type("Output", (), {"sample": (alpha_bar**0.5 * latents - clean) / (1 - alpha_bar) ** 0.5})

    original_method = pipeline.vae.decode
    monkeypatch.setattr(pipeline.unet, "forward", predict_true_velocity)
    monkeypatch.setattr(
        pipeline.vae, "decode", lambda latents: final_latents.append(latents) or original_method(latents)
    )
    assert len(list(decoder.decode_embedding(pipeline, torch.randn(16), image, 1, 0, DiffusionConfig()))) == 21
    assert (final_latents[0] * pipeline.vae.config.scaling_factor - clean).float().std() < 0.05  # it starts at 0.75
