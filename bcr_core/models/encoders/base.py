"""The interface of a surrogate encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

Position = tuple[float, float]  # (x, y) of a crop in a larger view, each in [0, 1]


class Encoder(ABC):
    """Encodes square crops of `grid` x `grid` patches.

    Attention weights are detached: the backward pass is cheaper, and the perturbation transfers equally well.
    """

    def __init__(self, id: str, patch: int, grid: int, depth: int) -> None:
        self.id = id
        self.patch = patch
        self.grid = grid
        self.side = grid * patch
        self.depth = depth

    @abstractmethod
    def extract_features(self, crops: Tensor, positions: Sequence[Position], depths: Sequence[float]) -> Tensor:
        """Return the features [crop, block, grid * grid, width] of `crops` [crop, 3, side, side] in [0, 1].

        Tokens are in row-major order. `depths` selects the blocks, as fractions of the encoder's depth.
        """

    def get_block_numbers(self, depths: Sequence[float]) -> list[int]:
        """Return the sorted, distinct, 1-based numbers of the blocks at the fractional `depths`."""
        return sorted({max(1, round(fraction * self.depth)) for fraction in depths})
