"""The Fréchet distance between two image sets, on the pooled features of a timm model from the Hub."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bcr_core.evaluation import classifier
from bcr_core.images.io import load_image
from bcr_core.models.loading import hardware


def compute_frechet_distance(a: Tensor, b: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to `a` and `b`, each [image, feature]."""
    root_a = _compute_covariance_root(a.double())
    root_b = _compute_covariance_root(b.double())
    # The covariances' cross term is a nuclear norm, which needs no matrix square root.
    cross_term = torch.linalg.svdvals(root_a @ root_b.T).sum()
    covariance_term = root_a.square().sum() + root_b.square().sum() - 2 * cross_term
    mean_term = (a.double().mean(0) - b.double().mean(0)).square().sum()
    return float(mean_term + covariance_term)


def _compute_covariance_root(features: Tensor) -> Tensor:
    """Return R such that RᵀR is the covariance of `features` [image, feature]."""
    centred = features - features.mean(0)
    return torch.linalg.qr(centred / (len(features) - 1) ** 0.5, mode="r").R


def load_feature_extractor(repo: str) -> tuple[Any, Any]:
    """Return the timm model `repo` without its classifier, and its preprocessing transform."""
    return classifier.load_network(repo, "another model with --fid-model", num_classes=0)


def compute_fid(repo: str, images: Sequence[Path], reference_images: Sequence[Path]) -> float | None:
    """Return the FID between two sets of image files, or None if either has fewer than two."""
    if min(len(images), len(reference_images)) < 2:
        return None
    a, b = (torch.stack([_extract_features(repo, path) for path in paths]) for paths in (images, reference_images))
    return compute_frechet_distance(a, b)


@lru_cache(maxsize=20_000)
@torch.no_grad()
def _extract_features(repo: str, path: Path) -> Tensor:
    hf_model, transform = load_feature_extractor(repo)
    return hf_model(transform(load_image(path))[None].to(hardware.get_device()))[0].cpu()
