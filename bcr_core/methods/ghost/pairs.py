"""A mapper's training data: (embedding, victim tokens) pairs, each cached in one file."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor

from bcr_core.errors import InputError
from bcr_core.events import EventGenerator, Status
from bcr_core.files import hash_file
from bcr_core.images.io import load_image
from bcr_core.methods.configs.ghost import MapperConfig
from bcr_core.methods.ghost.dataset import MIN_IMAGES
from bcr_core.methods.ghost.encoding import encode_embedding, encode_victim_tokens
from bcr_core.methods.ghost.mapper import write_tensors
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.encoders.embedder import Embedder

ImagePairs = list[Path]  # the cache files of one image's augmented versions


def augment_image(image: Image.Image, version: int, seed: str, crop_range: tuple[float, float]) -> Image.Image:
    """Return an augmented image. Versions 0 and 1 are uncropped, the rest are random crops; odd ones are flipped."""
    if version > 1:
        rng = random.Random(f"{seed} {version}")
        fraction = rng.uniform(*crop_range)
        width, height = (round(side * fraction) for side in image.size)
        left = rng.randint(0, image.width - width)
        top = rng.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(image) if version % 2 else image


def cache_pairs(
    model: Adapter, embedder: Embedder, image_paths: Sequence[Path], config: MapperConfig, directory: Path
) -> EventGenerator[list[ImagePairs]]:
    """Encode the pairs missing from `directory`, and return each image's pair files.

    Duplicate files count once, so that no image is in both the training and the held-out split.
    """
    pairs_by_digest: dict[str, ImagePairs] = {}
    for number, path in enumerate(image_paths, 1):
        yield Status(f"Encoding image {number} of {len(image_paths)}")
        try:
            digest = hash_file(path)[:24]
            stems = [digest, *(f"{digest}-{version}" for version in range(1, config.versions))]
            pairs = [directory / f"{stem}.safetensors" for stem in stems]
            _encode_missing_pairs(model, embedder, path, pairs, config)
            pairs_by_digest[digest] = pairs
        except InputError as error:
            yield Status(f"Skipped: {error}", is_persistent=True)
    if len(pairs_by_digest) < MIN_IMAGES:
        raise InputError(f"Only {len(pairs_by_digest)} distinct images could be read; a mapper needs {MIN_IMAGES}.")
    return list(pairs_by_digest.values())


def _encode_missing_pairs(
    model: Adapter, embedder: Embedder, path: Path, pairs: ImagePairs, config: MapperConfig
) -> None:
    missing = {version: pair for version, pair in enumerate(pairs) if not pair.exists()}
    if not missing:
        return
    image = load_image(path)
    for version, pair in missing.items():
        augmented = augment_image(image, version, pairs[0].stem, config.crop_range)
        _, tokens = encode_victim_tokens(model, augmented, config.preprocessing)
        embedding = encode_embedding(embedder, augmented, config.preprocessing)
        write_tensors(pair, {"embedding": embedding, "tokens": tokens})


def flatten_pairs(images: Sequence[ImagePairs]) -> list[Path]:
    """Return the pair files of all `images`, in order."""
    return [pair for pairs in images for pair in pairs]


def load_pairs(pairs: Sequence[Path]) -> tuple[Tensor, Tensor]:
    """Return embeddings [pair, embedding] and tokens [pair, token, width], on the CPU."""
    records = [load_file(pair) for pair in pairs]
    embeddings = torch.stack([record["embedding"] for record in records])
    tokens = torch.stack([record["tokens"] for record in records])
    return embeddings, tokens


def iterate_batches(pairs: Sequence[Path], batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield `load_pairs` of each batch; all the tokens of a 7B victim do not fit in memory."""
    for start in range(0, len(pairs), batch_size):
        yield load_pairs(pairs[start : start + batch_size])


def compute_mean_tokens(pairs: Sequence[Path], batch_size: int) -> Tensor:
    """Return the mean of the pairs' tokens, [token, width]."""
    total = torch.zeros(())
    for _, tokens in iterate_batches(pairs, batch_size):
        total = total + tokens.sum(0, dtype=torch.float32)
    return total / len(pairs)
