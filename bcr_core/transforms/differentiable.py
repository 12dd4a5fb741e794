"""Differentiable transforms. Each takes and returns an image tensor [3, height, width] in [0, 1]."""

import io
import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core.images.boxes import Size
from bcr_core.images.io import recompress_jpeg
from bcr_core.transforms import get_central_box, sample_standard_noise, scale_size

RGB_TO_YCC = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
MACROBLOCK = 16  # pixels: one 8 x 8 block of subsampled chroma


def to_tensor(image: Image.Image) -> Tensor:
    """Return the RGB `image` as a CPU tensor [3, height, width] in [0, 1]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255


def to_image(x: Tensor) -> Image.Image:
    """Return `x` [3, height, width] as an 8-bit RGB image."""
    return Image.fromarray((x.detach().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())


def apply_jpeg(x: Tensor, quality: int = 75) -> Tensor:
    """Return `x` after JPEG, with a straight-through gradient. The origin of `x` must be on the macroblock grid."""
    return _get_codec(int(quality), x.device)(x)


def apply_resize(x: Tensor, scale: float) -> Tensor:
    """Return `x` with both sides multiplied by `scale`."""
    width, height = scale_size(_get_size(x), scale)
    return F.interpolate(x[None], (height, width), mode="bicubic", antialias=True)[0].clamp(0, 1)


def apply_crop(x: Tensor, fraction: float) -> Tensor:
    """Return the central crop of `x` with `fraction` of its width and height."""
    x0, y0, x1, y1 = get_central_box(_get_size(x), fraction)
    return x[:, y0:y1, x0:x1]


def apply_blur(x: Tensor, sigma: float) -> Tensor:
    """Return `x` with a Gaussian blur of standard deviation `sigma` pixels. `x` may have any channel count."""
    if sigma == 0:
        return x
    radius = math.ceil(3 * sigma)
    offsets = torch.arange(-radius, radius + 1, device=x.device)
    kernel = (-(offsets**2) / (2 * sigma**2)).exp()

    def convolve_planes(planes: Tensor) -> Tensor:
        kernels = kernel.expand(len(planes), 1, 1, -1)
        horizontal = F.conv2d(planes, kernels, padding=(0, radius), groups=len(planes))
        return F.conv2d(horizontal, kernels.mT, padding=(radius, 0), groups=len(planes))

    return convolve_planes(x) / convolve_planes(torch.ones_like(x[:1]))  # renormalises the kernel at the edges


def apply_noise(x: Tensor, levels: float, seed: int = 0) -> Tensor:
    """Return `x` plus Gaussian noise with a standard deviation of `levels` out of 255."""
    noise = torch.from_numpy(sample_standard_noise(_get_size(x), seed)).permute(2, 0, 1)
    return (x + noise.to(x.device) * (levels / 255)).clamp(0, 1)


def apply_upload(x: Tensor, side: int, quality: int = 75) -> Tensor:
    """Return `x` downscaled to at most `side` pixels and JPEG-compressed."""
    return apply_jpeg(apply_resize(x, min(1.0, side / max(_get_size(x)))), quality)


class Jpeg:
    """Baseline JPEG with 4:2:0 chroma subsampling and Pillow's quantisation tables."""

    def __init__(self, quality: int, device: torch.device) -> None:
        sample = Image.open(io.BytesIO(recompress_jpeg(Image.new("RGB", (8, 8)), quality)))
        tables = sample.quantization  # type: ignore[attr-defined]
        self.luma_table = torch.tensor(tables[0], device=device).view(8, 8) / 255
        self.chroma_table = torch.tensor(tables[1], device=device).view(8, 8) / 255
        self.to_ycc = torch.tensor(RGB_TO_YCC, device=device)
        self.to_rgb = torch.tensor(RGB_TO_YCC).inverse().to(device)
        n = torch.arange(8, device=device)
        self.dct = F.normalize(torch.cos(n[:, None] * (n + 0.5) * torch.pi / 8), dim=1)

    def __call__(self, x: Tensor) -> Tensor:
        """Return `x` [3, height, width] after encoding and decoding."""
        height, width = x.shape[1:]
        padded = F.pad(x, (0, -width % MACROBLOCK, 0, -height % MACROBLOCK), mode="replicate")
        ycc = torch.einsum("ac,chw->ahw", self.to_ycc, padded - 128 / 255)
        subsampled = self._quantise_planes(F.avg_pool2d(ycc[1:], 2), self.chroma_table)
        luma = self._quantise_planes(ycc[:1], self.luma_table)
        chroma = F.interpolate(subsampled[None], scale_factor=2, mode="bilinear")[0]
        rgb = torch.einsum("ca,ahw->chw", self.to_rgb, torch.cat([luma, chroma])) + 128 / 255
        return rgb[:, :height, :width].clamp(0, 1)

    def _quantise_planes(self, planes: Tensor, table: Tensor) -> Tensor:
        with torch.no_grad():
            blocks = planes.unflatten(2, (-1, 8)).unflatten(1, (-1, 8)).transpose(2, 3)  # [plane, row, column, 8, 8]
            spectrum = self.dct @ blocks @ self.dct.T
            error = self.dct.T @ ((spectrum / table).round() * table - spectrum) @ self.dct
        return planes + error.transpose(2, 3).reshape(planes.shape)


_get_codec = cache(Jpeg)


def _get_size(x: Tensor) -> Size:
    return x.shape[2], x.shape[1]
