"""The input of every optimising method."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Region, Target, collect_regions, get_bounding_box
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.inference.tower import ImageFeatures
from bcr_core.models.loader import PRETRAINED_LOADER, ModelLoader


@dataclass(frozen=True)
class AttackInput:
    """The named model, the image, and its targets with their attributes. It has no judge and no verdict."""

    model: Adapter
    image: Image.Image
    targets: Sequence[Target]
    attributes: Sequence[TargetAttributes]  # one for each target
    original: ResponseCache  # the model's encoding of `image`, and its responses
    inpainted: ResponseCache  # the same for a copy with every whole region inpainted
    prompts: Sequence[str] = ()  # the user's
    loader: ModelLoader = PRETRAINED_LOADER  # of any further model that a method needs

    @property
    def regions(self) -> list[Region]:
        return collect_regions(self.targets)

    @property
    def boxes(self) -> list[Box]:
        return [get_bounding_box(region) for region in self.regions]

    @property
    def clean(self) -> ImageFeatures:
        """The vision tower's output for `image`."""
        return self.original.image

    @property
    def name(self) -> str:
        """The targets' labels, joined by "and"."""
        return " and ".join(target.label for target in self.attributes)
