"""Differentiable simulations of what sharing does to a perturbed image."""

from typing import Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core import transforms
from bcr_core.attack.configs import SharingConfig
from bcr_core.attack.perturbation import Perturbation
from bcr_core.transforms import differentiable

# "jpeg" and "half" are simulated on the device. "error" adds the measured error of a real transform.
Simulation = Literal["none", "jpeg", "half", "error"]


class SharingSimulator:
    """Call a `select_` method before a step, and `apply_transform` in it, which never waits for the host."""

    def __init__(self, perturbation: Perturbation, config: SharingConfig) -> None:
        self.perturbation = perturbation
        self.config = config
        longer_side = max(perturbation.source_image.size)
        self.sides = [longer_side, *(side for side in config.upload_sides if side < longer_side)]
        self.half_scale = 0.5 * perturbation.source_image.width / perturbation.size[0]
        self.compression_count = 0
        self.simulation: Simulation = "none"
        self.error = torch.zeros_like(perturbation.clean)

    def select_identity(self) -> None:
        self.simulation = "none"

    def select_half_size(self) -> None:
        """Select downscaling to half the file's resolution, which a coarser working copy already includes."""
        self.simulation = "half" if self.half_scale < 1 else "none"

    def select_jpeg(self, x: Tensor) -> None:
        """Select JPEG 75 on the file's grid, at the full size and at each upload size round-robin.

        At the file's resolution the differentiable codec runs. Otherwise `x` is rendered and really compressed.
        """
        cycle, reuse_count = divmod(self.compression_count, self.config.error_reuse_steps)
        self.compression_count += 1
        side = self.sides[cycle % len(self.sides)]
        is_full_size = side == self.sides[0] and self.perturbation.size == self.perturbation.source_image.size
        self.simulation = "jpeg" if is_full_size else "error"
        if not is_full_size and not reuse_count:
            self.select_real_transform(x, transforms.apply_upload(self.perturbation.render_image(x), side))

    def select_real_transform(self, x: Tensor, transformed: Image.Image) -> None:
        """Select the difference from `x` to `transformed`, a version of the whole rendered image."""
        restored = transformed.resize(self.perturbation.size, Image.Resampling.BICUBIC)
        self.error.copy_(self.perturbation.crop_to_tensor(restored).to(x.device) - x)
        self.simulation = "error"

    def apply_transform(self, x: Tensor) -> Tensor:
        """Return `x` [3, height, width] after the selected transform. An error has a straight-through gradient."""
        if self.simulation == "half":
            return F.interpolate(differentiable.apply_resize(x, self.half_scale)[None], x.shape[1:], mode="bilinear")[0]
        if self.simulation == "jpeg":
            return differentiable.apply_jpeg(x)
        return x + self.error if self.simulation == "error" else x
