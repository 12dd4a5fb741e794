"""Hyperparameters of the fills. Importing this does not import OpenCV."""

from typing import Literal

from pydantic import PositiveInt

from bcr_core.config import FrozenConfig

FillName = Literal["smooth", "mirror", "patches"]


class FillConfig(FrozenConfig):
    """Sides are in pixels, of the regions' surroundings after downscaling."""

    context_margin: float = 1.5  # the surroundings that a fill reads, as a multiple of the regions' size
    max_side: PositiveInt = 640  # at which the surroundings are filled
    smooth_side: PositiveInt = 96  # at which colours are diffused
    smooth_radius: PositiveInt = 3  # Telea's neighbourhood
    mirror_rim: int = 4  # pixels around the regions that may belong to the object, and are not mirrored
    mirror_band: PositiveInt = 48  # the depth of background that is mirrored, so that distant objects are not copied
    search_side: PositiveInt = 128  # at which patches are matched
    patch_side: PositiveInt = 15
    smooth_weight: float = 0.3  # in a match, of a patch's unfilled pixels, which hold the smooth fill


DEFAULT_FILL_CONFIG = FillConfig()
