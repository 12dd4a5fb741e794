"""The immutable job record, and the cards derived from a client's jobs.

`JobQueue` replaces a record on every update. Outputs are append-only, so no later action can alter or remove a result.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from bcr_core.events import Event, Step

from .tasks import Card, CompareTask, FindTask, GhostCard, RejudgeTask, SegmentTask, SourceImage, TaskSpec

T = TypeVar("T")


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    STOPPED = "stopped"
    FAILED = "failed"


@dataclass(frozen=True)
class JobRecord:
    """A task on an image, with its state, events and outputs."""

    id: int  # increases monotonically
    client_id: str
    tab: str
    image: SourceImage
    task: TaskSpec
    card: Card | None = None  # the input card of a follow-up job
    is_batch: bool = False  # one of several jobs from one click
    round_index: int = 0  # round-robin position, so that a batch cannot starve other clients
    state: JobState = JobState.QUEUED
    events: tuple[Event, ...] = ()  # since the last `Card` output
    outputs: tuple[Any, ...] = ()
    error: str = ""

    @property
    def is_pending(self) -> bool:
        """Whether the job is queued or running."""
        return self.state in (JobState.QUEUED, JobState.RUNNING)

    @property
    def is_preempting(self) -> bool:
        """Whether the job is a short editor action, which runs between two events of another job."""
        return isinstance(self.task, SegmentTask | FindTask) and not self.is_batch

    @property
    def steps(self) -> list[Step]:
        """The `Step` events since the last `Card` output."""
        return [event for event in self.events if isinstance(event, Step)]

    @property
    def unfinished_methods(self) -> list[str]:
        """The methods of a `CompareTask` that have no card yet, in execution order."""
        if not isinstance(self.task, CompareTask):
            return []
        finished_methods = {card.method for card in self.get_outputs(Card)}
        return [method for method in self.task.methods if method not in finished_methods]

    def will_produce(self, task: CompareTask) -> bool:
        """Return whether this job has yet to produce the card of the single-method `task`."""
        (method,) = task.methods
        return (
            method in self.unfinished_methods
            and isinstance(self.task, CompareTask)
            and self.task.select_method(method) == task
        )

    def get_outputs(self, output_type: type[T]) -> list[T]:
        """Return the outputs that are instances of `output_type`."""
        return [output for output in self.outputs if isinstance(output, output_type)]


def get_latest_cards(jobs: Iterable[JobRecord], image: SourceImage) -> dict[str, Card]:
    """Return method -> the latest version of the card from the latest comparison of `image`."""
    cards: dict[str, Card] = {}
    for card in list_cards(jobs, image):
        if card.method not in cards or card.origin >= cards[card.method].origin:
            cards[card.method] = card
    return {method: card for method, card in cards.items() if card.path.exists()}


def list_cards(jobs: Iterable[JobRecord], image: SourceImage) -> list[Card]:
    """Return every card of `image`, oldest first, excluding JPEG copies."""
    return [card for job in jobs if job.image == image and not is_jpeg_copy(job) for card in job.get_outputs(Card)]


def list_output_files(jobs: Iterable[JobRecord]) -> list[Path]:
    """Return the paths of the result files that `jobs` produced."""
    outputs = (output for job in jobs for output in job.outputs)
    return [output.path for output in outputs if isinstance(output, Card | GhostCard) and output.path]


def is_jpeg_copy(job: JobRecord) -> bool:
    """Return whether `job` exports a card as JPEG, which does not replace the card."""
    return isinstance(job.task, RejudgeTask) and job.task.format == "JPEG"
