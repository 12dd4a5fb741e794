"""The read-only view model of the Conceal tab."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from bcr_core.errors import InputError
from bcr_core.images.regions import Mask
from bcr_core.methods.registry import DEFAULT_METHOD
from bcr_core.pipelines.actions import COVER_METHOD

from ..app_state import IMAGE_EXPIRED_MESSAGE
from ..hosting.settings import HostingSettings
from ..queue.jobs import JobRecord, JobState, get_latest_cards
from ..queue.tasks import Card, CompareTask, SegmentTask, SourceImage
from .cards import CardView, build_card_views, diff_tasks
from .forms import ConcealForm, normalize_box, parse_drawn_targets, sort_by_run_order
from .messages import DrawnRegion, DrawnTarget, TabSnapshot
from .searches import get_found_masks
from .status import JobProgress, get_job_progress
from .stored_examples import StoredExample


@dataclass(frozen=True)
class BatchRowView:
    """One uploaded image's status in the batch."""

    image: SourceImage
    method: str
    card: Card | None
    outdated: bool
    progress: JobProgress | None  # of a pending, failed or stopped job
    validation_error: str  # empty if the image can be submitted


class ConcealView:
    """Derives tasks, cards and batch rows from a `TabSnapshot`."""

    def __init__(
        self,
        snapshot: TabSnapshot,
        hosting: HostingSettings,
        examples: Mapping[str, StoredExample],
        count_jobs_ahead: Callable[[JobRecord], int],
    ) -> None:
        self.snapshot = snapshot
        self.image = snapshot.image
        self.hosting = hosting
        self.examples = examples
        self.count_jobs_ahead = count_jobs_ahead
        self.form = ConcealForm.model_validate(snapshot.message.form)

    # Form state.

    def get_initial_targets(self, image: SourceImage) -> list[DrawnTarget]:
        """Return the editor's initial targets: the example's target, or one empty target."""
        if image.id not in self.examples:
            return [DrawnTarget()]
        target = self.examples[image.id].target
        regions = [
            DrawnRegion.model_validate({"box": normalize_box(box, image.size), "found_as": target.name})
            for box in target.boxes
        ]
        return [DrawnTarget(name=target.name or "", regions=regions)]

    def get_masks(self, image: SourceImage) -> dict[str, Mask]:
        """Return mask ID -> mask for the completed masks of `image`."""
        masks = {}
        for job in self.snapshot.jobs:
            if job.image == image and isinstance(job.task, SegmentTask) and job.get_outputs(Mask):
                masks[job.task.id] = job.get_outputs(Mask)[0]
            elif job.image == image:
                masks |= get_found_masks(job)
        return masks

    def build_task(self, image: SourceImage) -> CompareTask:
        """Return the task for `image` and the current form; raise `InputError` if it is invalid or `image` expired."""
        if image.is_expired:
            raise InputError(IMAGE_EXPIRED_MESSAGE)
        for search in self.snapshot.message.searches.values():
            if image.id in search.image_ids:
                raise InputError(f"The search for “{search.name}” is still running.")
        return self._parse_task(image, self.form)

    def _parse_task(self, image: SourceImage, form: ConcealForm) -> CompareTask:
        drawn_targets = self.snapshot.message.targets.get(image.id) or self.get_initial_targets(image)
        targets = parse_drawn_targets(drawn_targets, self.get_masks(image), image.size)
        return form.build_task(self.hosting, targets, image.size)

    def get_validation_error(self, image: SourceImage) -> str:
        """Return the error message that prevents submitting `image`; empty if its task is valid."""
        try:
            self.hosting.validate_task(self.build_task(image))
        except InputError as error:
            return str(error)
        return ""

    def _get_batch_method(self, image: SourceImage) -> str:
        """Return the method of Run all for `image`: covering if nothing is perturbed, else the first selected one."""
        drawn_targets = self.snapshot.message.targets.get(image.id, [])
        if {target.action for target in drawn_targets if target.regions} == {"cover"}:
            return COVER_METHOD
        return sort_by_run_order(self.form.methods or [DEFAULT_METHOD])[0]

    # Results.

    def get_cards(self, image: SourceImage) -> dict[str, Card]:
        """Return method -> card for `image`. The client's cards override an example's stored cards."""
        stored_cards = self.examples[image.id].cards if image.id in self.examples else {}
        return {**stored_cards, **get_latest_cards(self.snapshot.jobs, image)}

    def list_changes(self, image: SourceImage, card: Card) -> list[str]:
        """Return the names of the settings that differ between the current form and `card.task`."""
        source_task = card.submitted_task
        methods = [DEFAULT_METHOD if card.method == COVER_METHOD else card.method]
        try:
            current_task = self._parse_task(image, self.form.model_copy(update={"methods": methods}))
            if card.origin == 0:  # an example counts as made with this server's defaults, or at its own reach
                reach = self.form.reach if self.form.reach == card.settings.reach else ConcealForm().reach
                defaults = ConcealForm(methods=[card.method], reach=reach)
                source_task = defaults.build_task(self.hosting, source_task.targets, image.size)
        except InputError:
            return ["marks or settings"]
        return diff_tasks(source_task, card.task, current_task)

    @cached_property
    def card_views(self) -> list[CardView]:
        """The card views of the selected image."""
        jobs = self.snapshot.image_jobs
        return build_card_views(
            self.get_cards(self.image), jobs, lambda card: self.list_changes(self.image, card), self.count_jobs_ahead
        )

    @cached_property
    def primary_view(self) -> CardView | None:
        """The view displayed in the answer panel: the selected method, or else the first card of the latest run."""
        finished_views = {view.method: view for view in self.card_views if view.card}
        if self.snapshot.message.selected_method in finished_views:
            return finished_views[self.snapshot.message.selected_method]
        ordered_views = [finished_views[method] for method in sort_by_run_order(list(finished_views))]
        return max(ordered_views, key=lambda view: view.required_card.origin, default=None)

    @cached_property
    def running_job(self) -> JobRecord | None:
        """The first pending comparison job of the selected image."""
        return next(
            (job for job in self.snapshot.image_jobs if job.is_pending and isinstance(job.task, CompareTask)), None
        )

    def build_batch_rows(self) -> list[BatchRowView]:
        """Return a row for each uploaded image."""
        rows = []
        for image in self.snapshot.uploaded_images:
            method = self._get_batch_method(image)
            card = self.get_cards(image).get(method)
            jobs = [job for job in self.snapshot.jobs if job.image == image and isinstance(job.task, CompareTask)]
            is_unfinished = jobs and method in jobs[-1].unfinished_methods
            progress = get_job_progress(jobs[-1], self.count_jobs_ahead) if is_unfinished else None
            if progress and progress.state == JobState.STOPPED:
                progress = replace(progress, detail="")
            outdated = bool(card and self.list_changes(image, card))
            rows.append(BatchRowView(image, method, card, outdated, progress, self.get_validation_error(image)))
        return rows
