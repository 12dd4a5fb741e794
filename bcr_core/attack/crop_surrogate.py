"""One encoder's differentiable features of a batch of random crops of a perturbation."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bcr_core.attack.configs import BatchConfig, CropConfig
from bcr_core.attack.crops import Crop, CropSampler, resample_change, resize_crop
from bcr_core.attack.perturbation import Perturbation
from bcr_core.images.regions import Region, rasterise_regions
from bcr_core.models.encoders.base import Encoder


@dataclass(frozen=True)
class CropFeatures:
    """Tokens [crop, block, token, width], layer-normed and then standardised by channel."""

    current: Tensor  # of the perturbed image
    clean: Tensor
    reference: Tensor  # the mean over inpainted copies
    roi: Tensor  # [crop, token]: the fraction of each patch that lies in a region


@dataclass(frozen=True)
class _BankEntry:
    crop: Crop
    pixels: Tensor  # [3, height, width]: the clean crop, with margins for jitter
    origin: tuple[int, int]  # the column and row of `pixels` at which the crop starts
    targets: dict[str, Tensor]  # clean, reference, roi, mean and std


class CropSurrogate:
    """Call `sample_batch` before a step and `extract_features` in it.

    `sample_batch` writes into fixed buffers, and `extract_features` reads only those, so CUDA can replay it.
    """

    def __init__(
        self,
        encoder: Encoder,
        perturbation: Perturbation,
        references: Sequence[Image.Image],
        targets: Sequence[Sequence[Region]],
        rng: random.Random,
        config: CropConfig,
        batch_config: BatchConfig,
    ) -> None:
        """`references` are the image with the `targets`, each a list of regions, inpainted by different fills."""
        self.encoder = encoder
        self.perturbation = perturbation
        self.references = references
        self.rng = rng
        self.config = config
        self.batch_config = batch_config
        size = perturbation.source_image.size
        self.sampler = CropSampler(size, targets, encoder.grid, rng, config)
        regions = [region for target in targets for region in target]
        self.region_mask = Image.fromarray(rasterise_regions(regions, size)).convert("L")
        self.noise_generator = torch.Generator(perturbation.device).manual_seed(rng.getrandbits(32))
        self.bank: list[_BankEntry] = []  # filled when first needed, then used round-robin
        self.sample_count = 0
        self.crops: list[Crop] = []  # of the current batch, after jitter
        self.buffers: dict[str, Tensor] = {}  # each [crop, ...]

    def sample_batch(self) -> None:
        """Select, jitter and add noise to the crops of the next step."""
        entries = [self._get_next_entry() for _ in range(self.batch_config.crops_per_step)]
        jittered = [self._jitter_crop(entry) for entry in entries]
        self.crops = [crop for crop, _ in jittered]
        pixels = torch.stack([pixels for _, pixels in jittered])
        noise = torch.randn(pixels.shape, generator=self.noise_generator, device=pixels.device)
        values = {name: torch.stack([entry.targets[name] for entry in entries]) for name in entries[0].targets}
        values["pixels"] = pixels + self.config.pixel_noise * noise
        values["boxes"] = pixels.new_tensor([crop.box for crop in self.crops])
        self.buffers = {name: self.buffers[name].copy_(v) for name, v in values.items()} if self.buffers else values

    def extract_features(self, x: Tensor, crops: slice = slice(None)) -> CropFeatures:
        """Return the features of `x` [3, height, width] through the slice `crops` of the current batch."""
        batch = {name: buffer[crops] for name, buffer in self.buffers.items()}
        pixels = batch["pixels"] + resample_change(self.perturbation, x, batch["boxes"], self.encoder.side)
        current = (self._encode_crops(pixels, self.crops[crops]) - batch["mean"]) / batch["std"]
        return CropFeatures(current, batch["clean"], batch["reference"], batch["roi"])

    def _get_next_entry(self) -> _BankEntry:
        index = self.sample_count % self.batch_config.bank_size
        self.sample_count += 1
        if index == len(self.bank):
            self.bank.append(self._build_entry(self.sampler.sample_crop()))
        return self.bank[index]

    def _jitter_crop(self, entry: _BankEntry) -> tuple[Crop, Tensor]:
        """Return the crop shifted by up to half a patch, so that no perturbation relies on the patch grid."""
        side = self.encoder.side
        row, column = (self.rng.randint(0, length - side) for length in entry.pixels.shape[1:])
        crop = entry.crop
        left = crop.left + (column - entry.origin[0]) * crop.width / side
        top = crop.top + (row - entry.origin[1]) * crop.height / side
        return replace(crop, left=left, top=top), entry.pixels[:, row : row + side, column : column + side]

    @torch.no_grad()
    def _build_entry(self, crop: Crop) -> _BankEntry:
        """Encode the clean crop and its references. Entries take the fills round-robin, so artefacts average out."""
        image, device, side = self.perturbation.source_image, self.perturbation.device, self.encoder.side
        count = self.batch_config.fills_per_crop
        references = [self.references[(len(self.bank) * count + n) % len(self.references)] for n in range(count)]
        pixels = torch.stack([resize_crop(version, crop, (side, side)) for version in (image, *references)])
        features = self._encode_crops(pixels.to(device), [crop] * len(pixels))
        clean, reference = features[0], features[1:].mean(0)
        # A few channels dominate every token's norm, so each channel is standardised over the crop's tokens.
        std, mean = torch.std_mean(torch.cat([clean, reference], 1), 1, keepdim=True)
        std = std + 1e-3
        roi = F.avg_pool2d(resize_crop(self.region_mask, crop, (side, side)), self.encoder.patch).flatten().to(device)
        targets = {"clean": (clean - mean) / std, "reference": (reference - mean) / std}
        targets |= {"roi": roi, "mean": mean, "std": std}

        across, down = crop.width / side, crop.height / side  # source pixels per crop pixel
        x0, y0, x1, y1 = crop.box
        spaces = x0 / across, y0 / down, (image.width - x1) / across, (image.height - y1) / down
        left, top, right, bottom = (max(0, int(min(space, self.config.jitter * side))) for space in spaces)
        width, height = left + side + right, top + side + bottom
        padded = Crop(x0 - left * across, y0 - top * down, width * across, height * down)
        return _BankEntry(crop, resize_crop(image, padded, (width, height)).to(device), (left, top), targets)

    def _encode_crops(self, pixels: Tensor, crops: Sequence[Crop]) -> Tensor:
        positions = [crop.position for crop in crops]
        tokens = self.encoder.extract_features(pixels, positions, self.config.feature_depths).float()
        return F.layer_norm(tokens, tokens.shape[-1:])
