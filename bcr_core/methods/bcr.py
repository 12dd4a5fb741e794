"""BCR as published: equations 1 to 5."""

from collections.abc import Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from bcr_core.errors import InputError
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.configs import BcrConfig
from bcr_core.methods.objective import ConcealingObjective
from bcr_core.methods.settings import Settings
from bcr_core.models.inference import tower


def compute_stat_loss(roi: Tensor, background: Tensor) -> Tensor:
    """Return equation 2 for the features `roi` and `background`, each [token, width]."""
    return (roi.mean(0) - background.mean(0)).square().sum() + (
        _compute_std(roi) - _compute_std(background)
    ).square().sum()


def _compute_std(features: Tensor) -> Tensor:
    variance = (features - features.mean(0)).square().mean(0)
    return variance.clamp(min=1e-20).sqrt()  # the clamp keeps the gradient finite for a single token


def compute_dict_loss(roi: Tensor, background: Tensor, tau: float, cosine: bool = False) -> Tensor:
    """Return equation 3: the distance of `roi` from a soft assignment to `background`, each [token, width].

    The assignment uses dot products, or cosine similarities if `cosine`.
    """
    queries, keys = (F.normalize(tokens, dim=-1) if cosine else tokens for tokens in (roi, background))
    scores = queries @ keys.T / tau
    # Weights below e^-60 are negligible, and as denormals they slow down a CPU matrix product severely.
    scores = scores.masked_fill(scores < scores.amax(-1, keepdim=True) - 60, -torch.inf)
    return (roi - scores.softmax(-1) @ background).square().sum(-1).mean()


def compute_pres_loss(background: Tensor, clean: Tensor) -> Tensor:
    """Return equation 4 for the features `background` and `clean`, each [token, width]."""
    return (background - clean).square().sum(-1).mean()


def compute_tv_loss(x: Tensor, mask: Tensor) -> Tensor:
    """Return equation 5 for `x` [3, height, width], over neighbour pairs within `mask` [height, width]."""
    horizontal = x.diff(dim=-1).abs() * (mask[:, 1:] & mask[:, :-1])
    vertical = x.diff(dim=-2).abs() * (mask[1:] & mask[:-1])
    return horizontal.sum() + vertical.sum()


class Bcr(ConcealingObjective):
    def __init__(self, attack_input: AttackInput, settings: Settings) -> None:
        super().__init__(attack_input, settings)
        assert isinstance(settings.config, BcrConfig)
        self.config = settings.config
        self.weights = self.config.weights
        self.roi_tokens = self.surrogate.get_token_indices(self.roi)
        self.background_tokens = self.surrogate.get_token_indices(~self.roi & self.views.is_patch)
        if not len(self.background_tokens):
            raise InputError("The boxes touch every patch that the model sees; leave BCR some background.")
        self.roi_pixels = self.perturbation.rasterise_regions(attack_input.regions)
        with torch.no_grad():
            self.clean = [
                features[self.background_tokens] for features in self.extract_features(self.surrogate.clean_pixels)
            ]

    def extract_features(self, pixels: Tensor) -> Iterator[Tensor]:
        """Yield the features [view * token, width] of `pixels` [view, 3, height, width] at each of `config.layers`."""
        for block in islice(tower.run_blocks(self.model, self.views, pixels), max(self.config.layers)):
            if block.number in self.config.layers:
                features = block.output.float()
                yield F.normalize(features, dim=-1) if self.config.normalise else features

    def compute_losses(self, x: Tensor) -> dict[str, Tensor]:
        terms = {name: x.new_zeros(()) for name in ("stat", "dict", "pres", "tv") if self.weights[name]}
        for features, clean in zip(self.extract_features(self.surrogate.preprocess_image(x)), self.clean, strict=True):
            roi = features.index_select(0, self.roi_tokens)
            background = features.index_select(0, self.background_tokens)
            if "stat" in terms:
                terms["stat"] += compute_stat_loss(roi, background)
            if "dict" in terms:
                terms["dict"] += compute_dict_loss(roi, background, self.config.tau, bool(self.config.cosine))
            if "pres" in terms:
                terms["pres"] += compute_pres_loss(background, clean)
        if "tv" in terms:
            terms["tv"] += compute_tv_loss(x, self.roi_pixels)
        return {name: self.weights[name] * term for name, term in terms.items()}  # equation 1
