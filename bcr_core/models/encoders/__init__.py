"""The catalogue of image encoders for `--surrogate`. Importing this does not import torch."""

from dataclasses import dataclass

from bcr_core.errors import InputError


@dataclass(frozen=True)
class EncoderSpec:
    """A standalone vision transformer checkpoint."""

    id: str
    repo: str
    family: str  # siglip, clip or dinov2
    gb: float  # download size: the fp32 checkpoint, including its text encoder
    side: int  # input window size in pixels; a multiple of the patch size
    licence: str


_SPECS = [
    EncoderSpec("siglip-base", "google/siglip-base-patch16-224", "siglip", 0.8, 224, "Apache-2.0"),
    EncoderSpec("dinov2-small", "facebook/dinov2-small", "dinov2", 0.1, 224, "Apache-2.0"),
    EncoderSpec("clip-large-336", "openai/clip-vit-large-patch14-336", "clip", 1.7, 336, "MIT"),
    EncoderSpec("siglip-so400m", "google/siglip-so400m-patch14-384", "siglip", 3.5, 378, "Apache-2.0"),
    EncoderSpec("siglip2-base", "google/siglip2-base-patch16-224", "siglip", 1.5, 224, "Apache-2.0"),
    EncoderSpec("siglip2-so400m", "google/siglip2-so400m-patch16-384", "siglip", 4.5, 384, "Apache-2.0"),
    EncoderSpec("clip-base", "openai/clip-vit-base-patch16", "clip", 0.6, 224, "MIT"),
]
ENCODERS = {spec.id: spec for spec in _SPECS}
SMALL_SURROGATES = ("siglip-base", "dinov2-small")
LARGE_SURROGATES = ("clip-large-336", "siglip-so400m")


def find_encoder(name: str) -> EncoderSpec:
    """Return the spec whose id or Hub ID is `name`, ignoring case. Raise `InputError` if there is none."""
    for spec in ENCODERS.values():
        if name.strip().lower() in (spec.id, spec.repo.lower()):
            return spec
    raise InputError(f"Unknown surrogate {name!r}; expected one of {', '.join(ENCODERS)}.")


def get_default_surrogates() -> tuple[str, ...]:
    """Return the ids of wide reach's default surrogates. A large GPU adds `LARGE_SURROGATES`."""
    from bcr_core.models.loading.hardware import has_large_gpu

    return SMALL_SURROGATES + LARGE_SURROGATES if has_large_gpu() else SMALL_SURROGATES
