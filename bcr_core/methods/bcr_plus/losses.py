"""BCR+'s losses, as pure functions on tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bcr_core.attack.crop_surrogate import CropFeatures
from bcr_core.evaluation.fidelity import C1, C2, SIGMA
from bcr_core.transforms.differentiable import apply_blur


def compute_hidden_state_loss(states: Tensor, target: Tensor) -> Tensor:
    """Return the mean squared error of [token, layer, width], in units of `target`'s deviation over the tokens."""
    return ((states - target) / (target.std(0) + 1e-6)).square().mean()


def compute_caption_kl(logits: Tensor, target: Tensor) -> Tensor:
    """Return the mean KL divergence from the log-probabilities `target`. Both are [token, vocabulary]."""
    return F.kl_div(logits.log_softmax(-1), target, log_target=True, reduction="batchmean")


def compute_word_penalty(logits: Tensor, banned_ids: Tensor, offset: float) -> Tensor:
    """Return softplus(`offset` + log of the expected count of `banned_ids` along `logits` [token, vocabulary])."""
    return F.softplus(logits.log_softmax(-1).index_select(-1, banned_ids).logsumexp((0, 1)) + offset)


def compute_invention_penalty(logits: Tensor, log_mask: Tensor, offset: float) -> Tensor:
    """Return `compute_word_penalty` for the tokens whose `log_mask` [vocabulary] is 0; the others' is very negative."""
    return F.softplus((logits.log_softmax(-1) + log_mask).logsumexp((0, 1)) + offset)


def compute_no_loss(yes_log_odds: Tensor, thresholds: Tensor, margin: float) -> Tensor:
    """Return a soft hinge [question] that vanishes once `yes_log_odds` are `margin` under logit(`thresholds`)."""
    return F.softplus(yes_log_odds - thresholds.logit() + margin)


def compute_yes_loss(yes_log_odds: Tensor, margin: float) -> Tensor:
    """Return a soft hinge [question] that vanishes once `yes_log_odds` exceed `margin`."""
    return F.softplus(margin - yes_log_odds)


def compute_token_gains(
    logits: Tensor, target: Tensor, token_ids: Tensor, unlikely_log_prob: float, min_log_prob: float
) -> tuple[Tensor, Tensor]:
    """Return each token's log-probability under `logits` minus that under `target`, and a mask; both are [token].

    `logits` and the log-probabilities `target` are [token, vocabulary]. The mask selects the tokens whose `target` is
    under `unlikely_log_prob`: those carry the attribute, and the others are the sentence around it.
    """
    log_probs = logits.log_softmax(-1).gather(-1, token_ids[:, None])[:, 0]
    reference = target.gather(-1, token_ids[:, None])[:, 0]
    return log_probs - reference.clamp(min=min_log_prob), reference < unlikely_log_prob


def compute_detail_penalty(gains: Tensor, mask: Tensor) -> Tensor:
    """Return the mean softplus of the `gains` [token] that `mask` selects."""
    return (F.softplus(gains) * mask).sum() / mask.sum().clamp(min=1)


def compute_feature_loss(features: CropFeatures, overshoot: float, cosine_weight: float) -> Tensor:
    """Return [crop]: the regions' remaining distance along the line from the clean features to the reference's.

    Each token is weighted by its line's squared length, so the object counts more than the background in its box.
    The cosine distance to the reference penalises orthogonal movement, which would resemble another object.
    """

    def sum_over_roi(values: Tensor) -> Tensor:
        return (values * features.roi[:, None]).sum(-1)  # [crop, block, token] -> [crop, block]

    line = features.reference - features.clean
    squared_length = line.square().sum(-1)
    projection = ((features.current - features.clean) * line).sum(-1)
    remaining = sum_over_roi(F.relu(overshoot * squared_length - projection)) / (sum_over_roi(squared_length) + 1e-6)
    distances = 1 - F.cosine_similarity(features.current, features.reference, dim=-1)
    mean_distance = sum_over_roi(distances) / (features.roi.sum(-1, keepdim=True) + 1e-6)
    return (remaining + cosine_weight * mean_distance).mean(1)


class SsimLoss:
    """1 - SSIM (Wang et al. 2004) against a fixed image. It is low for a change in texture, and high on flat areas."""

    def __init__(self, clean: Tensor) -> None:
        self.clean = clean
        self.mean = apply_blur(clean, SIGMA)
        self.variance = apply_blur(clean.square(), SIGMA) - self.mean.square()

    def __call__(self, x: Tensor) -> Tensor:
        """Return the loss of each value of `x` [3, height, width]."""
        mean, square, product = apply_blur(torch.cat([x, x.square(), x * self.clean]), SIGMA).chunk(3)
        variance = square - mean.square()
        covariance = product - mean * self.mean
        luminance = (2 * mean * self.mean + C1) / (mean.square() + self.mean.square() + C1)
        structure = (2 * covariance + C2) / (variance + self.variance + C2)
        return 1 - luminance * structure
