"""Model metadata that is available before loading."""

from dataclasses import dataclass, field
from typing import Any

from bcr_core.models.loading.revision import get_revision

SMALLEST_MODEL = "smolvlm-256m-single"  # the catalogue id suggested in out-of-memory errors


@dataclass(frozen=True)
class Checkpoint:
    """Any image-text-to-text checkpoint that transformers loads. It can be a judge."""

    id: str  # the name that the user passed
    repo: str  # a Hub ID or a directory
    family: str  # config.json's model_type
    gb: float  # size of the weights in bf16

    @property
    def identity(self) -> str:
        """The checkpoint's part of a stored row's key. It includes the directory hash or the Hub commit."""
        return f"{self.id}@{get_revision(self.repo)}"


@dataclass(frozen=True)
class ModelSpec(Checkpoint):
    """A checkpoint whose family has an adapter, and therefore provides gradients."""

    depth: int  # vision blocks
    licence: str
    late: int = 0  # first of the four layers that the BCR paper uses; 0 where it names none
    unread: int = 0  # last blocks that the language model does not read
    processor: dict[str, Any] = field(default_factory=dict, compare=False)  # overrides of its image settings

    @property
    def presets(self) -> dict[str, tuple[int, ...]]:
        """The 1-based layer numbers of the presets "late", "middle" and "early"."""
        last_read = self.depth - self.unread
        last = self.depth if self.late else last_read
        first_layers = {"late": self.late or last_read - 3, "middle": self.depth // 2 - 1, "early": 1}
        return {name: tuple(range(max(first, 1), min(first + 3, last) + 1)) for name, first in first_layers.items()}
