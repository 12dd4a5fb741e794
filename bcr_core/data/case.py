"""A case: an image path and one target, as listed in a file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from bcr_core import files
from bcr_core.data.annotations import Instance
from bcr_core.errors import InputError
from bcr_core.images.boxes import Size
from bcr_core.images.io import load_image
from bcr_core.images.regions import Action, CoverStyle
from bcr_core.targets import OPTION_CHOICES, Mark, MarkedTarget, MarkGroup, build_targets


@dataclass(frozen=True)
class Case:
    """One target in one image. Its regions are raw values, which `build_target` validates."""

    location: str  # line or file, for messages
    image: Path
    object: str | None  # None: the model identifies the regions' content
    raw_marks: tuple[Mark, ...]  # boxes, masks and points; a COCO mask is still packed in its `Instance`
    size: Size | None = None  # image size recorded in the annotation
    action: Action | None = None
    cover_style: CoverStyle | None = None
    prompts: tuple[str, ...] = ()
    output_name: str | None = None  # the output's path in a batch's output directory, without a suffix
    is_search: bool = False  # a detector finds every instance of `object`

    @property
    def is_empty(self) -> bool:
        """Whether the case lists an image in which nothing was found."""
        return not self.raw_marks and not self.is_search

    @property
    def options(self) -> dict[str, Any]:
        """The action and the cover style, if they are set."""
        return {kind: value for kind in OPTION_CHOICES if (value := getattr(self, kind))}

    @property
    def mark_group(self) -> MarkGroup:
        """The case as `build_targets` takes it."""
        return MarkGroup(self.object, self.marks, self.options, self.is_search)

    @property
    def marks(self) -> list[Mark]:
        """The boxes, masks and points with COCO masks unpacked."""
        return [(kind, value.mask if isinstance(value, Instance) else value) for kind, value in self.raw_marks]

    @property
    def mask_files(self) -> list[Path]:
        """The paths of the mask files."""
        return [value for _, value in self.raw_marks if isinstance(value, Path)]

    @property
    def identity(self) -> list[Any]:
        """A JSON value that changes with the name, a region or an option, and excludes the image."""
        identity = [self.object, [(kind, _get_mark_identity(value)) for kind, value in self.marks]]
        extras = [self.options, self.prompts, self.is_search]
        return identity + extras if any(extras) else identity

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Case":
        """Return the case with `defaults` for the options that it does not set."""
        return replace(self, **{**defaults, **self.options})

    def load_inputs(self) -> tuple[Image.Image, MarkedTarget]:
        """Return the decoded image and the validated target."""
        image = load_image(self.image)
        return image, self.build_target(image.size)

    def build_target(self, size: Size) -> MarkedTarget:
        """Return the target, validated against an image of `size`."""
        if self.size and self.size != size:
            hint = "use the photo that was annotated"
            if self.size == size[::-1]:
                hint = "the annotation ignores the EXIF orientation, so annotate an upright copy"
            raise InputError(
                f"{self.image.name} is {size[0]} x {size[1]} but was annotated at "
                f"{self.size[0]} x {self.size[1]}; {hint}."
            )
        (target,) = build_targets([self.mark_group], size)
        return target


def _get_mark_identity(value: Any) -> Any:
    """Return the content digest of a mask file, and any other value unchanged."""
    if not isinstance(value, Path):
        return value
    return files.hash_file(value) if value.is_file() else None
