"""The published shapes of each catalogue model, and the corresponding transformers configs."""

from typing import Any, NamedTuple

import transformers

from bcr_core.models.encoders import EncoderSpec
from bcr_core.models.untrained.processors import LLAVA_GRIDS


class VisionShape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int


class TextShape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SIGLIP_BASE = VisionShape(768, 3072, 12)
CLIP_LARGE = VisionShape(1024, 4096, 16)
SIGLIP_SO400M = VisionShape(1152, 4304, 16)
EVA_GIANT = VisionShape(1408, 6144, 16)
SMOLLM_360M = TextShape(960, 2560, 32, 15, 5, 49280)
VICUNA_7B = TextShape(4096, 11008, 32, 32, 32, 32064)
SHAPES = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": (SIGLIP_BASE, TextShape(576, 1536, 30, 9, 3, 49280)),
    "HuggingFaceTB/SmolVLM-500M-Instruct": (SIGLIP_BASE, SMOLLM_360M),
    "HuggingFaceTB/SmolVLM2-500M-Video-Instruct": (SIGLIP_BASE, SMOLLM_360M),
    "llava-hf/llava-1.5-7b-hf": (CLIP_LARGE, VICUNA_7B),
    "llava-hf/llava-v1.6-mistral-7b-hf": (CLIP_LARGE, TextShape(4096, 14336, 32, 32, 8, 32064)),
    "Salesforce/blip2-flan-t5-xl": (EVA_GIANT, TextShape(2048, 5120, 24, 32, 32, 32128)),
    "Salesforce/instructblip-vicuna-7b": (EVA_GIANT, VICUNA_7B),
    "Qwen/Qwen2.5-VL-7B-Instruct": (VisionShape(1280, 3420, 16), TextShape(3584, 18944, 28, 28, 4, 152064)),
    "zai-org/GLM-4.1V-9B-Thinking": (VisionShape(1536, 13696, 12), TextShape(4096, 13696, 40, 32, 2, 151552)),
    "Qwen/Qwen3-VL-4B-Instruct": (VisionShape(1024, 4096, 16), TextShape(2560, 9728, 36, 32, 8, 151936)),
    "google/gemma-3-4b-it": (SIGLIP_SO400M, TextShape(2560, 10240, 34, 8, 4, 262208)),
}
ENCODER_SHAPES = {  # id -> the shape, the number of blocks and the patch size
    "siglip-base": (SIGLIP_BASE, 12, 16),
    "dinov2-small": (VisionShape(384, 1536, 6), 12, 14),
    "clip-large-336": (CLIP_LARGE, 24, 14),
    "siglip-so400m": (SIGLIP_SO400M, 27, 14),
    "siglip2-base": (SIGLIP_BASE, 12, 16),
    "siglip2-so400m": (SIGLIP_SO400M, 27, 16),
    "clip-base": (SIGLIP_BASE, 12, 16),
}
END_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
INITIALIZER = {"initializer_range": 0.02}  # BLIP's default of 1e-10 would make every gradient zero


def build_config(family: str, depth: int, vision: VisionShape, text: TextShape, image_token: int) -> Any:
    """Return the transformers config of `family`, with `depth` vision blocks."""
    if family in ("qwen2_5_vl", "qwen3_vl", "glm4v"):
        return _build_qwen_config(family, depth, vision, text, image_token)
    if family == "gemma3":
        return _build_gemma_config(depth, vision, text, image_token)
    tower = {**vision._asdict(), **INITIALIZER, "num_hidden_layers": depth}
    language = {**text._asdict(), **END_TOKENS, "model_type": "mistral" if family == "llava_next" else "llama"}
    if family in ("idefics3", "smolvlm"):
        tower |= {"patch_size": 16, "image_size": 512}
        config_class = transformers.Idefics3Config if family == "idefics3" else transformers.SmolVLMConfig
        return config_class(
            vision_config=tower, text_config=language, scale_factor=4, image_token_id=image_token, pad_token_id=0
        )
    if family in ("llava", "llava_next"):
        tower |= {"model_type": "clip_vision_model", "patch_size": 14, "image_size": 336}
        arguments = {"vision_config": tower, "text_config": language, "image_token_index": image_token}
        if family == "llava":
            return transformers.LlavaConfig(**arguments)
        return transformers.LlavaNextConfig(**arguments, image_grid_pinpoints=LLAVA_GRIDS)
    tiny_qformer = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    arguments = {
        "vision_config": tower | {"patch_size": 14, "image_size": 224},
        "qformer_config": tiny_qformer if _is_tiny(vision) else {},
        "num_query_tokens": 32,
        "image_token_index": image_token,
    }
    if family == "instructblip":
        return transformers.InstructBlipConfig(**arguments, text_config=language)
    return transformers.Blip2Config(**arguments, text_config=_build_flan_t5_config(text))


def build_encoder_config(spec: EncoderSpec) -> Any:
    """Return the transformers config of the standalone encoder `spec`."""
    shape, depth, patch = ENCODER_SHAPES[spec.id]
    model_type = "dinov2" if spec.family == "dinov2" else f"{spec.family}_vision_model"
    sizes = {"num_hidden_layers": depth, "patch_size": patch, "image_size": spec.side}
    return transformers.AutoConfig.for_model(model_type, **shape._asdict(), **sizes)


def _build_qwen_config(family: str, depth: int, vision: VisionShape, text: TextShape, image_token: int) -> Any:
    rotary_fraction = 0.5 if family == "glm4v" else 1.0  # of each head
    head_size = 128 if family == "qwen3_vl" and not _is_tiny(vision) else text.hidden_size // text.num_attention_heads
    pairs = int(head_size * rotary_fraction) // 2
    spatial_pairs = pairs * 3 // 8
    rope = {
        "rope_type": "default",
        "mrope_section": [pairs - 2 * spatial_pairs, spatial_pairs, spatial_pairs],  # time, rows, columns
        "partial_rotary_factor": rotary_fraction,
    }
    language = {**text._asdict(), **END_TOKENS, "rope_parameters": rope}
    tower: dict[str, Any] = {
        "hidden_size": vision.hidden_size,
        "intermediate_size": vision.intermediate_size,
        "num_heads": vision.num_attention_heads,
        "depth": depth,
        "out_hidden_size": text.hidden_size,
        **INITIALIZER,
    }
    if family == "glm4v":
        return transformers.Glm4vConfig(vision_config=tower, text_config=language, image_token_id=image_token)
    if family == "qwen3_vl":
        tower["deepstack_visual_indexes"] = sorted({max(0, depth * quarter // 4 - 1) for quarter in (1, 2, 3)})
        language["head_dim"] = head_size
        return transformers.Qwen3VLConfig(
            vision_config=tower, text_config=language, image_token_id=image_token, tie_word_embeddings=True
        )
    tower["fullatt_block_indexes"] = sorted({*range(7, depth, 8), depth - 1})
    return transformers.Qwen2_5_VLConfig(vision_config=tower, text_config=language, image_token_id=image_token)


def _build_gemma_config(depth: int, vision: VisionShape, text: TextShape, image_token: int) -> Any:
    """A tiny config has 1,024 patches instead of 4,096, both layer types, and a window shorter than its image."""
    image_size, head_size, window, period = (448, 32, 200, 2) if _is_tiny(vision) else (896, 256, 1024, 6)
    tower = {"num_hidden_layers": depth, "patch_size": 14, "image_size": image_size, "vision_use_head": False}
    language = {"head_dim": head_size, "sliding_window": window, "sliding_window_pattern": period, **END_TOKENS}
    return transformers.Gemma3Config(
        vision_config=vision._asdict() | tower, text_config=text._asdict() | language, image_token_index=image_token
    )


def _is_tiny(vision: VisionShape) -> bool:
    return vision.hidden_size < SIGLIP_BASE.hidden_size


def _build_flan_t5_config(text: TextShape) -> dict[str, Any]:
    return {
        "model_type": "t5",
        "d_model": text.hidden_size,
        "d_ff": text.intermediate_size,
        "num_layers": text.num_hidden_layers,
        "num_heads": text.num_attention_heads,
        "vocab_size": text.vocab_size,
        "feed_forward_proj": "gated-gelu",
        "decoder_start_token_id": 0,
        "tie_word_embeddings": False,
        **END_TOKENS,
    }
