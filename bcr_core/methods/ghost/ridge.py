"""Fitting a `RidgeMapper`: ridge regression on the embeddings' leading principal components."""

from collections.abc import Iterable, Sequence
from itertools import chain, product

import torch
import torch.nn.functional as F
from torch import Tensor

from bcr_core.methods.configs.ghost import MapperConfig, RidgeConfig
from bcr_core.methods.ghost.mapper import RidgeMapper
from bcr_core.methods.ghost.pairs import ImagePairs, flatten_pairs, iterate_batches


def fit_ridge(images: Sequence[ImagePairs], config: MapperConfig) -> RidgeMapper:
    """Return the mapper whose regularisation strengths minimise the error in a cross-validation grouped by image.

    An embedding encodes content better than position, so the tokens' mean over positions and the residual (their
    layout) have separate strengths. The two components are orthogonal, so each strength is selected independently.
    """
    pairs = flatten_pairs(images)
    ridge = config.ridge
    embeddings, samples = _sample_channels(iterate_batches(pairs, config.batch_size), ridge)
    folds = torch.tensor([index % ridge.fold_count for index, image_pairs in enumerate(images) for _ in image_pairs])
    pooled = samples.mean(1, keepdim=True)
    strength = _select_strength(embeddings, pooled, folds, ridge)
    layout_strength = _select_strength(embeddings, samples - pooled, folds, ridge)
    token_batches = (tokens for _, tokens in iterate_batches(pairs, config.batch_size))
    return solve_ridge(embeddings, token_batches, strength, layout_strength, ridge.rank)


def solve_ridge(
    embeddings: Tensor, token_batches: Iterable[Tensor], strength: float, layout_strength: float, rank: int
) -> RidgeMapper:
    """Return the mapper from `embeddings` [pair, embedding] to `token_batches`, each [pair, token, width]."""
    centre = embeddings.mean(0)
    centred = embeddings - centre
    unit = centred.square().sum(1).mean() + 1e-8
    u, s, vh = torch.linalg.svd(centred, full_matrices=False)
    weights = (vh.T * s / (s.square() + strength * unit))[:, :rank]
    layout_scales = ((s.square() + strength * unit) / (s.square() + layout_strength * unit))[:rank]

    # Row 0 of `projection` averages the tokens, and each other row projects them onto one component.
    projection = torch.cat([torch.full((1, len(u)), 1 / len(u)), u.T[:rank]])
    remaining_batches = iter(token_batches)
    first_batch = next(remaining_batches)
    origin = first_batch[0].float()  # subtracted from every pair, so that a common offset costs no precision
    projected = torch.zeros(len(projection), *origin.shape)
    start = 0
    for tokens in chain([first_batch], remaining_batches):
        projected.flatten(1).addmm_(projection[:, start : start + len(tokens)], (tokens - origin).flatten(1))
        start += len(tokens)
    basis = projected[1:]
    basis.lerp_(basis.mean(1, keepdim=True), 1 - layout_scales[:, None, None])
    return RidgeMapper(centre, weights, origin + projected[0], basis.to(first_batch.dtype))


def _sample_channels(batches: Iterable[tuple[Tensor, Tensor]], config: RidgeConfig) -> tuple[Tensor, Tensor]:
    """Return embeddings [pair, embedding] and one random subset of the tokens' channels, [pair, token, channel]."""
    embeddings = []
    samples = []
    for batch_embeddings, tokens in batches:
        generator = torch.Generator().manual_seed(config.channel_seed)
        channels = torch.randperm(tokens.shape[-1], generator=generator)[: config.channel_count]
        embeddings.append(batch_embeddings)
        samples.append(tokens[..., channels].float())
    return torch.cat(embeddings), torch.cat(samples)


def _select_strength(embeddings: Tensor, samples: Tensor, folds: Tensor, config: RidgeConfig) -> float:
    errors = dict.fromkeys(config.strengths, 0.0)
    for fold, strength in product(folds.unique(), config.strengths):
        held_out = folds == fold
        mapper = solve_ridge(embeddings[~held_out], [samples[~held_out]], strength, strength, config.rank)
        errors[strength] += F.mse_loss(mapper(embeddings[held_out]), samples[held_out], reduction="sum").item()
    return min(errors, key=errors.__getitem__)
