"""Task and output types. A task is immutable and self-contained, so later edits to the form cannot affect its job."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bcr_core.events import Step
from bcr_core.images.boxes import Size
from bcr_core.images.regions import Action, Region, Target
from bcr_core.methods.ghost.settings import GhostSettings, find_mapper
from bcr_core.methods.settings import Settings
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines.actions import COVER_METHOD
from bcr_core.pipelines.ghost_result import GhostResult
from bcr_core.pipelines.result import Result

# The only run of a task whose targets are all covered.
COVER_SETTINGS = Settings(method=COVER_METHOD, eps=0, steps=0, step_size=0, reach="model")


@dataclass(frozen=True)
class SourceImage:
    """An uploaded or example image. Only its path is held in memory."""

    id: str
    name: str  # the uploaded file's name
    path: Path
    size: Size  # after EXIF rotation
    is_example: bool = False
    stem: str = field(default="photo", compare=False)  # of its results' file names

    @property
    def is_expired(self) -> bool:
        """Whether the file has been deleted."""
        return not self.path.exists()


@dataclass(frozen=True)
class CompareTask:
    """Conceal `targets` with each entry of `runs` in sequence, and evaluate each output file."""

    model: ModelSpec
    targets: tuple[Target, ...]
    runs: tuple[Settings, ...]  # one for each method
    judges: tuple[ModelSpec, ...] = ()  # in addition to the reach's default judges
    prompts: tuple[str, ...] = ()
    cover: bool = False
    shortened: bool = False  # whether the step count of slow methods may be capped
    format: str = "PNG"
    detector: str | None = None  # None: the default for the hardware

    @property
    def perturbed_targets(self) -> list[Target]:
        """The targets whose action is "perturb". The others are covered before any model reads the image."""
        return [target for target in self.targets if target.action == "perturb"]

    @property
    def has_covered_targets(self) -> bool:
        """Whether any target's action is "cover"."""
        return any(target.action == "cover" for target in self.targets)

    @property
    def methods(self) -> list[str]:
        """The method names in execution order."""
        return [settings.method for settings in self.runs]

    def select_method(self, method: str) -> "CompareTask":
        """Return a copy of the task whose only run is `method`."""
        return replace(self, runs=(self.runs[self.methods.index(method)],))


@dataclass(frozen=True)
class Card:
    """One method's output file, with its result and the task that produced it."""

    id: str
    task: CompareTask  # restricted to this card's method
    result: Result  # `data` is empty; the bytes are at `path`
    path: Path
    digest: str  # of the file; unchanged by a follow-up that only adds a judge
    curve: tuple[Step, ...]
    origin: int  # ID of the comparison job, or 0 for a stored example; follow-up cards inherit it
    submitted_task: CompareTask  # `task` before any follow-up
    source_digest: str = ""  # of the input card of a follow-up
    stored: bool = False  # precomputed and packaged with the app

    @property
    def method(self) -> str:
        """The method's name in the registry."""
        return self.settings.method

    def is_version_of(self, other: "Card") -> bool:
        """Return whether this card and `other` have the same `origin` and `method`."""
        return (self.origin, self.method) == (other.origin, other.method)

    @property
    def settings(self) -> Settings:
        """The requested settings. A shortened run may have taken fewer steps."""
        return self.task.runs[0]


@dataclass(frozen=True)
class RejudgeTask:
    """Evaluate a card's file again: with `more_judges`, after covering, or encoded in another `format`."""

    card: Card
    more_judges: tuple[ModelSpec, ...] = ()
    cover: bool = False
    format: str = "PNG"

    @property
    def result_task(self) -> CompareTask:
        """The `CompareTask` recorded on the resulting card."""
        task = self.card.task
        judges = (*task.judges, *(judge for judge in self.more_judges if judge not in task.judges))
        return replace(task, judges=judges, cover=task.cover or self.cover, format=self.format)


@dataclass(frozen=True)
class ScoreTask:
    """Compute the paper's metrics for `card`."""

    card: Card


@dataclass(frozen=True)
class ScoreOutput:
    """The output of a `ScoreTask`."""

    digest: str  # of the card's file
    values: dict[str, Any]


@dataclass(frozen=True)
class AskTask:
    """Run `prompt` on the source image and on each card's file."""

    model: ModelSpec
    prompt: str
    cards: tuple[Card, ...]


@dataclass(frozen=True)
class AskOutput:
    """The model's answer to an `AskTask` for one image."""

    method: str | None  # None for the source image
    text: str | None  # None if the answer is unparseable


@dataclass(frozen=True)
class SegmentTask:
    """Compute the mask of the object at `point`, in pixels."""

    id: str  # client-generated mask ID
    point: tuple[int, int] | None  # None for an uploaded mask


@dataclass(frozen=True)
class FindTask:
    """Find every instance of `name`."""

    id: str  # client-generated search ID, shared by the search's images
    name: str
    action: Action | None = None  # None: the default for `name`
    detector: str | None = None


@dataclass(frozen=True)
class FindOutput:
    """The output of a `FindTask`."""

    regions: tuple[Region, ...]
    action: Action


@dataclass(frozen=True)
class PrecomputeTask:
    """Encode the image in the background, to reduce the latency of a later `CompareTask`."""

    model: ModelSpec


@dataclass(frozen=True)
class GhostTask:
    """Generate an image in which `model` reports the absent object `name`."""

    model: ModelSpec
    name: str
    settings: GhostSettings


@dataclass(frozen=True)
class GhostCard:
    """The output of a `GhostTask`."""

    result: GhostResult  # `data` is None
    path: Path | None  # None if no image was generated


@dataclass(frozen=True)
class FitMapperTask:
    """Fit GHOST's mapper for `model`."""

    model: ModelSpec
    source: str  # an image directory, or the name of the public sample


TaskSpec = (
    CompareTask
    | RejudgeTask
    | ScoreTask
    | AskTask
    | SegmentTask
    | FindTask
    | PrecomputeTask
    | GhostTask
    | FitMapperTask
)


def list_task_models(task: TaskSpec) -> list[ModelSpec]:
    """Return the client-selected vision-language models that `task` uses."""
    match task:
        case CompareTask():
            return [task.model, *task.judges]
        case RejudgeTask():
            return list_task_models(task.result_task)
        case AskTask() | PrecomputeTask() | GhostTask() | FitMapperTask():
            return [task.model]
    return []


def will_fit_mapper(task: TaskSpec) -> bool:
    """Return whether `task` fits a mapper. A `GhostTask` does so implicitly if the model has none."""
    if isinstance(task, GhostTask):
        return task.settings.method == "ghost" and not find_mapper(task.model)
    return isinstance(task, FitMapperTask)


def get_max_steps(task: TaskSpec) -> int:
    """Return the largest step limit among the methods of `task`, or 0 if it does not optimise."""
    match task:
        case CompareTask():
            return max(settings.steps for settings in task.runs)
        case GhostTask():
            return task.settings.steps
    return 0
