"""Hyperparameters of crop sampling and of simulated sharing. Importing this does not import torch."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from bcr_core.config import FrozenConfig

CropScale = Literal["whole", "crop", "tile", "between"]


class CropConfig(FrozenConfig):
    scales: tuple[CropScale, ...] = ("whole", "crop", "tile", "whole", "between")  # sampled round-robin
    view_patch_count: PositiveInt = 32  # patches per side of a typical model's view
    tile_count: PositiveInt = 4  # tiles along the image's longer side, for a tiling processor
    scale_spread: float = 0.2  # the half-width of the uniform distribution of a crop's log-size
    overhang: float = 0.15  # the fraction of a crop that may lie outside a region larger than the crop
    jitter: float = 0.04  # the maximum shift at each use, as a fraction of the crop's size
    pixel_noise: float = 0.015  # the standard deviation of Gaussian noise added to each crop
    feature_depths: tuple[float, ...] = (0.5, 0.75, 1.0)  # the blocks that are compared, as fractions of the depth
    cpu_grid: PositiveInt = 14  # patches per side of the named model's crops on a CPU; a GPU takes a whole view
    point_count: PositiveInt = 256  # pixels sampled from each target to measure coverage


class BatchConfig(FrozenConfig):
    crops_per_step: PositiveInt = 1  # for each encoder; their gradients are averaged
    encoders_per_step: NonNegativeInt = 1  # selected round-robin; 0: all
    bank_size: PositiveInt = 10  # crops per encoder whose clean and reference features are cached
    fills_per_crop: PositiveInt = 1  # references whose features are averaged, selected round-robin


class SharingConfig(FrozenConfig):
    jpeg_probability: float = 0.3  # per step
    half_size_probability: float = 0.25  # per step
    repair_probability: float = 0.75  # of the failed transform at a model step, while only a shared copy fails
    upload_sides: tuple[int, ...] = (1080, 2048)  # the longer sides to which sites downscale before JPEG
    error_reuse_steps: PositiveInt = 3  # steps that share one real compression, which costs as much as a step
