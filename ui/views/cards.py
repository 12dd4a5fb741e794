"""View models for the comparison cards, derived from results and follow-up jobs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bcr_core.evaluation.score_descriptions import SCORE_DESCRIPTIONS
from bcr_core.evaluation.verdict import ELSEWHERE, HIDDEN, NOT_SEEN, PARTLY, VISIBLE
from bcr_core.events import Cell
from bcr_core.images.regions import Target
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import Settings
from bcr_core.models.detectors.names import TEXT
from bcr_core.pipelines.actions import COVER_METHOD
from bcr_core.pipelines.result import DETECTOR_JUDGES, TargetResult
from bcr_core.text.inflection import pluralize

from ..queue.jobs import JobRecord, JobState, is_jpeg_copy
from ..queue.tasks import Card, CompareTask, RejudgeTask, ScoreOutput, ScoreTask
from . import captions
from .curves import Plot, build_loss_plot
from .evidence import AnswerPair, list_answer_pairs
from .status import JobProgress, get_job_progress

DISPLAY_ORDER = ("vip", "prm", "bcr", "bcr-plus", COVER_METHOD)  # the others follow
DISPLAYED_METRICS = ("C", "GP", "GH", "GH_head", "SD", "SSIM", "LPIPS")
DESCRIPTIONS = {
    "vip": "Turns the model’s attention away. It changes the whole photo.",
    "prm": "Scrambles what the model reads from the region. It changes the whole photo.",
    "bcr": "The paper’s method: makes the region read like its background.",
    "bcr-plus": "Ours: steers the region towards a copy with the thing painted out.",
    "mask": "Fills the region with one colour. People cannot see it either.",
    "blur": "Blurs the region. People cannot see it well either.",
    "inpaint": "Paints the region out with its surroundings.",
    COVER_METHOD: "Replaces the marked pixels. Detectors then check the saved file.",
    "none": "No change, for comparison.",
}


@dataclass(frozen=True)
class CardView:
    """One method's entry in the comparison: its card, its jobs' progress, or both."""

    method: str
    card: Card | None
    changes: list[str]  # settings that differ between the form and the card's task
    progress: list[JobProgress]  # of its pending and failed jobs
    jpeg: Card | None = None
    scores: dict[str, Any] | None = None

    @property
    def description(self) -> str:
        """A one-line description of the method."""
        return DESCRIPTIONS.get(self.method, "")

    @property
    def required_card(self) -> Card:
        """`card`, asserted not to be None."""
        assert self.card
        return self.card

    @property
    def uses_model(self) -> bool:
        """Whether a vision-language model judged the file, which is not so if every target is covered."""
        return self.method != COVER_METHOD

    @property
    def target_names(self) -> tuple[str, ...]:
        """The names of the result's targets."""
        return tuple(target.object for target in self.required_card.result.targets)

    @property
    def before_caption(self) -> list[captions.CaptionSpan]:
        """The highlighted caption of the original image."""
        return captions.highlight_mentions(self.required_card.result.before.caption, self.target_names)

    @property
    def after_caption(self) -> list[captions.CaptionSpan]:
        """The highlighted caption of the output image."""
        result = self.required_card.result
        return captions.highlight_mentions(result.after.caption, self.target_names, tuple(result.invented))

    @property
    def answer_pairs(self) -> list[AnswerPair]:
        """The prompts and answers that decided the verdict, the most decisive first."""
        return list_answer_pairs(self.required_card.result)

    @property
    def lost_objects(self) -> list[str]:
        """The non-target objects that only the original's caption mentions."""
        result = self.required_card.result
        return captions.list_lost_objects(result.before.caption, result.after.caption, self.target_names)

    @property
    def headline(self) -> str:
        """A one-line verdict that names only the targets whose verdict equals the file's."""
        result = self.required_card.result
        targets = [target for target in result.targets if target.verdict == result.verdict]
        if result.verdict == HIDDEN and not self.uses_model:
            return f"Covered: {' and '.join(map(_format_instances, targets))}"
        if result.verdict == NOT_SEEN and all(target.is_inferred for target in targets):
            return f"The rest of the photo gives {format_names((target.object for target in targets), 'and')} away"
        names = [target.object for target in targets if result.verdict != HIDDEN or target.action == "perturb"]
        alternatives = format_names(names, "or")
        seeing_judges = {cell.judge for cell in result.grid if cell.verdict != NOT_SEEN} - set(DETECTOR_JUDGES)
        has_multiple_judges = len(seeing_judges) > 1
        hidden_prefix = "The models no longer see" if has_multiple_judges else "The model no longer sees"
        visible_prefix = "The models still see" if has_multiple_judges else "The model still sees"
        return {
            HIDDEN: f"{hidden_prefix} {alternatives}",
            PARTLY: f"Signs of {format_names(names, 'and')} remain",
            VISIBLE: f"{visible_prefix} {format_names(names, 'and')}",
            ELSEWHERE: f"There is another {' and another '.join(names)} outside your marks",
            NOT_SEEN: f"No judge saw {alternatives} to begin with",
        }[result.verdict]

    @property
    def slider_position(self) -> float:
        """The slider's initial x coordinate in pixels: the centre of the largest box."""
        box = max(self.required_card.result.boxes, key=lambda region_box: region_box.area)
        return (box[0] + box[2]) / 2

    @property
    def full_steps(self) -> int:
        """The step count that the user typed, or else the method's default."""
        card = self.required_card
        return METHODS[self.method].steps if card.submitted_task.shortened else card.settings.steps

    @property
    def is_shortened(self) -> bool:
        """Whether the run took fewer than `full_steps`. BCR+ is excluded, because it stops early on success."""
        return self.method != "bcr-plus" and 0 < self.required_card.result.steps < self.full_steps

    @property
    def can_run_longer(self) -> bool:
        """Whether the run took fewer steps than requested, so that a rerun would take more."""
        return self.is_shortened and self.required_card.result.steps < self.required_card.settings.steps

    @property
    def can_cover(self) -> bool:
        """Whether any target is neither hidden nor covered."""
        targets = self.required_card.result.targets
        return any(target.verdict != HIDDEN and not target.covered for target in targets)

    @property
    def judges_missing_from_jpeg(self) -> list[str]:
        """The judges that were added to the card after its JPEG copy was evaluated."""
        return [
            judge.id for judge in self.required_card.task.judges if self.jpeg and judge not in self.jpeg.task.judges
        ]

    @property
    def loss_plot(self) -> Plot | None:
        """The plot of the run's loss terms."""
        return build_loss_plot(self.required_card.curve)

    @property
    def metrics(self) -> list[tuple[str, str, float | None]]:
        """(name, description, score) for each of the paper's metrics that has been computed."""
        scores = self.scores or {}
        return [(name, SCORE_DESCRIPTIONS[name], scores[name]) for name in DISPLAYED_METRICS if name in scores]


def build_card_views(
    cards: dict[str, Card],
    jobs: Sequence[JobRecord],
    get_changes: Callable[[Card], list[str]],
    count_jobs_ahead: Callable[[JobRecord], int],
) -> list[CardView]:
    """Return a view for each method that has a card or a pending job, in `DISPLAY_ORDER`."""
    pending_methods = [method for job in jobs if job.is_pending for method in job.unfinished_methods]
    views = []
    for method in sorted({*cards, *pending_methods}, key=[*DISPLAY_ORDER, *METHODS].index):
        card = cards.get(method)
        follow_up_jobs = [job for job in jobs if card and job.card and job.card.is_version_of(card)]
        progress = [
            _get_method_progress(job, method, count_jobs_ahead)
            for job in jobs
            if job.is_pending and _is_job_for_method(job, method)
        ]
        progress += [
            get_job_progress(job, count_jobs_ahead)
            for job in _get_latest_follow_ups(follow_up_jobs)
            if job.state == JobState.FAILED
        ]
        jpeg_cards = [
            jpeg_card
            for job in follow_up_jobs
            if is_jpeg_copy(job)
            for jpeg_card in job.get_outputs(Card)
            if jpeg_card.path.exists()
        ]
        jpeg_cards = [jpeg_card for jpeg_card in jpeg_cards if card and jpeg_card.source_digest == card.digest]
        scores = [
            output.values
            for job in follow_up_jobs
            for output in job.get_outputs(ScoreOutput)
            if card and output.digest == card.digest
        ]
        changes = get_changes(card) if card else []
        views.append(CardView(method, card, changes, progress, _get_last(jpeg_cards), _get_last(scores)))
    return views


def diff_tasks(source_task: CompareTask, followed_up_task: CompareTask, current_task: CompareTask) -> list[str]:
    """Return the display names of the settings that differ between two single-method tasks.

    `followed_up_task` is `source_task` with the judges and covering of its follow-ups, which are optional.
    """
    old_settings = source_task.runs[0]
    new_settings = current_task.runs[0]
    if target_changes := _diff_targets(source_task.targets, current_task.targets):
        return target_changes
    if old_settings.method == COVER_METHOD:
        return []
    is_optimising = bool(METHODS[old_settings.method].steps)
    has_same_overrides = _get_overrides(old_settings) == _get_overrides(new_settings)
    differences = {
        "model": source_task.model != current_task.model,
        "reach": old_settings.reach != new_settings.reach,
        "ε": is_optimising and old_settings.eps != new_settings.eps,
        "steps": old_settings.steps != new_settings.steps,
        "seed": is_optimising and old_settings.seed != new_settings.seed,
        "layers or weights": source_task.model == current_task.model and not has_same_overrides,
        "area to change": old_settings.whole_image != new_settings.whole_image,
        "questions": source_task.prompts != current_task.prompts,
        "judges": not set(source_task.judges) <= set(current_task.judges) <= set(followed_up_task.judges),
        "covering": current_task.cover not in (source_task.cover, followed_up_task.cover),
    }
    return [name for name, has_changed in differences.items() if has_changed]


def _diff_targets(old_targets: Sequence[Target], new_targets: Sequence[Target]) -> list[str]:
    """Return the display name of the first difference between the targets; empty if they are equal."""
    if tuple(old_targets) == tuple(new_targets):
        return []
    for name, attribute in (("marks", "regions"), ("names", "name")):
        if {(target.regions, getattr(target, attribute)) for target in old_targets} != {
            (target.regions, getattr(target, attribute)) for target in new_targets
        }:
            return [name]
    return ["actions"]


def format_names(names: Iterable[str], conjunction: str) -> str:
    """Join unique `names` with articles and `conjunction`, as in "the cat or the dog"."""
    return f" {conjunction} ".join(f"the {name}" for name in dict.fromkeys(names))


def pivot_grid(cells: Sequence[Cell]) -> tuple[list[str], dict[str, dict[str, Cell]]]:
    """Return the transform names in order, and the mapping judge -> transform -> cell."""
    rows: dict[str, dict[str, Cell]] = {}
    for cell in cells:
        rows.setdefault(cell.judge, {})[cell.sharing] = cell
    return list(dict.fromkeys(cell.sharing for cell in cells)), rows


def _format_instances(target: TargetResult) -> str:
    """Return "the face" for one region and "3 faces" for three."""
    is_countable = len(target.boxes) > 1 and target.object != TEXT
    return f"{len(target.boxes)} {pluralize(target.object)}" if is_countable else f"the {target.object}"


def _get_overrides(settings: Settings) -> tuple[Any, dict[str, float]]:
    """Return the config values that the form can set: (layers, loss weights). The others depend on the reach."""
    return getattr(settings.config, "layers", None), settings.config.weights


def _is_job_for_method(job: JobRecord, method: str) -> bool:
    return job.card.method == method if job.card else method in job.unfinished_methods


def _get_method_progress(job: JobRecord, method: str, count_jobs_ahead: Callable[[JobRecord], int]) -> JobProgress:
    if job.state == JobState.RUNNING and method in job.unfinished_methods[1:]:
        return JobProgress(JobState.QUEUED, "Waiting its turn")
    progress = get_job_progress(job, count_jobs_ahead)
    return replace(progress, detail=_describe_follow_up(job)) if job.card and job.state == JobState.QUEUED else progress


def _describe_follow_up(job: JobRecord) -> str:
    """Return the display label of a follow-up job's type."""
    if isinstance(job.task, ScoreTask):
        return "The paper’s metrics."
    if is_jpeg_copy(job):
        return "A JPEG."
    if isinstance(job.task, RejudgeTask):
        return "Covering." if job.task.cover else "Another judge."
    return "All its steps."


def _get_latest_follow_ups(jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Return the latest job of each follow-up type, so that a retry hides the earlier failure."""
    return list({_describe_follow_up(job): job for job in jobs}.values())


def _get_last(items: list[Any]) -> Any:
    return items[-1] if items else None
