"""Distances between the source image and the output image."""

from functools import cache
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageChops

from bcr_core.images.io import downscale_image

WINDOW_SIZE, SIGMA, C1, C2 = 11, 1.5, 0.01**2, 0.03**2  # Wang et al. (2004)
STRIP_HEIGHT = 256
LPIPS_SIDE = 1024
VGG = "timm/vgg16.tv_in1k"


def compute_linf_distance(image: Image.Image, output_image: Image.Image) -> float:
    """Return the largest change of any channel, from 0 to 1."""
    return int(np.max(ImageChops.difference(image, output_image).getextrema())) / 255


def compute_local_mean(planes: np.ndarray) -> np.ndarray:
    """Return `planes` [height, width, channel] filtered with SSIM's Gaussian window."""
    return cv2.GaussianBlur(planes, (WINDOW_SIZE, WINDOW_SIZE), SIGMA)


def compute_ssim(image: Image.Image, output_image: Image.Image) -> float:
    """Return the mean SSIM over channels at full size. Only the changed area is computed, in strips."""
    area = ImageChops.difference(image, output_image).getbbox()
    if area is None:
        return 1.0
    radius = WINDOW_SIZE // 2
    left = max(0, area[0] - 2 * radius)
    right = min(image.width, area[2] + 2 * radius)
    end = min(image.height, area[3] + radius)
    total_loss = 0.0
    for start in range(max(0, area[1] - radius), end, STRIP_HEIGHT):
        stop = min(end, start + STRIP_HEIGHT)
        top = max(0, start - radius)
        bottom = min(image.height, stop + radius)
        a, b = (
            np.asarray(version.crop((left, top, right, bottom)), np.float32) / 255 for version in (image, output_image)
        )
        mean_a, mean_b = compute_local_mean(a), compute_local_mean(b)
        product = mean_a * mean_b
        squares = mean_a**2 + mean_b**2
        score = (2 * product + C1) * (2 * (compute_local_mean(a * b) - product) + C2)
        score /= (squares + C1) * (compute_local_mean(a * a + b * b) - squares + C2)
        total_loss += float((1 - score[start - top : stop - top]).sum(dtype=np.float64))
    return 1 - total_loss / (3 * image.width * image.height)


def compute_lpips(image: Image.Image, output_image: Image.Image) -> float:
    """Return LPIPS (VGG) of copies downscaled to at most `LPIPS_SIDE` pixels a side."""
    import torch

    from bcr_core.models.loading import hardware

    if ImageChops.difference(image, output_image).getbbox() is None:
        return 0.0
    a, b = (
        torch.from_numpy(np.array(downscale_image(version, LPIPS_SIDE))).permute(2, 0, 1)[None]
        for version in (image, output_image)
    )
    device = hardware.get_device()
    with torch.no_grad(), hardware.enable_autocast():
        return float(load_lpips()(a.to(device) / 127.5 - 1, b.to(device) / 127.5 - 1))


@cache
def load_lpips() -> Any:
    """Return the LPIPS model with timm's VGG-16 weights."""
    import warnings

    from huggingface_hub import hf_hub_download
    from lpips import LPIPS
    from safetensors import safe_open

    from bcr_core.models.loading import hardware
    from bcr_core.models.loading.hub import load_pretrained

    with warnings.catch_warnings(action="ignore"):  # lpips uses a deprecated torchvision argument
        hf_model = LPIPS(net="vgg", pnet_rand=True, verbose=False)  # its own download is not on the Hub
    with safe_open(
        load_pretrained(VGG, lambda **options: hf_hub_download(VGG, "model.safetensors", **options)), "pt"
    ) as checkpoint:
        hf_model.net.load_state_dict(
            {k: checkpoint.get_tensor("features." + k.split(".", 1)[1]) for k in hf_model.net.state_dict()}
        )
    return hf_model.to(hardware.get_device()).eval()
