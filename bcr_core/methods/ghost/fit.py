"""`bcr ghost fit`: encode the images, fit a mapper, evaluate it on held-out images, and save it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bcr_core.errors import InputError
from bcr_core.events import EventGenerator, Status
from bcr_core.files import hash_values
from bcr_core.methods.configs.ghost import MapperConfig
from bcr_core.methods.ghost.dataset import COCO_SAMPLE, list_images
from bcr_core.methods.ghost.mapper import Mapper, save_mapper
from bcr_core.methods.ghost.pairs import ImagePairs, cache_pairs, compute_mean_tokens, flatten_pairs
from bcr_core.methods.ghost.ridge import fit_ridge
from bcr_core.methods.ghost.scores import evaluate_mapper, format_scores
from bcr_core.methods.ghost.settings import EMBEDDER, RIDGE_IMAGE_COUNT, get_mapper_path
from bcr_core.methods.ghost.training import train_mlp
from bcr_core.models import model_cache
from bcr_core.models.encoders.embedder import load_embedder
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec

__all__ = ["MapperTrainer", "format_scores", "fit_default_mapper"]


@dataclass
class MapperTrainer:
    """Fits one mapper. An interrupted fit resumes from its cached pairs and its last checkpoint."""

    spec: ModelSpec
    image_paths: list[Path]
    output_path: Path
    embedder: str
    config: MapperConfig = MapperConfig()
    overwrite: bool = True

    @property
    def cache_directory(self) -> Path:
        """The directory of the cached pairs, keyed by everything that their values depend on."""
        encoding = self.config.model_dump(include={"preprocessing", "crop_range"})
        return self.output_path.parent / "features" / hash_values(self.spec.identity, self.embedder, encoding)

    def fit_mapper(self) -> EventGenerator[dict[str, Any]]:
        """Save the mapper at `output_path`. Return the sample counts and the scores that `format_scores` reads."""
        config = self.config
        model = yield from model_cache.load_adapter_with_progress(self.spec)
        with hardware.translate_memory_errors(self.spec.id):
            yield Status(f"Loading {self.embedder}")
            embedder = load_embedder(self.embedder)
            images = yield from cache_pairs(model, embedder, self.image_paths, config, self.cache_directory)
            embedder.offload_model()
            held_out_count = min(config.max_held_out, math.ceil(len(images) * config.held_out_fraction))
            held_out, training = images[:held_out_count], images[held_out_count:]
            mapper = yield from self._fit_weights(training)
            mapper.embedder = self.embedder
            mapper.victim = self.spec.id
            mapper.preprocessing = config.preprocessing
            training_pairs = flatten_pairs(training)
            mean_tokens = compute_mean_tokens(training_pairs, config.batch_size)
            scores = yield from evaluate_mapper(model, mapper.to(model.device), held_out, mean_tokens)
        self._check_scores(scores)
        save_mapper(mapper, self.output_path, self.overwrite, config=config.model_dump_json())
        return {
            "mapper": str(self.output_path),
            "kind": config.kind,
            "victim": self.spec.id,
            "embedder": self.embedder,
            "photos": len(training),
            "pairs": len(training_pairs),
            "held_out": held_out_count,
            **scores,
        }

    def _fit_weights(self, images: Sequence[ImagePairs]) -> EventGenerator[Mapper]:
        if self.config.kind == "ridge":
            yield Status("Solving the ridge regression")
            return fit_ridge(images, self.config)
        mlp = self.config.mlp
        hidden_width = mlp.llava_next_hidden_width if self.spec.family == "llava_next" else mlp.hidden_width
        return (yield from train_mlp(flatten_pairs(images), hidden_width, self.config))

    def _check_scores(self, scores: dict[str, float]) -> None:
        if scores["error"] < scores["error_of_mean"]:
            return
        remedy = "more images" if self.config.kind == "ridge" else "more images or --epochs"
        raise InputError(
            f"The mapper's held-out error ({scores['error']:.3g}) is not below that of the mean tokens "
            f"({scores['error_of_mean']:.3g}), so it was not saved; fit it again with {remedy}."
        )


def fit_default_mapper(spec: ModelSpec, source: str = COCO_SAMPLE) -> EventGenerator[dict[str, Any]]:
    """Fit a mapper on `source`, a directory or the COCO sample, at `get_mapper_path(spec)`. Return its scores."""
    yield Status("Downloading a sample of COCO" if source == COCO_SAMPLE else "Listing the images")
    image_paths = list_images(source, RIDGE_IMAGE_COUNT, MapperConfig().seed)
    return (yield from MapperTrainer(spec, image_paths, get_mapper_path(spec), EMBEDDER).fit_mapper())
