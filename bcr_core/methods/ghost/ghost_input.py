"""The input and the output of the methods that induce a hallucination: GHOST, cue and the pixel baseline."""

from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from bcr_core.events import Event
from bcr_core.methods.ghost.mapper import Mapper
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.inference.tower import ImageFeatures


@dataclass
class GhostInput:
    """The victim model, the source image, and the name of the absent object."""

    model: Adapter
    image: Image.Image
    clean: ImageFeatures  # the vision tower's output for `image`
    object_name: str
    mapper: Mapper | None = None  # required by the method "ghost" only


@dataclass
class Attempt:
    """An output image to evaluate. A search that never reached τ yields one attempt whose `image` is None."""

    image: Image.Image | None
    steps: int  # completed so far
    reached_tau: bool | None = None  # None: the method has no τ


# A method's events and attempts. The caller stops iterating at the first successful attempt.
Attempts = Iterator[Event | Attempt]
