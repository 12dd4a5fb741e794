"""The state that evaluating any number of files of one image shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from PIL import Image

from bcr_core.evaluation import verdict
from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.grid import AS_SAVED, Grid, Judge
from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.evaluation.text_grid import TextGrid
from bcr_core.images.regions import Target, collect_regions, get_bounding_box
from bcr_core.models.adapters.base import Adapter
from bcr_core.models.inference.generation import AdapterAnswerer


@dataclass
class Evaluator:
    """The original, its control and the judges' responses to both. It does not know how a file was made."""

    model: Adapter  # the named model
    image: Image.Image
    targets: Sequence[Target]
    attributes: Sequence[TargetAttributes]  # one for each target
    original: ResponseCache  # the named model's encoding of `image`, and its responses
    control_image: Image.Image  # with every region inpainted
    control: ResponseCache
    prompts: Sequence[str] = ()  # the user's
    note: str = ""  # appended to each result's summary
    seconds: float = 0.0  # of the preparation, without loading models

    def __post_init__(self) -> None:
        self.regions = collect_regions(self.targets)
        self.boxes = [get_bounding_box(region) for region in self.regions]
        self.answerer = AdapterAnswerer(self.model)
        self.grid = Grid(self.image, self.attributes, self.prompts, self.control_image)
        self.grid.originals[self.answerer.id, AS_SAVED] = [self.original]
        self.grid.controls[self.answerer.id, AS_SAVED, 0] = self.control

    @cached_property
    def text_grid(self) -> TextGrid:
        """The rows of OCR and of the barcode decoder. The first access runs them on the original."""
        return TextGrid(self.image, self.targets, self.attributes, self.prompts)

    @property
    def name(self) -> str:
        """The targets' labels, joined by "and"."""
        return " and ".join(target.label for target in self.attributes)

    @property
    def before(self) -> verdict.JudgeOutput:
        """The named model's output for the original."""
        return verdict.merge_outputs(self.grid.evaluate_original(Judge(self.answerer.id, self.answerer))[AS_SAVED])
