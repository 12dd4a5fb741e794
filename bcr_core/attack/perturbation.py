"""The constraints on a perturbation: its mask, its ε bound and 8-bit quantisation. Independent of any model."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bcr_core.attack.settings import eps_to_levels
from bcr_core.images.boxes import Box, Size, get_enclosing_box, rescale_boxes
from bcr_core.images.io import is_grey
from bcr_core.images.regions import Region, get_bounding_box, rasterise_regions

JPEG_BLOCK = 16
UPSCALE = Image.Resampling.BILINEAR  # convex weights, so upscaling preserves the ε bound


class Perturbation:
    """The feasible set. An iterate `x` is [3, height, width] in [0, 1], and covers `area` of the working copy.

    The working copy is the image resized to `size`, which bounds the cost of a step. Only pixels inside `regions`
    change, each by at most `eps`. A greyscale image remains greyscale.
    """

    def __init__(
        self, image: Image.Image, regions: Sequence[Region], eps: float, size: Size, device: torch.device
    ) -> None:
        self.source_image = image
        self.regions = regions
        self.levels = eps_to_levels(eps)
        self.size = size
        self.device = device
        self.grey = is_grey(image)
        boxes = rescale_boxes(map(get_bounding_box, regions), image.size, size)
        self.area = _align_to_jpeg_grid(get_enclosing_box(boxes), size)
        self.clean = self.crop_to_tensor(image).to(device)
        self.mask = self.rasterise_regions(regions)
        self.limit_budget(1.0)

    def limit_budget(self, fraction: float) -> None:
        """Make `project_image` allow only `fraction` of ε, in whole levels and at least one."""
        bound = self.mask * (max(1, round(fraction * self.levels)) / 255)
        self.low = (self.clean - bound).clamp(min=0)
        self.high = (self.clean + bound).clamp(max=1)

    def crop_to_tensor(self, image: Image.Image) -> Tensor:
        """Return `area` of the full-size `image` at the working resolution, as a CPU tensor [3, height, width]."""
        cropped = image.resize(self.size, Image.Resampling.BOX).crop(self.area)
        return torch.from_numpy(np.array(cropped)).permute(2, 0, 1).contiguous() / 255

    def rasterise_regions(self, regions: Sequence[Region]) -> Tensor:
        """Return a mask [height, width] over `area` that is True inside `regions`."""
        x0, y0, x1, y1 = self.area
        full_frame = rasterise_regions(regions, self.source_image.size, self.size)
        return torch.from_numpy(full_frame[y0:y1, x0:x1]).to(self.device)

    def project_image(self, x: Tensor) -> Tensor:
        """Return the projection of `x` [3, height, width] onto the feasible set."""
        return self._project_greyscale(x).clamp(self.low, self.high)

    def project_grad(self, grad: Tensor) -> Tensor:
        """Return `grad` [3, height, width] projected onto the feasible directions."""
        return self._project_greyscale(grad) * self.mask

    def quantise_image(self, x: Tensor) -> Tensor:
        """Return `x` [3, height, width] rounded to 8-bit levels."""
        return self.clean + ((x - self.clean) * 255).round() / 255

    def render_image(self, x: Tensor) -> Image.Image:
        """Return the full-size 8-bit image for `x`. It satisfies the ε bound and the regions for any `x`."""
        box = get_enclosing_box([get_bounding_box(region) for region in self.regions])
        region_mask = rasterise_regions(self.regions, self.source_image.size)[box.y0 : box.y1, box.x0 : box.x1]
        cropped = np.array(self.source_image.crop(box))
        deltas = (self._project_greyscale(x.detach()) - self.clean) * 255
        for channel, delta in enumerate(deltas.cpu().numpy()):
            delta = self._upscale_delta(delta, box).round().clip(-self.levels, self.levels)
            cropped[..., channel] = (cropped[..., channel] + delta.astype(np.int16) * region_mask).clip(0, 255)
        result = self.source_image.copy()
        result.paste(Image.fromarray(cropped), box[:2])
        return result

    def _upscale_delta(self, delta: np.ndarray, box: Box) -> np.ndarray:
        """Return one channel's `delta` over `area`, resampled to `box` of the full-size image."""
        width, height = self.size
        scale_x = width / self.source_image.width
        scale_y = height / self.source_image.height
        source = (box.x0 * scale_x, box.y0 * scale_y, min(box.x1 * scale_x, width), min(box.y1 * scale_y, height))
        full_frame = np.zeros((height, width), np.float32)
        full_frame[self.area.y0 : self.area.y1, self.area.x0 : self.area.x1] = delta
        return np.asarray(Image.fromarray(full_frame).resize((box.x1 - box.x0, box.y1 - box.y0), UPSCALE, source))

    def _project_greyscale(self, x: Tensor) -> Tensor:
        return x.mean(0, keepdim=True).expand_as(x) if self.grey else x


def _align_to_jpeg_grid(box: Box, size: Size) -> Box:
    """Return `box` expanded to JPEG block boundaries, so that compressing the crop matches compressing the file."""
    x0, y0 = (edge - edge % JPEG_BLOCK for edge in box[:2])
    x1, y1 = (min(side, edge + -edge % JPEG_BLOCK) for edge, side in zip(box[2:], size, strict=True))
    return Box(x0, y0, x1, y1)
