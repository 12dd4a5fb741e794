"""Selecting cue's region: among the least salient candidates, the one most similar to the object's name."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from bcr_core.images.boxes import Box
from bcr_core.methods.configs.ghost import PlacementConfig
from bcr_core.methods.cue.similarity import TextSimilarity
from bcr_core.methods.ghost.settings import SALIENCY_ENCODER
from bcr_core.models.encoders.standalone import StandaloneEncoder, load_encoder
from bcr_core.models.inference.tower import compute_attention_weights


@torch.no_grad()
def select_region(image: Image.Image, visible_box: Box, similarity: TextSimilarity, config: PlacementConfig) -> Box:
    """Return the region to perturb, inside `visible_box`, the part of `image` that the victim's processor keeps."""
    boxes = propose_regions(compute_saliency(image.crop(visible_box), config.grid_size), visible_box, config)
    return max(boxes, key=lambda box: float(similarity(_preprocess_crop(image.crop(box), similarity.encoder))))


def compute_saliency(image: Image.Image, grid_size: int) -> Tensor:
    """Return the CLS token's attention in DINOv2's last block, pooled to [grid_size, grid_size]."""
    encoder = load_encoder(SALIENCY_ENCODER)
    pixels = ((_preprocess_crop(image, encoder) - encoder.mean) / encoder.std).to(encoder.hf_model.dtype)
    block = encoder.hf_model.encoder.layer[-1]
    normed = block.norm1(encoder.hf_model(pixels[None], output_hidden_states=True).hidden_states[-2][0])
    heads = (block.attention.num_attention_heads, -1)
    q = block.attention.q_proj(normed[:1]).unflatten(-1, heads)
    k = block.attention.k_proj(normed).unflatten(-1, heads)
    patch_attention = compute_attention_weights(q, k, None)[:, 0, 1:].float().mean(0)
    return F.adaptive_avg_pool2d(patch_attention.view(1, encoder.grid, encoder.grid), grid_size)[0]


def propose_regions(saliency: Tensor, visible_box: Box, config: PlacementConfig) -> list[Box]:
    """Return disjoint low-saliency regions of `visible_box`, given `saliency` [grid_size, grid_size]."""
    size = config.region_size
    region_saliency = F.avg_pool2d(saliency[None], size, stride=1)[0]
    order = region_saliency.flatten().argsort().tolist()
    corners: list[tuple[int, int]] = []
    for index in order[: int(config.candidate_fraction * len(order))]:
        row, column = divmod(index, len(region_saliency))
        if all(max(abs(row - top), abs(column - left)) >= size for top, left in corners):
            corners.append((row, column))
    xs = torch.linspace(visible_box.x0, visible_box.x1, config.grid_size + 1).round().int().tolist()
    ys = torch.linspace(visible_box.y0, visible_box.y1, config.grid_size + 1).round().int().tolist()
    return [Box(xs[left], ys[top], xs[left + size], ys[top + size]) for top, left in corners]


def _preprocess_crop(image: Image.Image, encoder: StandaloneEncoder) -> Tensor:
    """Return `image` as a tensor [3, side, side] with values in [0, 1]."""
    return to_tensor(image.resize((encoder.side, encoder.side), Image.Resampling.BILINEAR)).to(encoder.hf_model.device)
