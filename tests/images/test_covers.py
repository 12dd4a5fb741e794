import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bcr_core.images.boxes import Box
from bcr_core.images.covers import cover_regions, get_edge_width
from bcr_core.images.masks import read_mask
from bcr_core.images.regions import Mask, Target, get_bounding_box, rasterise_regions

SIZE = (64, 48)


def create_noise(seed, size=SIZE):
    return np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)


@st.composite
def draw_region(draw):
    x0, y0 = draw(st.integers(0, SIZE[0] - 1)), draw(st.integers(0, SIZE[1] - 1))
    box = Box(x0, y0, draw(st.integers(x0 + 1, SIZE[0])), draw(st.integers(y0 + 1, SIZE[1])))
    pixels = rasterise_regions([box], SIZE) & (create_noise(draw(st.integers(0, 9)))[..., 0] > 100)
    return Mask.from_pixels(pixels) if pixels.any() and draw(st.booleans()) else box


@given(st.lists(draw_region(), min_size=1, max_size=3))
def test_cover_is_independent_of_region_pixels_and_stays_within_its_edge(regions):
    first = create_noise(0)
    second = np.where(rasterise_regions(regions, SIZE)[..., None], 255 - first, first)
    covered = cover_regions(Image.fromarray(first), regions)
    assert covered == cover_regions(Image.fromarray(second), regions)
    changed = (np.asarray(covered) != first).any(-1)
    for region in regions:
        (x0, y0, x1, y1), width = get_bounding_box(region), get_edge_width(region)
        changed[max(0, y0 - width) : y1 + width, max(0, x0 - width) : x1 + width] = False
    assert not changed.any()


def test_cover_is_smooth_and_its_edge_is_soft():
    pixels, box = create_noise(0, (200, 200)), Box(50, 50, 150, 150)
    covered = np.asarray(cover_regions(Image.fromarray(pixels), [box]), float)
    assert max(np.abs(np.diff(covered[50:150, 50:150], axis=axis)).max() for axis in (0, 1)) <= 1
    contrasts = [covered[50:150, x].std() for x in (49, 45, 39)]
    assert contrasts[0] < 5 < contrasts[1] < 50 < contrasts[2]


def test_cover_keeps_greyscale_image_greyscale():
    image = Image.fromarray(create_noise(0)).convert("L").convert("RGB")
    covered = np.asarray(cover_regions(image, [Box(5, 5, 40, 40)]))
    assert (covered == covered[..., :1]).all()


@given(draw_region(), st.sampled_from(["solid", "pixelate"]))
def test_hard_edged_cover_changes_only_its_region_and_has_few_colours(region, style):
    pixels, is_inside = create_noise(0), rasterise_regions([region], SIZE)
    covered = np.asarray(cover_regions(Image.fromarray(pixels), [region], style))
    assert (covered == pixels)[~is_inside].all()
    assert len(np.unique(covered[is_inside], axis=0)) <= {"solid": 1, "pixelate": 16}[style]


@given(draw_region())
def test_region_loses_no_pixel_when_rescaled_or_converted_to_polygons(region):
    is_inside = rasterise_regions([region], SIZE)
    half_size = SIZE[0] // 2, SIZE[1] // 2
    rescaled = rasterise_regions(Target(None, (region,)).rescale(SIZE, half_size).regions, half_size)
    assert rescaled.repeat(2, 0).repeat(2, 1)[is_inside].all()
    large_size = 2 * SIZE[0], 2 * SIZE[1]
    parsed = rasterise_regions([read_mask(Mask.from_pixels(is_inside).to_polygons(), large_size)], large_size)
    assert parsed[: SIZE[1], : SIZE[0]][is_inside].all()
