"""Each transform's differentiable form against the real operation."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from bcr_core import transforms
from bcr_core.images.boxes import Box
from bcr_core.transforms import differentiable

CASES = [("jpeg", 75), ("jpeg", 30), ("resize", 0.5), ("crop", 0.8), ("blur", 1.5), ("noise", 4), ("upload", 48)]


def to_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


@pytest.fixture
def textured_image():
    coarse = np.random.default_rng(0).integers(40, 215, (24, 32, 3), np.uint8)
    return Image.fromarray(coarse).resize((96, 70), Image.Resampling.BICUBIC)


@pytest.mark.parametrize(("name", "strength"), CASES)
def test_differentiable_transform_matches_pil_transform(textured_image, name, strength):
    expected = getattr(transforms, f"apply_{name}")(textured_image, strength)
    x = to_tensor(textured_image).requires_grad_()
    simulated = getattr(differentiable, f"apply_{name}")(x, strength)
    error = (simulated - to_tensor(expected)).abs().mean()
    change = (to_tensor(expected.resize(textured_image.size)) - x).abs().mean()
    assert error < change / 4
    assert torch.autograd.grad(simulated.sum(), x)[0].any()


def test_apply_upload_never_upscales(textured_image):
    assert transforms.apply_upload(textured_image, 1080).size == textured_image.size
    assert transforms.apply_upload(textured_image, 48).size == (48, 35)


def test_get_padded_box_adds_margin_and_clips_to_image():
    assert transforms.get_padded_box([Box(40, 0, 60, 20), Box(60, 20, 80, 40)], (85, 100)) == Box(30, 0, 85, 50)


def test_transforms_import_does_not_import_torch():
    code = "import sys, bcr_core.transforms; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
