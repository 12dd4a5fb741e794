"""HTML rendering of the Conceal tab's panels."""

from typing import Any

from bcr_core.attack.settings import eps_to_levels
from bcr_core.errors import InputError
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import CellJudged
from bcr_core.methods.settings import parse_eps
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.models.model_cache import get_adapter_class
from bcr_core.pipelines.actions import COVER_METHOD

from ..queue.tasks import AskOutput, AskTask, CompareTask, SegmentTask
from . import captions
from .cards import CardView, format_names, pivot_grid
from .conceal_view import ConcealView
from .curves import build_confidence_plot, build_loss_plot
from .downloads import format_download_note
from .forms import normalize_box
from .rendering import format_range, render_template
from .searches import list_search_results
from .status import get_job_progress


class ConcealPanels:
    """Renders a `ConcealView`."""

    def __init__(self, view: ConcealView) -> None:
        self.view = view
        self.snapshot = view.snapshot
        self.image = view.image
        self.hosting = view.hosting
        self.primary_view = view.primary_view

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `Tab.build_view`."""
        validation_error = self.view.get_validation_error(self.image)
        spec = self.hosting.models.get(self.view.form.model, self.hosting.default_model)
        is_batch = len(self.snapshot.uploaded_images) > 1
        rows = self.view.build_batch_rows() if is_batch else []
        return {
            "ready": not validation_error,
            "image": {
                "targets": [
                    target.model_dump(exclude_none=True) for target in self.view.get_initial_targets(self.image)
                ],
                "visible_box": normalize_box(get_adapter_class(spec).get_visible_box(self.image.size), self.image.size),
            },
            "masks": self._get_mask_states(),
            "searches": list_search_results(self.snapshot),
            "upload_ids": [image.id for image in self.snapshot.uploaded_images],
            "panels": {
                "hint": render_template(
                    "hint", validation_error=validation_error, note="" if validation_error else self._format_note(spec)
                ),
                "eps": self._format_eps_conversion(),
                "layer_numbers": self._format_layer_numbers(),
                "layers": render_template("layers", presets=spec.presets),
                "run_all": render_template("run_all", count=len(self.snapshot.uploaded_images)),
                "find_all": render_template("find_all", count=len(self.snapshot.uploaded_images)),
                "summary": render_template(
                    "summary", view=self._get_summary_view(), extract_excerpt=captions.extract_excerpt
                ),
                "curves": self._render_curves(),
                "batch": render_template("batch", rows=rows, selected=self.image),
                "answer": self._render_answer(),
                "cards": self._render_cards(),
                "answers": self._render_replies(),
            },
        }

    def _format_note(self, spec: ModelSpec) -> str:
        if not self.view.build_task(self.image).perturbed_targets:
            return "Every target is covered, so no model runs."
        notes = []
        if tuple(get_adapter_class(spec).get_visible_box(self.image.size)) != (0, 0, *self.image.size):
            notes.append("This model never sees the shaded margin.")
        if not self.hosting.hosted:
            notes.append(format_download_note(spec, self.view.form.reach))
        return " ".join(notes).strip()

    def _format_eps_conversion(self) -> str:
        try:
            eps = parse_eps(str(self.view.form.eps))
        except InputError:
            return ""
        return f"= {eps:.2g}" if "/" in str(self.view.form.eps) else f"= {eps_to_levels(eps)}/255"

    def _format_layer_numbers(self) -> str:
        try:
            return format_range(self.view.form.build_settings(self.hosting, "bcr").config.model_dump()["layers"])
        except InputError:
            return ""

    def _get_summary_view(self) -> CardView | None:
        """Return the primary view, or None while a running job has not produced it."""
        job = self.view.running_job
        if self.primary_view and job and self.primary_view.card not in job.outputs:
            return None
        return self.primary_view

    def _get_mask_states(self) -> dict[str, dict[str, Any]]:
        """Return mask ID -> {"box": ...} if complete, {"error": ...} if failed, or {} if pending."""
        masks = self.view.get_masks(self.image)
        states: dict[str, dict[str, Any]] = {
            mask_id: {"box": normalize_box(mask.box, self.image.size)} for mask_id, mask in masks.items()
        }
        for job in self.snapshot.image_jobs:
            if isinstance(job.task, SegmentTask) and job.task.id not in masks:
                states[job.task.id] = {} if job.is_pending else {"error": job.error or "Segmentation was stopped."}
        return states

    def _render_curves(self) -> str:
        """Render the plots of the running method, or else of the primary card.

        While a method that reports no P(yes) runs, the confidence plot stays that of the card in the summary.
        """
        job = self.view.running_job
        summary_view = self._get_summary_view()
        card = summary_view.required_card if summary_view else None
        if job and isinstance(job.task, CompareTask):
            method = (job.unfinished_methods or job.task.methods)[0]
            confidence = build_confidence_plot(method, job.steps, next(iter(job.get_outputs(JudgeOutput)), None))
            names = [target.name or "marked region" for target in job.task.perturbed_targets]
            loss = build_loss_plot(job.steps)
            card = card if confidence.is_sparse else None
        elif card:
            method = card.method
            loss = None if card.stored else build_loss_plot(card.curve)
        else:
            return ""
        if method == COVER_METHOD:
            return ""
        if card:
            confidence = build_confidence_plot(card.method, card.curve, card.result.before, card.result.after)
            names = [target.object for target in card.result.targets if target.action == "perturb"]
        return render_template(
            "curves",
            confidence=confidence,
            is_final=bool(card),
            object_phrase=format_names(names, "or"),
            loss=loss,
            method=method,
        )

    def _render_answer(self) -> str:
        if not self.primary_view:
            return ""
        card = self.primary_view.required_card
        judge_ids = {cell.judge for cell in card.result.grid}
        unused_judges = [
            spec
            for spec in self.hosting.models.values()
            if spec.id not in judge_ids and not hardware.check_memory(spec)
        ]
        judge_repos = {spec.repo for spec in self.hosting.models.values() if spec.id in judge_ids}
        unused_judges.sort(key=lambda spec: spec.repo in judge_repos)  # list models with different weights first
        return render_template(
            "answer",
            view=self.primary_view,
            image=self.image,
            title=self.snapshot.get_image_title(self.image) if len(self.snapshot.uploaded_images) > 1 else "",
            highlight_mentions=captions.highlight_mentions,
            grid=pivot_grid(card.result.grid),
            judges=unused_judges,
            is_model_offered=self.primary_view.uses_model and card.task.model.id in self.hosting.models,
        )

    def _render_cards(self) -> str:
        if not self.view.card_views:
            return ""
        job = self.view.running_job
        clean = None
        if self.primary_view and self.primary_view.uses_model:
            result = self.primary_view.required_card.result
            clean = {"output": result.before, "model": result.model, "caption": self.primary_view.before_caption}
        elif job and isinstance(job.task, CompareTask) and job.get_outputs(JudgeOutput):
            (output,) = job.get_outputs(JudgeOutput)
            names = tuple(target.name for target in job.task.targets if target.name)
            clean = {
                "output": output,
                "model": job.task.model.id,
                "caption": captions.highlight_mentions(output.caption, names),
            }
        return render_template(
            "cards",
            card_views=self.view.card_views,
            primary_view=self.primary_view,
            clean=clean,
            image=self.image,
            hosting=self.hosting,
            judged_cells=[event.cell for event in job.events if isinstance(event, CellJudged)] if job else [],
            normalize_box=normalize_box,
        )

    def _render_replies(self) -> str:
        """Render the answers to the latest question, excluding those about replaced files."""
        job = next((job for job in reversed(self.snapshot.image_jobs) if isinstance(job.task, AskTask)), None)
        if not job or not isinstance(job.task, AskTask):
            return ""
        digests = {card.method: card.digest for card in self.view.get_cards(self.image).values()}
        current_methods = [None, *(card.method for card in job.task.cards if card.digest == digests.get(card.method))]
        replies = [reply for reply in job.get_outputs(AskOutput) if reply.method in current_methods]
        return render_template(
            "answers",
            job=job,
            replies=replies,
            progress=get_job_progress(job, self.view.count_jobs_ahead),
            add_ellipsis=captions.add_ellipsis,
        )
