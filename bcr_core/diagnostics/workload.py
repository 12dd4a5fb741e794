"""The synthetic image and random-weight models of `bcr speed` and `bcr doctor --run`. They need no files."""

import numpy as np
import psutil
import torch
from PIL import Image

from bcr_core.events import EventGenerator, Status
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Target
from bcr_core.models import model_cache
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.answerer import Answerer
from bcr_core.models.backends.judges import JudgeSpec
from bcr_core.models.encoders import EncoderSpec
from bcr_core.models.encoders.standalone import StandaloneEncoder, select_attention_implementation
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.models.loader import ModelLoader
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.models.untrained import build_untrained_encoder, build_untrained_model
from bcr_core.pipelines import conceal
from bcr_core.pipelines.preparation import PreparedImage

IMAGE_SIZE = 640, 480
NAME = "zebra"  # a random model never generates it, so no detector is downloaded to find other instances


def prepare_synthetic_image(spec: ModelSpec, box_fraction: float, loader: ModelLoader) -> EventGenerator[PreparedImage]:
    """Return a prepared image of smooth noise, with one box that covers `box_fraction` of the visible area."""
    colours = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    image = Image.fromarray(colours).resize(IMAGE_SIZE)
    x0, y0, x1, y1 = model_cache.get_adapter_class(spec).get_visible_box(image.size)
    left = x0 + (x1 - x0) // 40
    top = y0 + (y1 - y0) // 40
    box = Box(left, top, left + round((x1 - x0) * box_fraction**0.5), top + round((y1 - y0) * box_fraction**0.5))
    return (yield from conceal.prepare_image(spec, image, [Target(NAME, (box,))], loader=loader))


class RandomWeightLoader(ModelLoader):
    """Creates each model once, offline, with its published shapes and random weights."""

    def __init__(self) -> None:
        self.weights: dict[str, model_cache.Weights] = {}  # by repository
        self.encoders: dict[EncoderSpec, StandaloneEncoder] = {}

    def load_model(self, spec: ModelSpec) -> EventGenerator[Adapter]:
        if spec.repo not in self.weights:
            yield Status(f"Creating random weights for {spec.id}")
            model_cache.evict_models(spec)
            with hardware.translate_memory_errors(spec.id):
                self.weights[spec.repo] = _build_random_model(spec)
        return model_cache.create_adapter(spec, *self.weights[spec.repo])

    def load_judge(self, spec: JudgeSpec) -> EventGenerator[Answerer]:
        assert isinstance(spec, ModelSpec), "only catalogue models have known shapes"
        return AdapterAnswerer((yield from self.load_model(spec)))

    def segment_box(self, image: Image.Image, box: Box) -> Box:
        """Return `box`: a synthetic image has no object, so SAM's time is left out."""
        return box

    def load_encoder(self, spec: EncoderSpec) -> StandaloneEncoder:
        if spec not in self.encoders:
            attention = select_attention_implementation()
            with hardware.translate_memory_errors(spec.id):
                model = build_untrained_encoder(
                    spec, hardware.get_dtype(), hardware.get_device(), attn_implementation=attention
                )
            self.encoders[spec] = StandaloneEncoder(spec, model)
        return self.encoders[spec]


def _build_random_model(spec: ModelSpec) -> model_cache.Weights:
    """Return random weights biased to generate full-length, decodable answers and to answer no, and the processor."""
    hf_model, processor = build_untrained_model(spec, hardware.get_dtype(), hardware.get_device())
    head = hf_model.get_output_embeddings()
    bias = head.weight.new_zeros(head.out_features)
    yes, _ = model_cache.create_adapter(spec, hf_model, processor).yes_no_ids
    bias[yes] = -10
    bias[list(processor.tokenizer.get_added_vocab().values())] = -30
    bias[len(processor.tokenizer) :] = -30
    head.bias = torch.nn.Parameter(bias, requires_grad=False)
    return hf_model, processor


class PeakMemory:
    """Peak memory since construction: the CUDA allocator's peak, or the largest sample of the process's RSS."""

    def __init__(self) -> None:
        self.gb = 0.0
        hardware.release_memory()
        if hardware.is_on_gpu():
            torch.cuda.reset_peak_memory_stats(hardware.get_device())

    def update_peak(self) -> None:
        """Update `gb` with the current measurement."""
        if hardware.is_on_gpu():
            self.gb = torch.cuda.max_memory_reserved(hardware.get_device()) / 1e9
        else:
            self.gb = max(self.gb, psutil.Process().memory_info().rss / 1e9)
