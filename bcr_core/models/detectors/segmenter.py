"""Object masks from a click or a box, with the Segment Anything Model (SAM)."""

import hashlib
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from bcr_core.errors import InputError
from bcr_core.images.boxes import MAX_COVERAGE, Box
from bcr_core.images.io import downscale_image
from bcr_core.images.regions import Mask
from bcr_core.models.loading import hardware
from bcr_core.models.loading.hub import load_pretrained
from bcr_core.transforms import get_padded_box
from bcr_core.transforms.differentiable import to_tensor

REPO = "facebook/sam-vit-base"
INPUT_SIDE = 1024  # SAM's own
BOX_INPUT_SIDE = 448  # of the crop around a box: 2 x 2 attention windows, a sixth of the computation
MIN_QUALITY = 0.6  # SAM's predicted IoU from which a mask is accepted
MIN_COMPONENT_FRACTION = 0.05  # of the mask's area; smaller islands and holes are removed
MARGIN = 3  # pixels at the input's resolution by which a mask is dilated, so that it includes the outline
CACHE_SIZE = 8  # images; an embedding takes 4 MB


class Segmenter:
    """SAM, with the embeddings of recent images: encoding one costs a hundred times as much as a click."""

    def __init__(self, hf_model: Any, processor: Any) -> None:
        self.hf_model = hf_model.eval()
        self.processor = processor
        self.embeddings: dict[bytes, Tensor] = {}

    @torch.no_grad()
    def predict_masks(self, image: Image.Image, point: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
        """Return SAM's nested masks around `point`, [3, height, width], and their predicted IoU, [3]."""
        inputs = self.processor(images=image, input_points=[[list(point)]], return_tensors="pt")
        embedding = self._get_embedding(image, inputs["pixel_values"])
        points = inputs["input_points"].to(self.hf_model.device, torch.float32)
        output = self.hf_model(image_embeddings=embedding, input_points=points)
        sizes = inputs["original_sizes"], inputs["reshaped_input_sizes"]
        (masks,) = self.processor.post_process_masks(output.pred_masks.cpu(), *sizes)
        return masks[0].numpy(), output.iou_scores.flatten().cpu().numpy()

    @torch.no_grad()
    def predict_box_mask(self, image: Image.Image, box: Box) -> np.ndarray:
        """Return bool [side, side]: the object in `box`, with `image` squashed to `BOX_INPUT_SIDE`."""
        encoder = self.hf_model.vision_encoder
        settings = self.processor.image_processor
        pixels = to_tensor(image.resize((BOX_INPUT_SIDE,) * 2, Image.Resampling.BICUBIC)).to(self.hf_model.device)
        mean, std = (pixels.new_tensor(values)[:, None, None] for values in (settings.image_mean, settings.image_std))
        positions = encoder.pos_embed.permute(0, 3, 1, 2)
        with hardware.enable_autocast():  # the encoder's own forward accepts only `INPUT_SIDE`
            hidden = encoder.patch_embed.projection(((pixels - mean) / std)[None])
            hidden = (hidden + F.interpolate(positions, hidden.shape[2:], mode="bilinear")).permute(0, 2, 3, 1)
            for layer in encoder.layers:
                hidden = layer(hidden)
            embedding = F.interpolate(encoder.neck(hidden).float(), positions.shape[2:], mode="bilinear")
        corners = pixels.new_tensor(box) / pixels.new_tensor(image.size * 2) * INPUT_SIDE
        output = self.hf_model(image_embeddings=embedding, input_boxes=corners[None, None], multimask_output=False)
        return (F.interpolate(output.pred_masks[0], pixels.shape[1:], mode="bilinear")[0, 0] > 0).cpu().numpy()

    def _get_embedding(self, image: Image.Image, pixels: Tensor) -> Tensor:
        key = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
        embedding = self.embeddings.get(key)
        if embedding is None:
            with hardware.enable_autocast():
                embedding = self.hf_model.get_image_embeddings(pixels.to(self.hf_model.device)).float()
            entries = [*self.embeddings.items(), (key, embedding)]
            self.embeddings = dict(entries[-CACHE_SIZE:])
        return embedding


@cache
def load_segmenter() -> Segmenter:
    """Return SAM base on this machine's device. The first call downloads 0.4 GB."""

    def read_segmenter(**hub_options: bool) -> Segmenter:
        hf_model = transformers.SamModel.from_pretrained(REPO, device_map=hardware.get_device(), **hub_options)
        return Segmenter(hf_model, transformers.SamProcessor.from_pretrained(REPO, **hub_options))

    return load_pretrained(REPO, read_segmenter, "a box")


def segment_object(image: Image.Image, point: tuple[int, int]) -> Mask:
    """Return the mask of the whole object at the pixel `point` (x, y)."""
    x, y = point
    small = downscale_image(image, INPUT_SIDE)
    scale = small.width / image.width
    masks, quality = load_segmenter().predict_masks(small, (x * scale, y * scale))
    selected = select_object_mask(masks, quality)
    if selected is None:
        raise InputError(f"No object stands out at the point {x},{y}; click on its middle, or give a box.")
    margin = max(1, round(MARGIN * max(small.size) / INPUT_SIDE))
    return Mask.from_pixels(_finish_mask(selected, margin, image.size))


def segment_box(image: Image.Image, box: Box) -> Mask:
    """Return the mask of the object that fills `box`, clipped to `box`; all of `box` if SAM finds none."""
    area = get_padded_box([box], image.size)
    x0, y0, x1, y1 = (edge - origin for edge, origin in zip(box, area[:2] * 2, strict=True))
    crop = image.crop(area)
    predicted = load_segmenter().predict_box_mask(crop, Box(x0, y0, x1, y1))
    inside = _finish_mask(predicted, MARGIN, crop.size)[y0:y1, x0:x1]
    pixels = np.zeros(image.size[::-1], bool)
    pixels[box.y0 : box.y1, box.x0 : box.x1] = inside if inside.any() else True
    return Mask.from_pixels(pixels)


def select_object_mask(masks: np.ndarray, quality: np.ndarray) -> np.ndarray | None:
    """Return the largest accepted mask of [mask, height, width]; None if each is empty or the whole image.

    SAM's highest-scoring mask is usually a part, such as a sleeve.
    """
    fractions = masks.mean((1, 2))
    is_usable = (fractions > 0) & (fractions <= MAX_COVERAGE)
    if not is_usable.any():
        return None
    is_accepted = is_usable & (quality >= min(MIN_QUALITY, quality[is_usable].max()))
    return masks[np.argmax(fractions * is_accepted)]


def remove_small_components(mask: np.ndarray) -> np.ndarray:
    """Return `mask` [height, width] without its small islands and holes."""
    min_area = MIN_COMPONENT_FRACTION * mask.sum()
    without_islands = mask & ~_find_small_components(mask, min_area)
    return without_islands | _find_small_components(~without_islands, min_area)


def _finish_mask(mask: np.ndarray, margin: int, size: tuple[int, int]) -> np.ndarray:
    """Return `mask` without small components, dilated by `margin` pixels and resized to `size`."""
    dilated = cv2.dilate(remove_small_components(mask).astype(np.uint8), np.ones((3, 3), np.uint8), iterations=margin)
    return np.asarray(Image.fromarray(dilated * 255).resize(size, Image.Resampling.BILINEAR)) > 127


def _find_small_components(pixels: np.ndarray, min_area: float) -> np.ndarray:
    """Return bool [height, width]: the connected components of `pixels` under `min_area`, except the largest."""
    _, labels = cv2.connectedComponents(pixels.astype(np.uint8))
    areas = np.bincount(labels[pixels], minlength=1)
    return pixels & (areas[labels] < min(min_area, areas.max()))
