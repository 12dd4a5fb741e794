"""Runs a method that is a function: a plug-in FILE.py:FUNCTION, or `pgd`."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image

from bcr_core.attack.loop import IterativeAttack
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.settings import compute_step_size
from bcr_core.errors import InputError
from bcr_core.images.boxes import Box
from bcr_core.images.regions import rasterise_regions
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.settings import Settings
from bcr_core.methods.white_box import WhiteBox
from bcr_core.transforms.differentiable import to_tensor
from bcr_core.transforms.plugins import Plugin


class FunctionAttack(IterativeAttack):
    """Calls the function with the image and the arguments in its signature. A generator yields one image per step.

    If `clipped`, the result is clipped to ε and the regions.
    """

    def __init__(
        self, attack_input: AttackInput, settings: Settings, plugin: Plugin | None = None, clipped: bool = True
    ) -> None:
        self.attack_input = attack_input
        self.settings = settings
        self.plugin = plugin or Plugin.from_string(settings.method)
        self.clipped = clipped
        self.has_steps = inspect.isgeneratorfunction(self.plugin.function)
        self.model = WhiteBox(attack_input, settings)
        self.perturbed_regions = [Box(0, 0, *attack_input.image.size)] if settings.whole_image else attack_input.regions

    def generate_iterates(self) -> Iterator[Any]:
        image = self.attack_input.image
        device = self.attack_input.model.device
        factories: dict[str, Callable[[], Any]] = {  # evaluated lazily
            "x": lambda: to_tensor(image).to(device),
            "mask": lambda: torch.from_numpy(rasterise_regions(self.perturbed_regions, image.size)).to(device),
            "boxes": lambda: list(self.attack_input.boxes),
            "object": lambda: self.attack_input.name,
            "model": lambda: self.model,
            "eps": lambda: self.settings.eps,
            "steps": lambda: self.settings.steps,
            "step_size": lambda: compute_step_size(self.settings),
            "seed": lambda: self.settings.seed,
        }
        arguments = {name: factories[name]() for name in self.plugin.parameters if name in factories}
        return self.plugin.generate_outputs(image, **arguments)

    def compute_losses(self) -> dict[str, float]:
        log_odds = self.model.latest_log_odds
        return {} if log_odds is None else {"yes": float(torch.nn.functional.softplus(log_odds))}  # -log P(no)

    def render_image(self, iterate: Any) -> Image.Image:
        image = self.attack_input.image
        output_image = self.plugin.to_image(iterate)
        if output_image.size != image.size:
            raise InputError(f"{self.plugin.name} returned size {output_image.size}, not {image.size}; keep the size.")
        if not self.clipped:
            return output_image
        perturbation = Perturbation(image, self.perturbed_regions, self.settings.eps, image.size, torch.device("cpu"))
        return perturbation.render_image(perturbation.crop_to_tensor(output_image))
