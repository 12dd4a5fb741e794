import pytest
import torch
import transformers
from PIL import Image

from bcr_core.diagnostics.ghost_checks import GhostShapes
from bcr_core.methods.configs.ghost import MlpConfig
from bcr_core.methods.ghost.settings import CUE_ENCODER, SALIENCY_ENCODER
from bcr_core.models.encoders.embedder import Embedder
from bcr_core.models.encoders.standalone import StandaloneEncoder
from bcr_core.models.untrained import build_tokenizer
from tests.conftest import make_image
from tests.model_overrides import get_embedder_key
from tests.tiny_encoders import build_tiny_encoder

TINY_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "projection_dim": 16,
}
TEXT_CONFIG, VISION_CONFIG = (
    {**TINY_TOWER, "vocab_size": 768, "bos_token_id": 1, "eos_token_id": 2},
    {**TINY_TOWER, "image_size": 32, "patch_size": 8},
)
BLOCK_CONFIG = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
TINY_GHOST_SHAPES = GhostShapes(
    embedding_width=16,
    vision_tower=(32, 1, 2),
    text_tower=(32, 2, 2),
    mapper=MlpConfig(hidden_width=16, context_width=8),
    latent_side=16,
    unet_channels=(32,) * 4,
    unet_heads=(2,) * 4,
    vae_channels=(32,) * 3,
)


def build_cue_overrides():
    """Return tiny random replacements of cue's encoders, for `override_models`."""
    models = {spec.repo: StandaloneEncoder(spec, build_tiny_encoder(spec)) for spec in (CUE_ENCODER, SALIENCY_ENCODER)}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        hf_model = transformers.SiglipModel(
            transformers.SiglipConfig(text_config=TEXT_CONFIG, vision_config=VISION_CONFIG)
        ).eval()
    processor = transformers.SiglipProcessor(
        transformers.SiglipImageProcessor(size={"height": 32, "width": 32}), build_tokenizer()
    )
    return models | {get_embedder_key(CUE_ENCODER.repo): Embedder(hf_model, processor)}


@pytest.fixture(scope="session")
def ghost_checkpoints(tmp_path_factory):
    """Return a directory with tiny random CLIP, Stable unCLIP and Stable Diffusion checkpoints, and training images."""
    import diffusers

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("ghost")
    tokenizer = build_tokenizer()
    tokenizer.model_max_length = 77
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    transformers.CLIPModel(
        transformers.CLIPConfig(text_config=TEXT_CONFIG, vision_config=VISION_CONFIG, projection_dim=16)
    ).save_pretrained(directory / "clip")
    transformers.CLIPProcessor(image_processor, tokenizer).save_pretrained(directory / "clip")

    def build_components(**unet_options):
        block_types = {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        }
        return {
            "unet": diffusers.UNet2DConditionModel(
                16, cross_attention_dim=32, attention_head_dim=2, **block_types, **BLOCK_CONFIG, **unet_options
            ),
            "vae": diffusers.AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **BLOCK_CONFIG
            ),
            "scheduler": diffusers.PNDMScheduler(
                beta_schedule="scaled_linear",
                beta_start=0.00085,
                beta_end=0.012,
                skip_prk_steps=True,
                steps_offset=1,
                prediction_type="v_prediction",
            ),
            "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT_CONFIG)),
            "tokenizer": tokenizer,
            "feature_extractor": image_processor,
        }

    diffusers.StableUnCLIPImg2ImgPipeline(
        image_encoder=transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**VISION_CONFIG)),
        image_normalizer=diffusers.StableUnCLIPImageNormalizer(16),
        image_noising_scheduler=diffusers.DDPMScheduler(),
        **build_components(class_embed_type="projection", projection_class_embeddings_input_dim=32),
    ).save_pretrained(directory / "unclip")
    diffusers.StableDiffusionImg2ImgPipeline(
        **build_components(), safety_checker=None, requires_safety_checker=False
    ).save_pretrained(directory / "sd")
    (directory / "photos").mkdir()
    for index in range(12):
        tint = Image.new(
            "RGB", (48, 48), f"hsv({index * 150 % 360}, 90%, 90%)"
        )  # a feature that random models also encode
        Image.blend(make_image(48, 48, index), tint, 0.7).save(directory / "photos" / f"{index}.png")
    return directory
