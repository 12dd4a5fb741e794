"""Object detectors: OWLv2, Grounding DINO and DETR."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import transformers
from PIL import Image

from bcr_core.images.boxes import Box
from bcr_core.images.io import downscale_image
from bcr_core.models.detectors.names import DETECTORS
from bcr_core.models.loading import hardware
from bcr_core.models.loading.hub import load_pretrained
from bcr_core.text.categories import find_coco_category

MAX_SIDE = 1333  # the largest input of any detector
NMS_IOU = 0.5


class Detector:
    """An open-vocabulary detector with the interface of OWLv2."""

    model_class: Any = transformers.AutoModelForZeroShotObjectDetection
    min_score = 0.3  # of the boxes that `locate_objects` returns

    def __init__(self, name: str, repo: str) -> None:
        def load_checkpoint(**options: bool) -> tuple[Any, Any]:
            processor = transformers.AutoProcessor.from_pretrained(repo, **options)
            return processor, self.model_class.from_pretrained(repo, **options)

        self.name = name
        self.processor, hf_model = load_pretrained(
            repo, load_checkpoint, None if name == "detr" else "the detector detr"
        )
        self.hf_model = hf_model.to(hardware.get_device()).eval()

    def has_class(self, name: str) -> bool:
        """Return whether `name` is in the detector's vocabulary."""
        return True

    def predict_candidates(self, image: Image.Image, names: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return scores [name, candidate], and boxes [name, candidate, 4] as normalised centre and size."""
        inputs = self.processor(images=image, text=[list(names)], truncation=True, return_tensors="pt")
        output = self.hf_model(**inputs.to(self.hf_model.device))
        # OWLv2 pads the image to a square, and normalises its boxes by that square.
        scale = output.pred_boxes.new_tensor([max(image.size) / side for side in image.size * 2])
        return output.logits[0].sigmoid().T, (output.pred_boxes * scale).expand(len(names), -1, -1)

    @torch.no_grad()
    def score_names(self, image: Image.Image, names: Sequence[str]) -> dict[str, float | None]:
        """Return the highest score of each of `names`; None for a name outside the vocabulary."""
        known_names = [name for name in names if self.has_class(name)]
        scores = (
            self.predict_candidates(downscale_image(image, MAX_SIDE), known_names)[0].amax(1).tolist()
            if known_names
            else []
        )
        return {**dict.fromkeys(names), **dict(zip(known_names, scores, strict=True))}

    @torch.no_grad()
    def locate_objects(self, image: Image.Image, name: str) -> list[Box]:
        """Return the boxes of `name` that score at least `min_score`, in pixels of `image`."""
        from torchvision.ops import box_convert, nms

        if not self.has_class(name):
            return []
        scores, boxes = (
            part[0].float().cpu() for part in self.predict_candidates(downscale_image(image, MAX_SIDE), [name])
        )
        corners = box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1) * torch.tensor(image.size * 2)
        kept = [index for index in nms(corners, scores, NMS_IOU) if scores[index] >= self.min_score]
        return [box for index in kept if (box := Box(*corners[index].round().int().tolist())).area]


class GroundingDino(Detector):
    min_score = 0.4

    def predict_candidates(self, image: Image.Image, names: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = (self.processor(images=image, text=f"{name}.", return_tensors="pt") for name in names)
        # One forward pass for each name, so that names do not compete for the queries.
        outputs = [self.hf_model(**batch.to(self.hf_model.device)) for batch in inputs]
        scores = torch.cat([output.logits.sigmoid().amax(-1) for output in outputs])
        return scores, torch.cat([output.pred_boxes for output in outputs])


class Detr(Detector):
    """A closed-vocabulary detector of COCO's 80 categories, to which hyponyms are mapped."""

    model_class = transformers.AutoModelForObjectDetection
    min_score = 0.8

    def get_label_index(self, name: str) -> int | None:
        """Return the checkpoint's index of the category of `name`."""
        indices = {label: index for index, label in self.hf_model.config.id2label.items()}
        return indices.get(find_coco_category(name) or name)

    def has_class(self, name: str) -> bool:
        category = find_coco_category(name)  # the checkpoint also lists 11 unannotated classes, such as "hat"
        return category is not None and self.get_label_index(category) is not None

    def predict_candidates(self, image: Image.Image, names: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        with hardware.enable_autocast():
            output = self.hf_model(**self.processor(images=image, return_tensors="pt").to(self.hf_model.device))
        scores = output.logits[0].float().softmax(-1).T[[self.get_label_index(name) for name in names]]
        return scores, output.pred_boxes.expand(len(names), -1, -1)


def get_default_detector(on_large_gpu: str = "grounding-dino") -> str:
    """Return the name of the default detector for this hardware."""
    return on_large_gpu if hardware.has_large_gpu() else "detr"


def load_detector(name: str | None = None) -> Detector:
    """Return the cached detector `name`; None selects the default."""
    return _load_cached_detector(name or get_default_detector())


@lru_cache(maxsize=3)
def _load_cached_detector(name: str) -> Detector:
    return {"detr": Detr, "owlv2": Detector, "grounding-dino": GroundingDino}[name](name, DETECTORS[name])
