"""The row type of `bcr ghost bench`, and loading a run's successful images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bcr_core.errors import InputError
from bcr_core.pipelines.ghost_result import FOOLED
from bcr_core.runs.store import Row, read_listing


class GhostRow(Row):
    """One trial: the fields of `GhostResult`, the source image's path and the settings variant."""

    image: str
    variant: str
    model: str
    object: str
    verdict: str
    steps: int
    seconds: float
    before: dict[str, Any]
    after: dict[str, Any] | None = None


@dataclass(frozen=True)
class Success:
    """An output image whose verdict is "fooled"."""

    model: str  # the victim
    variant: str
    object: str
    original: Path
    image_path: Path

    @property
    def source(self) -> str:
        """The label of its row in the transfer table."""
        return f"{self.model} ({self.variant})"


def load_successes(run_directory: Path) -> list[Success]:
    """Return the successful images of the run in `run_directory`."""
    rows = read_listing(run_directory, GhostRow)
    if not rows:
        raise InputError(f"{run_directory} is not a run of `bcr ghost bench`; pass that command's --out directory.")
    successes = [
        Success(row.model, row.variant, row.object, Path(row.image), run_directory / row.picture)
        for row in rows
        if row.verdict == FOOLED and row.picture
    ]
    if not successes:
        raise InputError(f"{run_directory} has no successful image; run `bcr ghost bench` on more images.")
    return successes
