"""Random crops, and simulated sharing."""

import random

import numpy as np
import pytest
import torch

from bcr_core import transforms
from bcr_core.attack.configs import BatchConfig, CropConfig, SharingConfig
from bcr_core.attack.crop_surrogate import CropSurrogate
from bcr_core.attack.crops import CropSampler, resample_change, resize_crop
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.sharing import SharingSimulator
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Mask, rasterise_regions
from bcr_core.models.encoders import ENCODERS
from bcr_core.models.encoders.standalone import StandaloneEncoder
from tests.conftest import make_image
from tests.tiny_encoders import build_tiny_encoder

CPU = torch.device("cpu")


def make_perturbed(perturbation, coarseness):
    """Return a random allowed image whose change has no detail finer than `coarseness` pixels."""
    height, width = perturbation.clean.shape[1:]
    noise = torch.randn(1, 3, height // coarseness, width // coarseness, generator=torch.Generator().manual_seed(0))
    change = torch.nn.functional.interpolate(noise, (height, width), mode="bilinear")[0]
    return perturbation.quantise_image(perturbation.project_image(perturbation.clean + 0.1 * change))


def test_crops_stay_in_image_and_cover_every_target():
    size = (640, 480)
    ring = Mask.from_pixels(abs(np.hypot(*np.ogrid[-240:240, -200:440]) - 150) < 10)
    targets = [[ring], [Box(630, 0, 640, 12), Box(600, 460, 640, 480)]]
    sampler = CropSampler(size, targets, 14, random.Random(0), CropConfig())
    inside = rasterise_regions([region for regions in targets for region in regions], size)
    covered = np.zeros_like(inside)
    widths = []
    for _ in range(6 * len(CropConfig().scales)):
        crop = sampler.sample_crop()
        x0, y0, x1, y1 = (round(edge) for edge in crop.box)
        assert min(x0, y0) >= 0 and x1 <= 640 and y1 <= 480
        assert inside[y0:y1, x0:x1].any()
        covered[y0:y1, x0:x1] = True
        widths.append(crop.width)
    assert covered[inside].all()
    assert 14 * 16 / max(widths) < 0.9 and 14 * 16 / min(widths) > 3  # the zooms of one view, and of tiles


@pytest.mark.parametrize("working", [(600, 400), (300, 200)])
def test_jittered_crop_matches_saved_file(working):
    image = make_image(600, 400)
    regions = [Box(3, 101, 420, 290)]
    perturbation = Perturbation(image, regions, 0.2, working, CPU)
    spec = ENCODERS["siglip-base"]
    encoder = StandaloneEncoder(spec, build_tiny_encoder(spec))
    configs = CropConfig(pixel_noise=0), BatchConfig(crops_per_step=5, bank_size=5)
    surrogate = CropSurrogate(encoder, perturbation, [image], [regions], random.Random(0), *configs)
    surrogate.sample_batch()
    first_crops = surrogate.crops
    surrogate.sample_batch()
    assert surrogate.crops != first_crops

    x = make_perturbed(perturbation, 6)
    saved = perturbation.render_image(x)
    expected = torch.stack([resize_crop(saved, crop, (encoder.side,) * 2) for crop in surrogate.crops])
    clean = surrogate.buffers["pixels"]
    actual = clean + resample_change(perturbation, x, surrogate.buffers["boxes"], encoder.side)
    assert ((actual - expected).abs().mean((1, 2, 3)) < (clean - expected).abs().mean((1, 2, 3)) / 8).all()


def test_large_image_is_compressed_at_full_size_and_upload_sizes():
    image = make_image(2200, 600)
    perturbation = Perturbation(image, [Box(903, 101, 1400, 500)], 0.2, (1100, 300), CPU)
    x = make_perturbed(perturbation, 1).requires_grad_()
    simulator = SharingSimulator(perturbation, SharingConfig(error_reuse_steps=1))
    simulated = []
    for _ in range(3):
        simulator.select_jpeg(x.detach())
        simulated.append(simulator.apply_transform(x))
    for index, side in enumerate((2200, 1080, 2048)):
        real = perturbation.crop_to_tensor(transforms.apply_upload(perturbation.render_image(x), side))
        assert np.argmin([float((copy.detach() - real).abs().mean()) for copy in simulated]) == index
    assert torch.autograd.grad(simulated[0].sum(), x)[0].all()
