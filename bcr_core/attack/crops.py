"""Random crops of an image at the scales that vision encoders use, and differentiable resampling to them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bcr_core.attack.configs import CropConfig, CropScale
from bcr_core.attack.perturbation import Perturbation
from bcr_core.images.boxes import Box, Size, get_enclosing_box
from bcr_core.images.regions import Region, get_bounding_box, rasterise_regions
from bcr_core.models.encoders.base import Position
from bcr_core.transforms import get_padded_box


@dataclass(frozen=True)
class Crop:
    """A rectangle in the source image's pixels."""

    left: float
    top: float
    width: float
    height: float
    position: Position = (0.0, 0.0)

    @property
    def box(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.left + self.width, self.top + self.height


class CropSampler:
    """Samples the scales round-robin, each on the part of a target that the scale has covered least."""

    def __init__(
        self, size: Size, targets: Sequence[Sequence[Region]], grid: int, rng: random.Random, config: CropConfig
    ) -> None:
        """`targets` has each target's regions, and `grid` is the number of patches per side of a crop."""
        self.config = config
        self.size = size
        self.targets = targets
        self.grid = grid
        self.rng = rng
        self.points = [self._sample_points(regions) for regions in targets]
        self.coverage = {scale: np.zeros((len(targets), config.point_count)) for scale in config.scales}
        self.crop_count = 0

    def _sample_points(self, regions: Sequence[Region]) -> np.ndarray:
        """Return [point, 2]: the x and y of pixels of `regions`, equally many from each."""
        count = self.config.point_count
        points = []
        for region in regions:
            x0, y0, x1, y1 = get_bounding_box(region)
            inside = np.flatnonzero(rasterise_regions([region], self.size)[y0:y1, x0:x1])
            rows, columns = np.divmod(self.rng.choices(inside, k=count), x1 - x0)  # type: ignore[arg-type]
            points.append(np.stack([columns + x0, rows + y0], 1))
        return np.stack(points, 1).reshape(-1, 2)[:count] + 0.5

    def sample_crop(self) -> Crop:
        """Return the next crop. It lies inside the image and overlaps a region."""
        scale = self.config.scales[self.crop_count % len(self.config.scales)]
        self.crop_count += 1
        target = min(range(len(self.targets)), key=lambda n: (self.coverage[scale][n].mean(), self.rng.random()))
        hull = get_enclosing_box([get_bounding_box(region) for region in self.targets[target]])
        coverage = self.coverage[scale][target]
        x, y = self.points[target][self.rng.choice(np.flatnonzero(coverage == coverage.min()).tolist())]

        spread = self.config.scale_spread
        factor = self.grid / self.config.view_patch_count * math.exp(self.rng.uniform(-spread, spread))
        width, height = np.minimum(self._get_view_size(scale, hull) * factor, self.size)
        left = self._sample_start(x, width, hull.x0, hull.x1, self.size[0])
        top = self._sample_start(y, height, hull.y0, hull.y1, self.size[1])
        offsets = np.stack(self.points) - (left, top)
        self.coverage[scale] += ((offsets >= 0) & (offsets <= (width, height))).all(-1)

        position = self.rng.random(), self.rng.random()
        if scale == "whole":  # its true position in a view of the whole image
            position = left / max(self.size[0] - width, 1), top / max(self.size[1] - height, 1)
        return Crop(left, top, width, height, position)

    def _get_view_size(self, scale: CropScale, hull: Box) -> np.ndarray:
        """Return the width and height of the part of the image that fills a model's view at `scale`."""
        x0, y0, x1, y1 = get_padded_box([hull], self.size)
        whole = np.array(self.size, float)
        crop = np.array([x1 - x0, y1 - y0], float)
        tile = np.full(2, whole.max() / self.config.tile_count)
        return {"whole": whole, "crop": crop, "between": np.sqrt(whole * crop), "tile": tile}[scale]

    def _sample_start(self, point: float, length: float, low: int, high: int, side: int) -> float:
        """Return a crop's start on one axis: random if it can contain `low` to `high`, else centred on `point`."""
        first = low - self.config.overhang * length
        last = high - (1 - self.config.overhang) * length
        start = self.rng.uniform(last, first) if last < first else min(max(point - length / 2, first), last)
        return min(max(start, 0), side - length)


def resize_crop(image: Image.Image, crop: Crop, size: Size) -> Tensor:
    """Return `crop` of `image` as [channel, height, width] of `size` in [0, 1], on the CPU."""
    box = np.clip(crop.box, 0, image.size * 2)  # rounding can put an edge just outside
    resized = image.resize(size, Image.Resampling.BILINEAR, tuple(box))
    return torch.from_numpy(np.atleast_3d(np.array(resized))).permute(2, 0, 1) / 255


def resample_change(perturbation: Perturbation, x: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Return the change in `x` [3, height, width] as each of `boxes` [crop, 4] shows it: [crop, 3, side, side].

    Resampling is linear, so this plus `resize_crop` of the source image is the crop of the perturbed image.
    """
    x0, y0, x1, y1 = perturbation.area
    width, height = perturbation.size
    source = perturbation.source_image
    rows = _build_resize_matrices(boxes[:, 1::2] * (height / source.height), side, height)[..., y0:y1]
    columns = _build_resize_matrices(boxes[:, ::2] * (width / source.width), side, width)[..., x0:x1]
    return rows[:, None] @ (x - perturbation.clean) @ columns.mT[:, None]


def _build_resize_matrices(spans: Tensor, side: int, source_length: int) -> Tensor:
    """Return [crop, side, source_length]: Pillow's bilinear resampling of each (start, end) of `spans` [crop, 2]."""
    starts, ends = spans[:, :1, None], spans[:, 1:, None]
    steps = (ends - starts) / side
    centres = starts + (torch.arange(side, device=spans.device)[:, None] + 0.5) * steps
    distances = (torch.arange(source_length, device=spans.device) + 0.5 - centres).abs()
    weights = (1 - distances / steps.clamp(min=1)).clamp(min=0)
    return weights / weights.sum(-1, keepdim=True)
