"""The model catalogue. Importing this does not import torch, so options are validated quickly."""

import os
import re
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.errors import InputError, LoadError
from bcr_core.models.loading.hub import fetch_config_path
from bcr_core.models.loading.specs import SMALLEST_MODEL, Checkpoint, ModelSpec

# config.json's model_type -> the adapter, in bcr_core.models.adapters
FAMILIES = {
    "idefics3": "smolvlm.SmolVlm",
    "smolvlm": "smolvlm.SmolVlm",
    "llava": "llava.Llava",
    "llava_next": "llava.LlavaNext",
    "blip-2": "blip.Blip2",
    "instructblip": "blip.InstructBlip",
    "qwen2_5_vl": "qwen.Qwen",
    "qwen3_vl": "qwen.Qwen3",
    "glm4v": "qwen.Glm",
    "gemma3": "gemma.Gemma3",
}
LARGE_GPU_DEFAULT = "llava-1.5-7b"


def _build_smolvlm_specs(name: str, repo: str, family: str, gb: float) -> list[ModelSpec]:
    """Return a single-view spec, and a spec that tiles the image as the stock processor does."""
    repo = f"HuggingFaceTB/{repo}"
    return [
        ModelSpec(f"{name}-single", repo, family, gb, 12, "Apache-2.0", processor={"do_image_splitting": False}),
        ModelSpec(name, repo, family, gb, 12, "Apache-2.0"),
    ]


_SPECS = [
    *_build_smolvlm_specs("smolvlm-256m", "SmolVLM-256M-Instruct", "idefics3", 0.5),
    *_build_smolvlm_specs("smolvlm-500m", "SmolVLM-500M-Instruct", "idefics3", 1.0),
    *_build_smolvlm_specs("smolvlm2-500m", "SmolVLM2-500M-Video-Instruct", "smolvlm", 1.0),
    ModelSpec("llava-1.5-7b", "llava-hf/llava-1.5-7b-hf", "llava", 14.1, 24, "Llama 2", late=21, unread=1),
    ModelSpec(
        "llava-1.6-7b", "llava-hf/llava-v1.6-mistral-7b-hf", "llava_next", 15.1, 24, "Apache-2.0", late=21, unread=1
    ),
    ModelSpec("blip2-flan-t5-xl", "Salesforce/blip2-flan-t5-xl", "blip-2", 7.9, 39, "MIT", late=22),
    ModelSpec(
        "instructblip-vicuna-7b", "Salesforce/instructblip-vicuna-7b", "instructblip", 15.8, 39, "LLaMA (research)", 22
    ),
    ModelSpec("qwen2.5-vl-7b", "Qwen/Qwen2.5-VL-7B-Instruct", "qwen2_5_vl", 16.6, 32, "Apache-2.0"),
    ModelSpec("glm-4.1v-9b-thinking", "zai-org/GLM-4.1V-9B-Thinking", "glm4v", 20.6, 24, "MIT"),
    ModelSpec("qwen3-vl-4b", "Qwen/Qwen3-VL-4B-Instruct", "qwen3_vl", 8.9, 24, "Apache-2.0"),
    ModelSpec("gemma-3-4b", "google/gemma-3-4b-it", "gemma3", 8.6, 27, "Gemma (gated)"),
]
CATALOGUE = {spec.id: spec for spec in _SPECS}


def find_model(model: str | os.PathLike[str] | None) -> ModelSpec:
    """Return the spec of a target model given as a catalogue id, Hub ID or directory; None selects the default."""
    if model is None:
        from bcr_core.models.loading.hardware import has_large_gpu

        return CATALOGUE[LARGE_GPU_DEFAULT if has_large_gpu() else SMALLEST_MODEL]
    checkpoint = find_checkpoint(model)
    return checkpoint if isinstance(checkpoint, ModelSpec) else _to_model_spec(checkpoint)


def find_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Return the `ModelSpec` of a catalogue id, or the `Checkpoint` of a Hub ID or directory of any family."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"Expected model to be a string or a path, not {type(model).__name__}; see `bcr models`.")
    name = os.fspath(model)
    if spec := CATALOGUE.get(name.strip().lower()):
        return spec
    repo = os.path.expanduser(name)
    config = _read_config(repo)
    return Checkpoint(name, repo, config.model_type, _estimate_weights_gb(config))


def find_size_variant(spec: ModelSpec) -> ModelSpec | None:
    """Return the catalogue spec of another size with the same family and processor settings, or None."""
    if spec not in _SPECS:
        return None
    variants = [variant for variant in _SPECS if (variant.family, variant.processor) == (spec.family, spec.processor)]
    return next((variant for variant in variants if variant.repo != spec.repo), None)


def _find_config_path(repo: str) -> Path:
    if "://" in repo:
        raise InputError("An endpoint provides no gradients, so it can only judge; pass it as --judge MODEL=URL.")
    if os.path.isfile(os.path.join(repo, "config.json")):
        return Path(repo, "config.json")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo) and not os.path.exists(repo):
        return fetch_config_path(repo, SMALLEST_MODEL)
    raise InputError(f"Unknown model {repo!r}; expected an id from `bcr models`, a Hub ID or a model directory.")


def _read_config(repo: str) -> Any:
    path = _find_config_path(repo)
    raw_config = files.read_json(path)
    family = raw_config.get("model_type") if isinstance(raw_config, dict) else None

    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    if str(family) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise LoadError(
            f"{repo} has model_type {family!r}, which transformers does not load as an image-text-to-text model; "
            "use one from `bcr models`, or serve it behind an endpoint."
        )
    return AutoConfig.from_pretrained(path.parent, trust_remote_code=False)


def _estimate_weights_gb(config: Any) -> float:
    import torch
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config, trust_remote_code=False).num_parameters() * 2 / 1e9


def _to_model_spec(checkpoint: Checkpoint) -> ModelSpec:
    name, family = checkpoint.id, checkpoint.family
    if family not in FAMILIES:
        raise LoadError(
            f"{name} has model_type {family!r}, which can only judge; "
            f"pass it as --judge, or use a model of one of these types: {', '.join(FAMILIES)}."
        )
    config = _read_config(checkpoint.repo)
    tower = config.vision_config
    depth = getattr(tower, "depth", None) or tower.num_hidden_layers
    feature_layer = getattr(config, "vision_feature_layer", -1)
    if not isinstance(feature_layer, int):
        raise LoadError(f"{name} has several vision_feature_layer values, so it can only judge; pass it as --judge.")
    if family.startswith("llava") and tower.model_type != "clip_vision_model":
        raise LoadError(f"{name} has a {tower.model_type} instead of CLIP, so it can only judge; pass it as --judge.")
    unread = depth - feature_layer % (depth + 1)
    return ModelSpec(**vars(checkpoint), depth=depth, licence="see its model card", unread=unread)
