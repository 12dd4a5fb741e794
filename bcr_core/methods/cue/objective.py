"""Cue's losses: the image-text similarity of random crops of the region, and the victim's P(yes)."""

import math
import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core import transforms
from bcr_core.attack.crops import Crop, resample_change, resize_crop
from bcr_core.attack.gradients import normalise_gradient
from bcr_core.attack.settings import LoopSettings
from bcr_core.images.boxes import Box, Size
from bcr_core.images.regions import Region, get_bounding_box
from bcr_core.methods.configs.ghost import CueConfig
from bcr_core.methods.cue.similarity import TextSimilarity
from bcr_core.methods.ghost.ghost_input import GhostInput
from bcr_core.methods.ghost.questions import format_questions
from bcr_core.methods.objective import ModelObjective
from bcr_core.models.inference.generation import build_direct_turn
from bcr_core.models.inference.prompt_batch import create_prompt_batch
from bcr_core.models.inference.tower import TokenCache, compute_output_tokens
from bcr_core.models.views import Views
from bcr_core.transforms import differentiable, scale_size


class Cue(ModelObjective):
    """Name steps run until the first validation; after it, most steps are victim steps.

    A victim step recomputes only the region's tokens, which approximates the tower. If no validation passes, the final
    steps are exact. The two copies are the saved file and its downscaled, JPEG-compressed version.
    """

    def __init__(
        self,
        ghost_input: GhostInput,
        region: Box,
        similarity: TextSimilarity,
        settings: LoopSettings,
        config: CueConfig,
    ) -> None:
        self.config = config  # the base constructor calls `compute_working_size`, which reads it
        super().__init__(ghost_input.model, ghost_input.image, ghost_input.clean, [region], settings)
        self.region = region
        self.similarity = similarity
        self.rng = random.Random(settings.seed)
        self.noise_generator = torch.Generator().manual_seed(settings.seed)
        roi = self.surrogate.get_roi_mask([_inset_box(region, config.roi_inset)])
        self.preprocessors = [self.surrogate.preprocess_image, self._preprocess_shared_copy]  # one per copy
        self.caches = [TokenCache(self.model, self.views, roi) for _ in self.preprocessors]
        turns = [build_direct_turn(self.model, question) for question in format_questions(ghost_input.object_name)]
        self.question_batch = create_prompt_batch(self.model, self.views, turns)
        self.single_question_batches = [create_prompt_batch(self.model, self.views, [turn]) for turn in turns]
        clean_margins = self._compute_margins(ghost_input.clean.tokens)
        self.margins = clean_margins.repeat(len(self.preprocessors), 1)  # [copy, question]
        self.first_validation = min(
            config.first_validation_step, int(config.first_validation_fraction * settings.steps)
        )
        self.first_exact_step = settings.steps - int(config.exact_fraction * settings.steps)
        self.is_victim_step = False
        self.is_exact = False
        self.victim_step_count = 0
        self.has_passed = False
        self.last_terms: dict[str, Tensor] = {}  # each term's last value, so that its curve has no gaps

    def compute_working_size(self, image: Image.Image, movable: Sequence[Region], views: Views) -> Size:
        region_side = math.sqrt(get_bounding_box(movable[0]).area)
        return scale_size(image.size, min(1.0, self.config.working_side / region_side))

    def get_step_scale(self, step: int) -> float:
        if step >= self.first_exact_step:
            return self.config.exact_step_scale
        return 1 - (1 - self.config.final_step_scale) * min(1, step / max(1, self.first_validation))

    def prepare_step(self, x: Tensor, step: int) -> None:
        if step >= self.first_exact_step:
            self.has_passed = self.is_exact and float(self.margins[0].min().sigmoid()) >= self.config.yes_threshold
            self.is_exact = True
            self.is_victim_step = True
            return
        step_offset = step - self.first_validation
        if step_offset >= 0 and step_offset % self.config.validation_interval == 0:
            self._validate_copies(x)
            self.has_passed = step > 0 and float(self.margins.min().sigmoid()) >= self.config.validation_threshold
        self.is_victim_step = step_offset >= 0 and step_offset % self.config.name_interval != 0

    @torch.no_grad()
    def _validate_copies(self, x: Tensor) -> None:
        """Update `margins` for every question, recomputing all tokens of each copy."""
        for copy_index, (preprocess, cache) in enumerate(zip(self.preprocessors, self.caches, strict=True)):
            tokens = self.surrogate.merge_view_tokens(cache.refresh_all(preprocess(x)))
            self.margins[copy_index] = self._compute_margins(tokens)

    def should_stop(self) -> bool:
        """Return whether every question passed its threshold: on both copies, or in an exact step on the file."""
        return self.has_passed

    def get_metrics(self) -> dict[str, float]:
        """Return the file's most recent P(yes), averaged over the questions."""
        return {"P(yes)": float(self.margins[0].sigmoid().mean())}

    def compute_losses(self, x: Tensor) -> dict[str, Tensor]:
        """Return this step's term for `x` [3, height, width], and the other term's last value, detached."""
        x = _register_gradient_smoothing(normalise_gradient(x, self.perturbation.mask), self.config)
        compute_yes_loss = self._compute_exact_yes_loss if self.is_exact else self._compute_yes_loss
        terms = self.last_terms | (
            {"yes": compute_yes_loss(x)} if self.is_victim_step else {"name": self._compute_name_loss(x)}
        )
        self.last_terms = {name: term.detach() for name, term in terms.items()}
        return terms

    def _compute_name_loss(self, x: Tensor) -> Tensor:
        crop, side = self._sample_crop(), self.similarity.encoder.side
        pixels = resize_crop(self.perturbation.source_image, crop, (side, side)).to(x.device)
        pixels = pixels + resample_change(self.perturbation, x, x.new_tensor([crop.box]), side)[0]
        if self.rng.random() < self.config.flip_probability:
            pixels = pixels.flip(-1)
        noise = torch.randn(pixels.shape, generator=self.noise_generator).to(pixels.device)
        return 1 - self.similarity(pixels + self.config.pixel_noise * noise)

    def _compute_yes_loss(self, x: Tensor) -> Tensor:
        """Return -log P(yes) of the lowest-margin question, alternating copies. Only the region's tokens are run."""
        copy_index = self.victim_step_count % len(self.preprocessors)
        self.victim_step_count += 1
        worst_index = int(self.margins[copy_index].argmin())
        pixels = self.preprocessors[copy_index](x)
        tokens = self.surrogate.merge_view_tokens(self.caches[copy_index].compute_tokens(pixels))
        (margin,) = self.model.compute_yes_margin(self.single_question_batches[worst_index].compute_logits(tokens)[0])
        self.margins[copy_index, worst_index] = margin.detach()
        return F.softplus(-margin)

    def _compute_exact_yes_loss(self, x: Tensor) -> Tensor:
        """Return the pixel baseline's loss: every question, with all tokens recomputed."""
        tokens = compute_output_tokens(self.model, self.views, self.surrogate.preprocess_image(x))
        margins = self._compute_margins(self.surrogate.merge_view_tokens(tokens))
        self.margins[0] = margins.detach()
        return F.softplus(self.config.margin - margins).mean()

    def _compute_margins(self, tokens: Tensor) -> Tensor:
        """Return the log-odds of yes [question] for the tower's `tokens` [view, token, width]."""
        return self.model.compute_yes_margin(torch.cat(self.question_batch.compute_logits(tokens)))

    def _preprocess_shared_copy(self, x: Tensor) -> Tensor:
        """Return the victim's input after real downscaling and JPEG, with a straight-through gradient."""
        rendered = self.perturbation.render_image(x)
        resized = transforms.apply_resize(rendered, self.config.shared_scale)
        compressed = transforms.apply_jpeg(resized, self.config.shared_jpeg_quality)
        shared = compressed.resize(rendered.size, Image.Resampling.LANCZOS)
        pixels = self.surrogate.preprocess_image(x)
        return self.model.build_views(shared).pixels[self.surrogate.perturbed_views] + pixels - pixels.detach()

    def _sample_crop(self) -> Crop:
        """Return a randomly zoomed and shifted crop of the region, so that the cue is independent of any patch grid."""
        x0, y0, x1, y1 = self.region
        image = self.perturbation.source_image
        left, width = self._sample_interval(x0, x1, image.width)
        top, height = self._sample_interval(y0, y1, image.height)
        return Crop(left, top, width, height)

    def _sample_interval(self, low: int, high: int, side: int) -> tuple[float, float]:
        """Return a random crop's start and length along one axis."""
        length = (high - low) * self.rng.uniform(*self.config.zoom_range)
        start = (low + high - length) / 2 + length * self.rng.uniform(-self.config.max_shift, self.config.max_shift)
        return min(max(start, 0), side - length), length


def _inset_box(box: Box, inset: int) -> Box:
    """Return `box` shrunk by `inset` pixels on each side."""
    return Box(box.x0 + inset, box.y0 + inset, box.x1 - inset, box.y1 - inset)


def _register_gradient_smoothing(x: Tensor, config: CueConfig) -> Tensor:
    """Return a view of `x` [3, height, width] whose gradient has less chroma and amplified low frequencies."""

    def smooth_gradient(grad: Tensor) -> Tensor:
        grad = grad.mean(0, keepdim=True).lerp(grad, config.chroma_scale)
        return grad + sum(weight * differentiable.apply_blur(grad, sigma) for sigma, weight in config.gradient_blurs)

    view = x.view_as(x)
    view.register_hook(smooth_gradient)
    return view
