"""Differentiable preprocessing of a perturbation for one model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bcr_core.attack.perturbation import UPSCALE, Perturbation
from bcr_core.images.boxes import Size
from bcr_core.images.regions import Mask, Region
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.inference.tower import ImageFeatures
from bcr_core.models.views import Axis, Views, resize_matrix_rows


class Surrogate:
    """Maps a perturbed image to the vision tower's input, as the model's stock processor does.

    Resizing is linear, so each view's delta is two matrix products, exact for any kernel, crop or padding. Views that
    do not overlap the perturbation are skipped.
    """

    def __init__(self, model: Adapter, clean: ImageFeatures, perturbation: Perturbation) -> None:
        self.clean = clean
        self.perturbation = perturbation
        view_indices = get_region_token_mask(clean.views, perturbation.regions).any(1).nonzero()[:, 0]
        self.perturbed_views = view_indices.to(model.device)
        self.clean_pixels = clean.views.pixels[self.perturbed_views]

        views = [clean.views.layout[index] for index in view_indices]
        kernel = int(model.image_processor.resample)
        width, height = perturbation.size
        x0, y0, x1, y1 = perturbation.area
        self.rows = _build_resize_matrices([view.y for view in views], height, y0, y1, kernel).to(model.device)
        self.columns = _build_resize_matrices([view.x for view in views], width, x0, x1, kernel).mT.to(model.device)
        self.std = torch.tensor(model.image_processor.image_std, device=model.device)[:, None, None]

    def preprocess_image(self, x: Tensor) -> Tensor:
        """Return the tower's normalised input [perturbed view, 3, height, width] for `x` [3, height, width]."""
        delta = (x - self.perturbation.clean) / self.std
        return self.clean_pixels + self.rows @ delta @ self.columns

    def get_roi_mask(self, regions: Sequence[Region]) -> Tensor:
        """Return a CPU mask [perturbed view, token] that is True where the token's patch overlaps `regions`."""
        return get_region_token_mask(self.clean.views, regions)[self.perturbed_views.cpu()]

    def get_token_indices(self, token_mask: Tensor) -> Tensor:
        """Return the indices of `token_mask` [perturbed view, token] into the tower's flattened output."""
        return token_mask.flatten().nonzero()[:, 0].to(self.perturbed_views.device)

    def merge_view_tokens(self, tokens: Tensor) -> Tensor:
        """Return [view, token, width]: the clean tokens, with the perturbed views' replaced by the flat `tokens`."""
        return self.clean.tokens.index_copy(
            0, self.perturbed_views, tokens.unflatten(0, (len(self.perturbed_views), -1))
        )


def compute_working_size(image_size: Size, views: Views, oversampling: float) -> Size:
    """Return `oversampling` times the resolution of the finest of `views`, at most `image_size`."""
    scale_x = max(view.x.scale for view in views.layout)
    scale_y = max(view.y.scale for view in views.layout)
    width, height = image_size
    return min(width, round(width * scale_x * oversampling)), min(height, round(height * scale_y * oversampling))


def get_region_token_mask(views: Views, regions: Sequence[Region]) -> Tensor:
    """Return a mask [view, token] that is True where the token's patch overlaps `regions`."""
    roi = views.get_roi_mask([region for region in regions if not isinstance(region, Mask)])
    for mask in (region for region in regions if isinstance(region, Mask)):
        mask_pixels = torch.from_numpy(mask.pixels).float()
        ys = torch.arange(mask.box.y0, mask.box.y1)[:, None]
        xs = torch.arange(mask.box.x0, mask.box.x1)[:, None]
        for index, view in enumerate(views.layout):
            rows = view.y.get_overlap_mask(ys, ys + 1, views.patch).float()  # type: ignore[arg-type]
            columns = view.x.get_overlap_mask(xs, xs + 1, views.patch).float()  # type: ignore[arg-type]
            patches = rows.T @ mask_pixels @ columns > 0
            roi[index] |= patches[views.cells[:, 0], views.cells[:, 1]] & views.is_patch
    return roi


def _build_resize_matrices(axes: Sequence[Axis], working_length: int, start: int, end: int, kernel: int) -> Tensor:
    """Return matrices [view, 1, view pixel, area pixel] that resize the working copy to full size, then to a view."""
    upscale_matrix = resize_matrix_rows(
        np.eye(working_length, end - start, -start, np.float32), axes[0].source_length, UPSCALE
    )
    matrices = {axis: axis.resize_rows(upscale_matrix, kernel) for axis in set(axes)}
    return torch.stack([matrices[axis] for axis in axes])[:, None]
