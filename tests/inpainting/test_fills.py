"""The three fills."""

import numpy as np
import pytest
from PIL import Image

from bcr_core.images.boxes import Box
from bcr_core.images.regions import Mask, rasterise_regions
from bcr_core.inpainting.fills import fill_regions

BOX = Box(90, 60, 150, 110)


def make_stripes(width=240, height=180):
    row = np.where(np.arange(width) // 6 % 2, 200, 60).astype(np.uint8)
    return Image.fromarray(np.tile(row, (height, 1))).convert("RGB")


def draw_object(image, regions, colour):
    marked = image.copy()
    marked.paste(colour, mask=Image.fromarray(rasterise_regions(regions, image.size)))
    return marked


def test_patch_fill_continues_texture():
    image = draw_object(make_stripes(), [BOX], "red")
    patched, smooth = (np.asarray(fill_regions(image, [BOX], fill).crop(BOX), float) for fill in ("patches", "smooth"))
    assert patched.std() > 50 > smooth.std()
    assert np.abs(patched[..., 0] - patched[..., 1]).max() <= 1  # no red is left


@pytest.mark.parametrize("fill", ["patches", "mirror", "smooth"])
@pytest.mark.parametrize(
    ("size", "regions"),
    [
        ((240, 180), [Mask.from_pixels(np.hypot(*np.ogrid[-90:90, -120:120]) < 30), Box(0, 0, 9, 9)]),
        ((240, 180), [Box(0, 0, 240, 176)]),
        ((240, 180), [Box(7, 7, 8, 8)]),
        ((16, 800), [Box(0, 100, 16, 700)]),
        ((2400, 1500), [Box(901, 603, 1507, 1101)]),
    ],
)
def test_fill_changes_only_regions_and_is_independent_of_them(fill, size, regions):
    background = make_stripes(*size)
    red, blue = (
        np.asarray(fill_regions(draw_object(background, regions, colour), regions, fill)) for colour in ("red", "blue")
    )
    outside = ~rasterise_regions(regions, size)
    assert np.array_equal(red, blue)
    assert np.array_equal(red[outside], np.asarray(background)[outside])
