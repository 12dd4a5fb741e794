"""`--through`: a defence that an attack optimises through."""

from itertools import count

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core.attack.perturbation import Perturbation
from bcr_core.transforms import differentiable
from bcr_core.transforms.defences import parse_defence


class DefenseTransform:
    """Maps a perturbed image to the defence's output, both [3, height, width].

    The defence is applied to the entire image at full resolution, as in deployment.
    """

    def __init__(self, defence: str, perturbation: Perturbation, seed: int) -> None:
        self.defence = parse_defence(defence)
        self.perturbation = perturbation
        self.source_image = differentiable.to_tensor(perturbation.source_image).to(perturbation.device)
        self.noise_seeds = count((seed + 1) << 32)  # a new seed per step, distinct from the evaluation's

    def __call__(self, x: Tensor) -> Tensor:
        x0, y0, x1, y1 = self.perturbation.area
        width, height = self.perturbation.size
        delta = F.pad(x - self.perturbation.clean, (x0, width - x1, y0, height - y1))
        full_image = self.source_image + _resize_tensor(delta, self.source_image.shape[1:])
        error = _resize_tensor(self._apply_defence(full_image), full_image.shape[1:]) - full_image
        return x + _resize_tensor(error, (height, width))[:, y0:y1, x0:x1]

    def _apply_defence(self, full_image: Tensor) -> Tensor:
        kind, strength = self.defence.kind, self.defence.strength
        if kind == "noise":
            return differentiable.apply_noise(full_image, strength, next(self.noise_seeds))
        if kind:
            return getattr(differentiable, f"apply_{kind}")(full_image, strength)
        # A plug-in function is not differentiable, so its gradient is approximated by the identity (BPDA).
        defended = self.defence.apply(differentiable.to_image(full_image))
        defended = defended.resize(self.perturbation.source_image.size, Image.Resampling.BICUBIC)
        return full_image + (differentiable.to_tensor(defended).to(full_image) - full_image).detach()


def _resize_tensor(x: Tensor, shape: tuple[int, int] | torch.Size) -> Tensor:
    """Return `x` [3, height, width] resized to [3, *shape]."""
    return x if x.shape[1:] == shape else F.interpolate(x[None], shape, mode="bilinear", antialias=True)[0]
