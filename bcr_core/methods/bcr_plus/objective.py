"""BCR+'s objective. It composes the schedule, the losses, validation and hard-example mining."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import torch
from PIL import Image
from torch import Tensor

from bcr_core import transforms
from bcr_core.images.boxes import Size, get_enclosing_box
from bcr_core.images.regions import Region, get_bounding_box
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.bcr_plus import mining
from bcr_core.methods.bcr_plus.anchor import AnchorLoss
from bcr_core.methods.bcr_plus.ensemble import EnsembleLoss
from bcr_core.methods.bcr_plus.language import LanguageLoss
from bcr_core.methods.bcr_plus.references import References, build_references
from bcr_core.methods.bcr_plus.schedule import Schedule
from bcr_core.methods.bcr_plus.teacher import Teacher
from bcr_core.methods.bcr_plus.training_set import TrainingSet
from bcr_core.methods.bcr_plus.validation import ValidationResult, Validator
from bcr_core.methods.configs.bcr_plus import BcrPlusConfig
from bcr_core.methods.objective import ConcealingObjective
from bcr_core.methods.settings import Settings
from bcr_core.models.inference.tower import ImageFeatures, TokenCache, encode_image
from bcr_core.models.views import Views
from bcr_core.transforms import scale_size
from bcr_core.transforms.differentiable import Jpeg

VALIDATION_TRANSFORMS = {"half": lambda image: transforms.apply_resize(image, 0.5), "jpeg": transforms.apply_jpeg}


@dataclass(frozen=True)
class LanguageComponents:
    """The parts that need the teacher's decoded answers."""

    training_set: TrainingSet
    loss: LanguageLoss
    validator: Validator


def build_language_components(
    attack_input: AttackInput, references: References, config: BcrPlusConfig
) -> LanguageComponents:
    """Decode the teacher's answers, and return the components with the original's leaks as training data."""
    teacher = Teacher(attack_input, references, config)
    training_set = TrainingSet(attack_input, teacher, config.language)
    validator = Validator(teacher, training_set, attack_input.clean, config)
    training_set.leaks = validator.original_leaks
    if validator.has_forced_answers:
        training_set.add_leaks(validator.find_supported_statements(attack_input.clean))
    training_set.build_batches()
    return LanguageComponents(training_set, LanguageLoss(teacher, training_set, config), validator)


class BcrPlus(ConcealingObjective):
    """Matches the references' visual features and the teacher's outputs, until a validation passes."""

    def __init__(self, attack_input: AttackInput, settings: Settings) -> None:
        assert isinstance(settings.config, BcrPlusConfig)
        self.config = config = settings.config
        super().__init__(attack_input, settings)
        self.betas = config.schedule.betas
        self.replayable = self.model.replayable
        self.schedule = Schedule(
            config.schedule,
            settings.steps,
            token_fraction=1.0 if settings.whole_image else float(self.roi.float().mean()),
            pixel_fraction=int(self.perturbation.mask.sum()) / math.prod(self.perturbation.size),
            has_text=any(target.has_text for target in attack_input.attributes),
        )
        self.perturbation.limit_budget(self.schedule.get_eps_fraction(0))
        self.references = references = build_references(attack_input, config.references)
        self.anchor = AnchorLoss(
            attack_input, references.features, self.surrogate, config.anchoring, settings.whole_image
        )
        self.cache = TokenCache(self.model, self.views, self.anchor.active_tokens)
        self.jpeg = Jpeg(config.schedule.jpeg_quality, self.model.device)
        self.ensemble = (
            EnsembleLoss(attack_input, references.images, self.perturbation, settings) if config.ensemble else None
        )
        self.language: LanguageComponents | None = None  # built when first needed
        self.average = self.perturbation.project_image(self.get_initial_image()) if config.schedule.averaging else None

        self.step = 0
        self.model_step_count = 0
        self.batch_index = 0
        self.validation_count = 0
        self.passed = False
        self.failed_transform: str | None = None  # of the last validation, if only a shared copy failed
        self.checkpoint: Tensor | None = None  # the validated image with the lowest score
        self.checkpoint_score = math.inf

    def compute_working_size(self, image: Image.Image, movable: Sequence[Region], views: Views) -> Size:
        """With an ensemble, the regions' size sets the resolution: a crop shows detail that the whole view lacks."""
        if not self.config.ensemble:
            return super().compute_working_size(image, movable, views)
        area = get_enclosing_box([get_bounding_box(region) for region in movable]).area
        return scale_size(image.size, min(1.0, math.sqrt(self.config.ensemble.working_pixel_count / area)))

    def get_initial_image(self) -> Tensor:
        """Return the image faded towards the background. Steps change colours slowly, and inventions follow them."""
        clean = self.perturbation.clean
        config = self.config.anchoring
        limit = config.fade_fraction * self.settings.eps * self.schedule.get_eps_fraction(0)
        shift = (self.perturbation.crop_to_tensor(self.references.images[-1]) - clean.cpu()).clamp(-limit, limit)
        planes = [cv2.GaussianBlur(plane, (0, 0), config.fade_sigma) for plane in shift.numpy()]
        return clean + torch.stack([clean.new_tensor(plane) for plane in planes])

    def get_step_scale(self, step: int) -> float:
        return self.schedule.get_step_scale(step)

    def prepare_step(self, x: Tensor, step: int) -> None:
        self.step = step
        if self.average is not None:
            self.average = self.average.lerp(x, self.schedule.averaging)
        if self.schedule.is_validation_step(step):
            self._validate_image(x if self.average is None else self.perturbation.quantise_image(self.average))
        elif self.schedule.is_refresh_step(step) or (self.schedule.is_model_step(step) and not self.cache.keys):
            self.cache.refresh_all(self.surrogate.preprocess_image(x))
        if self.passed:
            return
        if self.schedule.is_model_step(step):
            self._prepare_model_step(x, step)
        elif self.ensemble:
            self.ensemble.sample_transform(x)
            self.ensemble.sample_crops()
            self.phase = self.ensemble.phase

    def _prepare_model_step(self, x: Tensor, step: int) -> None:
        # Step 0 uses the anchor alone, so that the loss curve starts before the teacher's answers are decoded.
        if step or not self.config.anchor:
            training_set = self._get_language().training_set
            self.batch_index = self.model_step_count % len(training_set.batches)
            self.phase = training_set.version, self.batch_index, self.schedule.is_jpeg_step(step)
        self.model_step_count += 1
        if not self.ensemble:
            return
        self.phase = None  # too few of these steps are alike to repay a CUDA graph
        if self.failed_transform and self.ensemble.rng.random() < self.ensemble.config.sharing.repair_probability:
            self.ensemble.sharing.select_real_transform(x, self._render_shared_copy(x, self.failed_transform))
        else:
            self.ensemble.sample_transform(x)

    def _get_language(self) -> LanguageComponents:
        self.language = self.language or build_language_components(self.attack_input, self.references, self.config)
        return self.language

    def _validate_image(self, image: Tensor) -> None:
        """Validate `image` and then its shared copies, and set `passed`. Only `image` itself ranks checkpoints."""
        result = self._validate_and_mine(self.surrogate.preprocess_image(image), self.validation_count)
        if result.passed or result.score <= self.checkpoint_score:
            self.checkpoint, self.checkpoint_score = image, result.score
        self.failed_transform = self._find_failed_transform(image) if result.passed else None
        self.passed = result.passed and not self.failed_transform and not self._is_named_in_crop(image)
        self.validation_count += 1
        if not self.passed:
            self.perturbation.limit_budget(self.schedule.get_eps_fraction(self.validation_count))
            if self.ensemble:
                self.ensemble.decay_ssim_weight()

    def _find_failed_transform(self, image: Tensor) -> str | None:
        for name in self.config.validation.transforms:
            pixels = self.model.build_views(self._render_shared_copy(image, name)).pixels
            if not self._validate_and_mine(pixels[self.surrogate.perturbed_views], math.inf).passed:
                return name
        return None

    def _render_shared_copy(self, image: Tensor, transform: str) -> Image.Image:
        """Return the rendered file after `transform`, resized back to the file's size as a processor would."""
        rendered = self.perturbation.render_image(image)
        return VALIDATION_TRANSFORMS[transform](rendered).resize(rendered.size, Image.Resampling.LANCZOS)

    def _is_named_in_crop(self, image: Tensor) -> bool:
        if self.validation_count >= self.config.validation.crop_validation_count:
            return False
        rendered = self.perturbation.render_image(image)
        boxes = [transforms.get_padded_box(target.boxes, rendered.size) for target in self.attack_input.targets]
        validator = self._get_language().validator
        return any(validator.is_named_in(encode_image(self.model, rendered.crop(box))) for box in boxes)

    def _validate_and_mine(self, pixels: Tensor, failure_count: float) -> ValidationResult:
        """Validate the tower's input `pixels` [touched view, 3, height, width], and train on what fails."""
        language = self._get_language()
        tokens = self.surrogate.merge_view_tokens(self.cache.refresh_all(pixels))
        result = language.validator.validate(ImageFeatures(self.views, tokens), failure_count)
        if not result.passed:
            mining.raise_failed_weights(result, language.loss, self.config.mining)
            mining.add_hard_examples(result, language.training_set, self.config.mining)
        return result

    def should_stop(self) -> bool:
        return self.passed

    def select_best_image(self, x: Tensor) -> Tensor:
        """Return the image that passed; else a checkpoint without a leak; else the last image."""
        if self.checkpoint is not None and self.checkpoint_score < 1 and not self.passed:
            return self.checkpoint
        return x if self.average is None else self.average

    def compute_losses(self, x: Tensor) -> dict[str, Tensor]:
        if not self.ensemble:
            return self._compute_model_terms(x)
        transformed = self.ensemble.transform_image(x)
        if self.schedule.is_model_step(self.step):
            terms = self._compute_model_terms(transformed)
        else:
            terms = {"features": self.ensemble.compute_feature_term(transformed)}
        return terms | {"ssim": self.ensemble.compute_ssim_term(x)}

    def _compute_model_terms(self, x: Tensor) -> dict[str, Tensor]:
        x = self.jpeg(x) if self.schedule.is_jpeg_step(self.step) else x
        tokens = self.cache.compute_tokens(self.surrogate.preprocess_image(x))
        standardised_tokens = self.anchor.standardise_tokens(tokens)
        all_tokens = self.surrogate.merge_view_tokens(tokens)
        features = self.anchor.run_connector(all_tokens)
        terms = {}
        if self.config.anchor:
            terms["anchor"] = self.config.anchor * self.anchor(standardised_tokens, features)
        if self.language:
            batch = self.language.training_set.batches[self.batch_index]
            terms |= self.language.loss.compute_terms(batch, all_tokens, features)
        return terms

    def get_metrics(self) -> dict[str, float]:
        return self.language.loss.get_metrics() if self.language else {}
