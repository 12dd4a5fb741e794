"""Base classes of the methods that optimise against the target model's vision tower."""

from collections.abc import Sequence

from PIL import Image

from bcr_core.attack.loop import Objective
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.settings import LoopSettings
from bcr_core.attack.surrogate import Surrogate, compute_working_size
from bcr_core.images.boxes import Box, Size
from bcr_core.images.regions import Region
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.settings import Settings
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.inference.tower import ImageFeatures
from bcr_core.models.views import Views


class ModelObjective(Objective):
    """An objective whose one surrogate is a model's tower and stock preprocessing. Only `regions` are perturbed."""

    def __init__(
        self,
        model: Adapter,
        image: Image.Image,
        clean: ImageFeatures,
        regions: Sequence[Region],
        settings: LoopSettings,
    ) -> None:
        self.settings = settings  # `compute_working_size` reads it
        size = self.compute_working_size(image, regions, clean.views)
        super().__init__(Perturbation(image, regions, settings.eps, size, model.device), settings)
        self.model = model
        self.views = clean.views
        self.surrogate = Surrogate(model, clean, self.perturbation)

    def compute_working_size(self, image: Image.Image, regions: Sequence[Region], views: Views) -> Size:
        """Return the working resolution of the perturbation."""
        return compute_working_size(image.size, views, self.settings.oversampling)


class ConcealingObjective(ModelObjective):
    """A `ModelObjective` that conceals the regions of an `AttackInput`."""

    settings: Settings

    def __init__(self, attack_input: AttackInput, settings: Settings) -> None:
        regions = [Box(0, 0, *attack_input.image.size)] if settings.whole_image else attack_input.regions
        super().__init__(attack_input.model, attack_input.image, attack_input.clean, regions, settings)
        self.attack_input = attack_input
        self.roi = self.surrogate.get_roi_mask(attack_input.regions)  # [perturbed view, token]
