"""The `anchor` term: the named model's visual features against the references'."""

import torch.nn.functional as F
from torch import Tensor

from bcr_core.attack.surrogate import Surrogate
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.configs.bcr_plus import AnchorConfig
from bcr_core.methods.prm import compute_mean_cosine
from bcr_core.models.inference.tower import ImageFeatures
from bcr_core.text.prompts import TRAINING_PROMPTS


class AnchorLoss:
    """Cosine distances to the references, at the tower's output and after the connector."""

    def __init__(
        self,
        attack_input: AttackInput,
        reference_features: ImageFeatures,
        surrogate: Surrogate,
        config: AnchorConfig,
        whole_image: bool,
    ) -> None:
        self.model = attack_input.model
        self.views = attack_input.clean.views

        # A few channels dominate every token's norm, so each channel is standardised before the cosine.
        clean, reference = (
            _normalise_tokens(image.tokens[surrogate.perturbed_views].flatten(0, 1))
            for image in (attack_input.clean, reference_features)
        )
        self.mean = reference.mean(0)
        self.std = reference.std(0) + 1e-6
        roi = surrogate.get_roi_mask(attack_input.regions)
        shifts = ((clean - reference) / self.std).square().sum(-1).view_as(roi).cpu().masked_fill(roi, 0)
        most_shifted = shifts.topk(round(config.outside_token_fraction * shifts.shape[1])).indices
        self.active_tokens = roi.scatter(1, most_shifted, True) | whole_image  # [touched view, token]
        self.active_indices = surrogate.get_token_indices(self.active_tokens)
        self.target_tokens = ((reference - self.mean) / self.std)[self.active_indices]

        # Each of the connector's features is weighted by its distance between the original and the references.
        self.connector_prompt = self.model.tokenize_connector_prompt(next(iter(TRAINING_PROMPTS)))
        clean_features = self.run_connector(attack_input.clean.tokens).float()
        self.target_features = self.run_connector(reference_features.tokens).float()
        distances = (1 - F.cosine_similarity(clean_features, self.target_features, dim=-1)).clamp(min=0)
        self.feature_weights = distances / distances.sum().clamp(min=1e-6)

    def run_connector(self, tokens: Tensor) -> Tensor:
        """Return the connector's output [feature, width] for the tower's `tokens` [view, token, width]."""
        return self.model.apply_connector(tokens, self.views, self.connector_prompt)

    def standardise_tokens(self, tokens: Tensor) -> Tensor:
        """Return the active rows of `tokens` [touched view * token, width], standardised by channel."""
        return (_normalise_tokens(tokens.index_select(0, self.active_indices)) - self.mean) / self.std

    def __call__(self, standardised_tokens: Tensor, features: Tensor) -> Tensor:
        """Return the loss for the outputs of `standardise_tokens` and `run_connector`."""
        distances = 1 - F.cosine_similarity(features.float(), self.target_features, dim=-1)
        connector_loss = distances @ self.feature_weights
        return 1 - compute_mean_cosine(standardised_tokens, self.target_tokens) + connector_loss


def _normalise_tokens(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens.float(), tokens.shape[-1:])
