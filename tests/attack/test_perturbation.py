import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.surrogate import get_region_token_mask
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Mask, rasterise_regions
from bcr_core.models.views import View, Views, build_raster_cells
from tests.conftest import make_image
from tests.images.test_boxes import generate_boxes

CPU = torch.device("cpu")


def make_ellipse(box, size):
    bitmap = Image.new("1", size)
    ImageDraw.Draw(bitmap).ellipse([box.x0, box.y0, box.x1 - 1, box.y1 - 1], fill=1)
    bitmap.putpixel(box[:2], 1)
    return Mask.from_pixels(np.asarray(bitmap))


def generate_regions(size):
    return st.lists(
        generate_boxes(size) | generate_boxes(size).map(lambda box: make_ellipse(box, size)), min_size=1, max_size=3
    )


def make_unbounded_noise(perturbation, seed=0):
    return torch.randn(perturbation.clean.shape, generator=torch.Generator().manual_seed(seed)) * 9


@given(st.data(), st.sampled_from([(40, 30), (333, 217), (900, 701)]), st.floats(1 / 255, 1), st.integers(0, 99))
def test_render_image_respects_eps_and_regions(data, size, eps, seed):
    image, regions = make_image(*size), data.draw(generate_regions(size))
    perturbation = Perturbation(image, regions, eps, (min(size[0], 336), min(size[1], 336)), CPU)
    result = perturbation.render_image(make_unbounded_noise(perturbation, seed))
    change = np.abs(np.asarray(result, int) - np.asarray(image))
    assert result.size == size and 0 < change.max() <= eps * 255 + 1e-4
    assert not change[~rasterise_regions(regions, size)].any()


@given(generate_regions((60, 40)), st.floats(1 / 255, 1))
def test_render_image_round_trips_quantised_iterate(regions, eps):
    perturbation = Perturbation(make_image(60, 40), regions, eps, (60, 40), CPU)
    x = perturbation.quantise_image(
        perturbation.project_image(make_unbounded_noise(perturbation) / 30 + perturbation.clean)
    )
    torch.testing.assert_close(perturbation.crop_to_tensor(perturbation.render_image(x)), x)


def test_render_image_preserves_greyscale():
    image = make_image(60, 40).convert("L").convert("RGB")
    perturbation = Perturbation(image, [Box(5, 5, 30, 30)], 0.2, (40, 30), CPU)
    result = np.asarray(perturbation.render_image(make_unbounded_noise(perturbation)))
    assert (result != np.asarray(image)).any() and (result == result[..., :1]).all()


@given(generate_boxes((60, 40)))
def test_region_token_mask_selects_overlapping_patches(box):
    mask = make_ellipse(box, (60, 40))
    views = Views(
        None, [View.resize_image((60, 40), (120, 80)).with_window(0, 0, 80)], build_raster_cells(5, cls=True), 16, ""
    )
    expected = rasterise_regions([mask], (60, 40))[:, :40].reshape(5, 8, 5, 8).any((1, 3))
    assert get_region_token_mask(views, [mask])[0].tolist() == [False, *expected.flatten()]
