"""An ImageNet classifier as a judge: a convolutional network that shares no weights with the language models."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from bcr_core.models.loading import hardware
from bcr_core.models.loading.hub import load_pretrained
from bcr_core.text.categories import find_coco_category
from bcr_core.text.mentions import find_mentions

CLASSIFIER = "timm/resnet50.a1_in1k"
# ImageNet labels these by breed or species, such as "vizsla", with consecutive indices.
CLASS_RANGES = {
    "dog": range(151, 269),
    "cat": range(281, 286),
    "bear": range(294, 298),
    "bird": [*range(7, 25), *range(80, 101), *range(127, 147)],
}


@lru_cache(maxsize=2)
def load_network(repo: str, alternative: str | None = None, **options: Any) -> tuple[Any, Any]:
    """Return a timm model from the Hub or a directory, and its transform. `options` are `timm.create_model`'s."""
    import timm
    from huggingface_hub import snapshot_download

    def read_checkpoint(**download_options: Any) -> Any:
        directory = repo
        if not Path(repo).is_dir():
            directory = snapshot_download(repo, allow_patterns=["*.json", "*.safetensors"], **download_options)
        return timm.create_model(f"local-dir:{directory}", pretrained=True, **options)

    hf_model = load_pretrained(repo, read_checkpoint, alternative).to(hardware.get_device()).eval()
    return hf_model, timm.data.create_transform(**timm.data.resolve_model_data_config(hf_model))


@cache
def get_class_indices(name: str) -> frozenset[int]:
    """Return the ImageNet classes that are `name` or a hyponym of it; empty if there are none."""
    if find_coco_category(name) in CLASS_RANGES:
        return frozenset(CLASS_RANGES[find_coco_category(name) or ""])
    return frozenset(index for index, label in enumerate(_load_labels()) if _has_suffix(label, name))


def _has_suffix(label: str, name: str) -> bool:
    """Return whether the last words of `label` name `name`: "wall clock" a clock, but not "car mirror" a car."""
    return any(end == len(label) for _, end in find_mentions(label, name))


@cache
def _load_labels() -> list[str]:
    """Return each class's first label."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return [info.index_to_description(index).lower().split(",")[0] for index in range(info.num_classes())]


@torch.no_grad()
def is_in_top_classes(image: Image.Image, name: str, top: int) -> bool:
    """Return whether one of the `top` most probable classes of `image` is `name`."""
    hf_model, transform = load_network(CLASSIFIER)
    side = max(image.size)
    square = image.resize((side, side))  # the stock centre crop would cut the ends off a long object
    logits = hf_model(transform(square)[None].to(hardware.get_device()))[0]
    return not get_class_indices(name).isdisjoint(logits.topk(top).indices.tolist())
