"""The notice of model downloads that a first run requires."""

from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from bcr_core.methods.ghost.settings import CUE_ENCODER, DECODER, EMBEDDER, SALIENCY_ENCODER
from bcr_core.models.encoders import EncoderSpec, find_encoder, get_default_surrogates
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.models.loading.hub import is_cached
from bcr_core.pipelines.judge_selection import get_held_out_judge

# Download sizes of the default checkpoints, which are stored in fp32.
EMBEDDER_GB = 3.9
DECODER_GB = 5.2
DECODER_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


def format_download_note(spec: ModelSpec, reach: str) -> str:
    """Return the names and total size of the uncached models for `spec` and `reach`; empty if all are cached."""
    required_specs: list[ModelSpec | EncoderSpec] = [spec]
    if reach == "wide":
        required_specs += [get_held_out_judge(spec), *map(find_encoder, get_default_surrogates())]
    return _format_sizes(_get_uncached_sizes(required_specs))


def format_ghost_download_note(spec: ModelSpec, method: str) -> str:
    """Return the names and total size of the uncached models for `method` on `spec`; empty if all are cached."""
    sizes = _get_uncached_sizes([spec, CUE_ENCODER, SALIENCY_ENCODER] if method == "cue" else [spec])
    if method == "ghost" and not is_cached(EMBEDDER):
        sizes["GHOST’s embedder"] = EMBEDDER_GB
    if method == "ghost" and not (Path(DECODER).is_dir() or try_to_load_from_cache(DECODER, DECODER_WEIGHTS)):
        sizes["Stable unCLIP"] = DECODER_GB
    return _format_sizes(sizes)


def _get_uncached_sizes(specs: Iterable[ModelSpec | EncoderSpec]) -> dict[str, float]:
    return {spec.id: spec.gb for spec in specs if not is_cached(spec.repo)}


def _format_sizes(sizes: dict[str, float]) -> str:
    return f"The first run downloads about {sum(sizes.values()):.1f} GB: {', '.join(sizes)}." if sizes else ""
