"""The target model's vision tower as a surrogate encoder, for any family."""

from collections.abc import Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core.models.adapters.base import Adapter
from bcr_core.models.encoders.base import Encoder, Position
from bcr_core.models.inference import tower

PROBE_IMAGE_SIDE = 448  # pixels of the blank image that defines the view; affects only dynamic-resolution models


class TowerEncoder(Encoder):
    """Pads a crop to one of the tower's stock views, and runs only the crop's tokens and CLS."""

    def __init__(self, model: Adapter, cpu_grid: int) -> None:
        """`cpu_grid` is the maximum patch count per crop side on a CPU. On a GPU a crop fills the whole view."""
        self.model = model
        self.views = model.build_views(Image.new("RGB", (PROBE_IMAGE_SIDE, PROBE_IMAGE_SIDE)))
        self.view_grid = self.views.pixels.shape[-1] // model.patch
        grid = min(self.view_grid, cpu_grid) if model.device.type == "cpu" else self.view_grid
        super().__init__(model.spec.id, model.patch, grid, model.last_block)
        self.token_indices: dict[tuple[int, int], Tensor] = {}  # on the device, by the crop's offset in patches
        self.mean = torch.tensor(model.image_processor.image_mean, device=model.device)[:, None, None]
        self.std = torch.tensor(model.image_processor.image_std, device=model.device)[:, None, None]

    def extract_features(self, crops: Tensor, positions: Sequence[Position], depths: Sequence[float]) -> Tensor:
        return torch.stack([self._encode_crop(*pair, depths) for pair in zip(crops, positions, strict=True)])

    def _encode_crop(self, crop: Tensor, position: Position, depths: Sequence[float]) -> Tensor:
        model = self.model
        max_offset = self.view_grid - self.grid
        left, top = (round(fraction * max_offset) for fraction in position)
        margins = [patches * self.patch for patches in (left, max_offset - left, top, max_offset - top)]
        view = F.pad((crop - self.mean) / self.std, margins)

        if (left, top) not in self.token_indices:
            self.token_indices[left, top] = self._get_token_indices(left, top).to(model.device)
        indices = self.token_indices[left, top]
        blocks = islice(tower.run_blocks(model, self.views, view[None], window=indices), model.last_block)
        numbers = self.get_block_numbers(depths)
        return torch.stack([block.output[-(self.grid**2) :] for block in blocks if block.number in numbers])

    def _get_token_indices(self, left: int, top: int) -> Tensor:
        """Return the view's token indices of CLS, if present, and of the crop's patches in row-major order."""
        is_patch = self.views.is_patch
        rows, columns = self.views.cells[is_patch].T
        table = torch.empty(self.view_grid, self.view_grid, dtype=torch.long)
        table[rows, columns] = is_patch.nonzero()[:, 0]
        patches = table[top : top + self.grid, left : left + self.grid]
        return torch.cat([(~is_patch).nonzero()[:, 0], patches.flatten()])
