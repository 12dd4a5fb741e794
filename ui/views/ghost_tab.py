"""The GHOST tab's action handlers and panels."""

from functools import cache
from typing import Any

from bcr_core.errors import EXPECTED_ERRORS, InputError, format_error
from bcr_core.methods.ghost.dataset import COCO_SAMPLE
from bcr_core.methods.ghost.mapper import load_mapper
from bcr_core.methods.ghost.settings import CLASSES, DESCRIPTIONS, LABELS, PUBLISHED, find_mapper, get_mapper_path
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.models.loading.hardware import has_large_gpu
from bcr_core.text.names import add_article

from ..app_state import IMAGE_EXPIRED_MESSAGE, AppState
from ..queue.jobs import JobRecord
from ..queue.tasks import FitMapperTask, GhostCard, GhostTask, SourceImage, will_fit_mapper
from .curves import build_confidence_plot, build_loss_plot
from .downloads import format_ghost_download_note
from .forms import GhostForm
from .ghost_view import get_latest_view
from .messages import TabSnapshot
from .rendering import render_template
from .tab import Tab


class GhostTab(Tab):
    """Handles GHOST jobs and mapper fitting."""

    name = "ghost"
    script = "new Tab(element, { server, trigger, upload }).initialize();"

    def __init__(self, app_state: AppState, examples: list[SourceImage]) -> None:
        super().__init__(app_state, examples)
        self.actions["fit"] = self.fit_mapper

    def get_template_values(self) -> dict[str, Any]:
        return {"methods": LABELS, "classes": CLASSES, "sample": COCO_SAMPLE}

    def start_job(self, snapshot: TabSnapshot) -> None:
        """Enqueue a `GhostTask` for the selected image."""
        image = snapshot.get_image(snapshot.message.image_id)
        self.app_state.submit_task(snapshot.client_id, self.name, image, self._build_task(snapshot))

    def fit_mapper(self, snapshot: TabSnapshot) -> None:
        """Enqueue a mapper fit for the selected model. On completion it overwrites any existing mapper."""
        form = GhostForm.model_validate(snapshot.message.form)
        task = FitMapperTask(form.get_model(self.hosting), form.source.strip())
        self.app_state.submit_task(snapshot.client_id, self.name, snapshot.image, task)

    def build_view(self, snapshot: TabSnapshot) -> dict[str, Any]:
        form = GhostForm.model_validate(snapshot.message.form)
        spec = self.hosting.models.get(form.model, self.hosting.default_model)
        method = self._get_method(form, spec)
        ghost_error = self._get_ghost_error(spec)
        current_task = None
        validation_error = ""
        try:
            current_task = self._build_task(snapshot)
            self.hosting.validate_task(current_task)
        except InputError as error:
            validation_error = str(error)
        jobs = [job for job in snapshot.image_jobs if isinstance(job.task, GhostTask)]
        result_view = get_latest_view(jobs, current_task)
        fit_jobs = [
            job
            for job in snapshot.jobs
            if isinstance(job.task, FitMapperTask) and job.task.model == spec and job.outputs
        ]
        return {
            "ready": not validation_error,
            "panels": {
                "image": render_template("ghost_image", image=snapshot.image),
                "hint": render_template(
                    "hint", validation_error=validation_error, note=format_ghost_download_note(spec, method)
                ),
                "method": render_template(
                    "ghost_method",
                    method=method,
                    description=DESCRIPTIONS.get(method, ""),
                    ghost_error=ghost_error,
                    will_fit=bool(current_task and will_fit_mapper(current_task)),
                    has_gpu=has_large_gpu(),
                ),
                "fit": render_template(
                    "ghost_fit",
                    has_mapper=get_mapper_path(spec).is_file(),
                    download_note=format_ghost_download_note(spec, "ghost"),
                    scores=fit_jobs[-1].get_outputs(str) if fit_jobs else [],
                ),
                "curves": _render_curves(jobs[-1]) if jobs else "",
                "summary": render_template(
                    "ghost_summary", view=None if any(job.is_pending for job in jobs) else result_view
                ),
                "cards": render_template("ghost_cards", view=result_view, image=snapshot.image),
            },
        }

    def _get_method(self, form: GhostForm, spec: ModelSpec) -> str:
        """Return the selected method. The default is "ghost" where it can run at a usable speed, and else "cue"."""
        if form.method.strip():
            return form.method.strip().lower()
        if self._get_ghost_error(spec):
            return "cue"
        return "ghost" if has_large_gpu() or find_mapper(spec) != PUBLISHED else "cue"

    def _get_ghost_error(self, spec: ModelSpec) -> str:
        """Return why GHOST cannot run on `spec`; empty if it has a mapper, or if its first run fits one."""
        try:
            source = find_mapper(spec)
        except InputError as error:
            return str(error)
        if not source and self.hosting.hosted:
            return f"GHOST needs a mapper for {spec.id}; this page’s owner has not supplied one."
        if not source:
            return "" if has_large_gpu() else f"GHOST needs a mapper for {spec.id}; fit one under GHOST’s own settings."
        if source in (PUBLISHED, str(get_mapper_path(spec))) or source.endswith(".pt"):  # a .pt file names no victim
            return ""
        return _get_mapper_error(source, spec.id)

    def _build_task(self, snapshot: TabSnapshot) -> GhostTask:
        form = GhostForm.model_validate(snapshot.message.form)
        spec = form.get_model(self.hosting)
        form.method = self._get_method(form, spec)
        if snapshot.image.is_expired:
            raise InputError(IMAGE_EXPIRED_MESSAGE)
        if form.method == "ghost" and (ghost_error := self._get_ghost_error(spec)):
            raise InputError(ghost_error)
        if not form.name.strip():
            raise InputError("The object name is empty; name something that is not in the photo.")
        return form.build_task(self.hosting)


@cache  # called on every poll
def _get_mapper_error(source: str, model_id: str) -> str:
    """Return why the mapper `source` from BCR_MAPPER is unusable for `model_id`; empty if it is usable."""
    try:
        victim = load_mapper(source).victim
    except EXPECTED_ERRORS as error:
        return format_error(error)
    return "" if victim == model_id else f"GHOST needs a mapper for {model_id}; BCR_MAPPER was fitted for {victim}."


def _render_curves(job: JobRecord) -> str:
    assert isinstance(job.task, GhostTask)
    method = job.task.settings.method
    result = next((card.result for card in job.get_outputs(GhostCard) if card.path), None)
    judge_outputs = (result.before, result.after) if result else ()
    return render_template(
        "curves",
        confidence=build_confidence_plot(method, job.steps, *judge_outputs),
        is_final=bool(result),
        object_phrase=add_article(job.task.name),
        loss=build_loss_plot(job.steps),
        method=method,
    )
