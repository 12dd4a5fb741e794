"""The losses of wide reach: surrogate encoders on random crops, simulated sharing, and the SSIM penalty."""

import math
import random
from collections.abc import Hashable, Sequence

import torch
from PIL import Image
from torch import Tensor

from bcr_core.attack.crop_surrogate import CropSurrogate
from bcr_core.attack.gradients import attach_gradient, normalise_gradient
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.sharing import SharingSimulator
from bcr_core.events import EventGenerator, Status
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.bcr_plus.losses import SsimLoss, compute_feature_loss
from bcr_core.methods.configs.bcr_plus import BcrPlusConfig
from bcr_core.methods.settings import Settings
from bcr_core.models.encoders import EncoderSpec, find_encoder, get_default_surrogates
from bcr_core.models.encoders.vision_tower import TowerEncoder
from bcr_core.models.loader import PRETRAINED_LOADER, ModelLoader

CROP_ACTIVATIONS_GB = 1.5  # of one crop through the largest encoder; it sets the chunk size, not the result


def get_surrogate_specs(settings: Settings) -> list[EncoderSpec]:
    """Return the encoders that `settings` needs besides the named model; empty unless it has an ensemble."""
    config = settings.config
    if not isinstance(config, BcrPlusConfig) or not config.ensemble:
        return []
    return [find_encoder(name) for name in config.surrogates or get_default_surrogates()]


def load_surrogates(settings: Settings, loader: ModelLoader = PRETRAINED_LOADER) -> EventGenerator[None]:
    """Load the encoders of `settings` before a run, so that the run's time excludes their download."""
    for spec in get_surrogate_specs(settings):
        yield Status(f"Loading {spec.id} (a download of {spec.gb:.1f} GB the first time)")
        loader.load_encoder(spec)


class EnsembleLoss:
    """Moves the encoders' features of random crops towards the references'.

    The `sample_` methods make a step's random choices on the host. The `compute_` methods never wait for it.
    """

    def __init__(
        self,
        attack_input: AttackInput,
        references: Sequence[Image.Image],
        perturbation: Perturbation,
        settings: Settings,
    ) -> None:
        assert isinstance(settings.config, BcrPlusConfig) and settings.config.ensemble
        self.config = config = settings.config.ensemble
        self.perturbation = perturbation
        self.rng = random.Random(settings.seed)
        model = attack_input.model
        self.batch_config = config.gpu if model.device.type == "cuda" else config.cpu
        self.chunk_size = max(1, int(model.activation_budget_gb / CROP_ACTIVATIONS_GB))
        encoders = [
            TowerEncoder(model, config.crops.cpu_grid),
            *map(attack_input.loader.load_encoder, get_surrogate_specs(settings)),
        ]
        targets = [target.regions for target in attack_input.targets]
        self.surrogates = [
            CropSurrogate(encoder, perturbation, references, targets, self.rng, config.crops, self.batch_config)
            for encoder in encoders
        ]
        self.active_indices: tuple[int, ...] = ()  # into `surrogates`
        self.sharing = SharingSimulator(perturbation, config.sharing)

        self.ssim_loss = SsimLoss(perturbation.clean)
        self.movable_value_count = 3 * int(perturbation.mask.sum())
        pixel_fraction = self.movable_value_count / (3 * math.prod(perturbation.size))
        scale = min(1.0, pixel_fraction / config.ssim_nominal_fraction) * min(1, settings.eps / config.ssim_nominal_eps)
        self.ssim_weight = perturbation.clean.new_tensor(settings.config.ssim * scale)

    @property
    def phase(self) -> Hashable:
        """Equal for steps that launch the same kernels."""
        return self.active_indices, self.sharing.simulation

    def sample_transform(self, x: Tensor) -> None:
        """Select the sharing transform of the next step, whose image is `x` [3, height, width]."""
        config = self.config.sharing
        draw = self.rng.random()
        if draw < config.jpeg_probability:
            self.sharing.select_jpeg(x)
        elif draw < config.jpeg_probability + config.half_size_probability:
            self.sharing.select_half_size()
        else:
            self.sharing.select_identity()

    def sample_crops(self) -> None:
        """Select the encoders of the next step, round-robin, and their crops."""
        total = len(self.surrogates)
        start = self.active_indices[-1] + 1 if self.active_indices else 0
        count = min(self.batch_config.encoders_per_step or total, total)
        self.active_indices = tuple((start + offset) % total for offset in range(count))
        for index in self.active_indices:
            self.surrogates[index].sample_batch()

    def transform_image(self, x: Tensor) -> Tensor:
        """Return `x` [3, height, width] after the selected transform, with a normalised gradient."""
        return self.sharing.apply_transform(normalise_gradient(x, self.perturbation.mask))

    def compute_feature_term(self, x: Tensor) -> Tensor:
        """Return the mean feature loss of `x` [3, height, width]. Each encoder's gradient gets the same norm."""
        pairs = [self.compute_encoder_gradient(self.surrogates[index], x) for index in self.active_indices]
        gradients = [gradient / gradient.norm().clamp(min=1e-30) for _, gradient in pairs]
        return attach_gradient(torch.stack([loss for loss, _ in pairs]).mean(), x, torch.stack(gradients).sum(0))

    def compute_encoder_gradient(self, surrogate: CropSurrogate, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean loss over the crops of `surrogate`, and its gradient. Only one chunk's activations live."""
        x = x.detach().requires_grad_()
        crop_count = self.batch_config.crops_per_step
        loss, gradient = x.new_zeros(()), torch.zeros_like(x)
        for start in range(0, crop_count, self.chunk_size):
            features = surrogate.extract_features(x, slice(start, start + self.chunk_size))
            chunk_loss = compute_feature_loss(features, self.config.overshoot, self.config.cosine_weight).sum()
            gradient += torch.autograd.grad(chunk_loss, x)[0]
            loss += chunk_loss.detach()
        return loss / crop_count, gradient / crop_count

    def compute_ssim_term(self, x: Tensor) -> Tensor:
        """Return the weighted 1 - SSIM of `x` [3, height, width], per value that may change."""
        return self.ssim_weight * self.ssim_loss(x).sum() / self.movable_value_count

    def decay_ssim_weight(self) -> None:
        self.ssim_weight.mul_(self.config.ssim_decay)
