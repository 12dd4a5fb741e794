"""The injectable source of a job's models. Importing this does not import torch."""

from typing import TYPE_CHECKING

from PIL import Image

from bcr_core.events import EventGenerator
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Region
from bcr_core.models.answerer import Answerer
from bcr_core.models.backends import judges
from bcr_core.models.encoders import EncoderSpec
from bcr_core.models.loading.specs import ModelSpec

if TYPE_CHECKING:
    from bcr_core.models.adapters.base import Adapter
    from bcr_core.models.encoders.base import Encoder


class ModelLoader:
    """Loads pretrained weights. `bcr doctor --run` and `bcr speed` inject a subclass that creates random weights."""

    def load_model(self, spec: ModelSpec) -> EventGenerator["Adapter"]:
        """Return the adapter for `spec`, yielding download progress."""
        from bcr_core.models import model_cache

        return model_cache.load_adapter_with_progress(spec)

    def load_judge(self, spec: judges.JudgeSpec) -> EventGenerator[Answerer]:
        """Return the answerer for `spec`, yielding download progress."""
        return judges.load_judge(spec)

    def load_encoder(self, spec: EncoderSpec) -> "Encoder":
        """Return the surrogate encoder for `spec`."""
        from bcr_core.models.encoders import standalone

        return standalone.load_encoder(spec)

    def segment_box(self, image: Image.Image, box: Box) -> Region:
        """Return the outline of the object in `box`, loading SAM if needed."""
        from bcr_core.models.detectors import segmenter

        return segmenter.segment_box(image, box)


PRETRAINED_LOADER = ModelLoader()
