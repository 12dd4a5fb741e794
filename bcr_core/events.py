"""Progress events of a running job, consumed by the web UI, the terminal and the benchmark."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Status:
    """A progress message."""

    text: str
    is_persistent: bool = False  # whether to log it, instead of replacing it with the next status


@dataclass(frozen=True)
class Cell:
    """One judge's verdict on the output file after one sharing transform."""

    judge: str
    sharing: str
    verdict: str  # a verdict, or "no answer"
    signs: tuple[str, ...] = ()  # the prompts and attributes that still leak a target
    independent: bool = False  # whether the judge was held out of the optimisation


@dataclass(frozen=True, kw_only=True)
class CellJudged(Status):
    """A progress message with a finished cell of the verdict grid."""

    cell: Cell


@dataclass(frozen=True)
class Step:
    """The metrics of one optimisation step. The field names are keys of stored examples."""

    method: str
    number: int  # 1-based. Step 0 has no terms, and reports metrics of the source image
    limit: int
    terms: dict[str, float]  # each weighted loss term
    seconds: float  # elapsed since the start of step 1
    watched: dict[str, float] = field(default_factory=dict)  # metrics outside the loss, such as P(yes)

    @property
    def seconds_left(self) -> float:
        """An upper estimate of the remaining time; some methods stop before `limit`."""
        return self.seconds / max(self.number, 1) * (self.limit - self.number)


Event = Status | Step
EventGenerator = Generator[Event, None, T]
Listener = Callable[[Event], None]


def run_to_completion(job: EventGenerator[T], listener: Listener | None = None) -> T:
    """Exhaust `job`, passing each event to `listener`, and return its result."""
    while True:
        try:
            event = next(job)
        except StopIteration as stop:
            return stop.value
        if listener:
            listener(event)


def iterate_with_result(job: EventGenerator[T]) -> Iterator[Event | T]:
    """Yield the events of `job`, then its return value."""
    yield (yield from job)
