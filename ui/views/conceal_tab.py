"""The Conceal tab's action handlers."""

import zipfile
from dataclasses import replace
from typing import Any

from bcr_core import files
from bcr_core.errors import InputError
from bcr_core.evaluation.verdict import HIDDEN
from bcr_core.images.masks import read_mask
from bcr_core.methods.registry import METHODS
from bcr_core.models.detectors.names import DETECTORS
from bcr_core.models.loading import hardware
from bcr_core.models.loading.hub import is_cached
from bcr_core.text.prompts import parse_prompt

from ..app_state import AppState
from ..gradio_bridge import get_file_url
from ..hosting.storage import sanitize_stem
from ..queue.runners import is_small_model
from ..queue.tasks import AskTask, Card, FindTask, PrecomputeTask, RejudgeTask, ScoreTask, SegmentTask, TaskSpec
from .conceal_panels import ConcealPanels
from .conceal_view import ConcealView
from .forms import ConcealForm, sort_by_run_order
from .messages import NOT_FOUND_MESSAGE, TabSnapshot
from .previews import render_difference_jpeg, render_mask_png, to_data_url
from .stored_examples import StoredExample
from .tab import Tab


class ConcealTab(Tab):
    """Handles target selection, comparisons, batches and follow-up jobs on cards."""

    name = "conceal"
    script_files = ("editor.js", "history.js", "search.js", "conceal.js")
    script = "new ConcealTab(element, { server, trigger, upload }).initialize(); restoreSelectedTab();"

    def __init__(self, app_state: AppState, examples: list[StoredExample]) -> None:
        super().__init__(app_state, [example.image for example in examples])
        self.stored_examples = {example.image.id: example for example in examples}
        self.actions |= {
            "run_all": self.run_batch,
            "archive": self.create_archive,
            "segment": self.segment_object,
            "parse_search": self.parse_search,
            "find": self.find_instances,
            "add_mask": self.add_mask,
            "precompute": self.precompute_encoding,
            "ask": self.ask_question,
            **dict.fromkeys(("all_steps", "jpeg", "cover", "add_judge", "score"), self.start_follow_up),
        }

    def get_template_values(self) -> dict[str, Any]:
        methods = [method for method in sort_by_run_order(list(METHODS)) if method != "none"]
        methods.sort(key=lambda method: not METHODS[method].steps)
        return {"methods": methods, "defaults": ConcealForm(), "detectors": list(DETECTORS)}

    def build_view(self, snapshot: TabSnapshot) -> dict[str, Any]:
        return ConcealPanels(self._create_view(snapshot)).to_dict()

    def _create_view(self, snapshot: TabSnapshot) -> ConcealView:
        return ConcealView(snapshot, self.hosting, self.stored_examples, self.app_state.job_queue.count_jobs_ahead)

    # Actions that start jobs.

    def start_job(self, snapshot: TabSnapshot) -> None:
        """Enqueue a comparison of the selected image."""
        image = snapshot.get_image(snapshot.message.image_id)
        self.app_state.submit_task(snapshot.client_id, self.name, image, self._create_view(snapshot).build_task(image))

    def run_batch(self, snapshot: TabSnapshot) -> None:
        """Enqueue the batch method for each valid image that has no up-to-date card and no equivalent pending job."""
        view = self._create_view(snapshot)
        rows = view.build_batch_rows()
        if all(row.validation_error for row in rows):
            raise InputError(rows[0].validation_error if rows else "No photos have been uploaded; add at least one.")
        for row in rows:
            if row.validation_error or (row.card and not row.outdated):
                continue
            task = view.build_task(row.image).select_method(row.method)
            pending_jobs = [job for job in snapshot.jobs if job.is_pending and job.image == row.image]
            if not any(job.will_produce(task) for job in pending_jobs):
                self.app_state.submit_task(
                    snapshot.client_id, self.name, row.image, replace(task, shortened=False), is_batch=True
                )

    def start_follow_up(self, snapshot: TabSnapshot) -> None:
        """Enqueue the follow-up job `message.action` for the card `message.item`."""
        message = snapshot.message
        card = self._get_card(snapshot, message.item)
        if not card.task.perturbed_targets:
            raise InputError("No model took part in this result, so it has no follow-up actions.")
        task: TaskSpec
        match message.action:
            case "all_steps":
                task = replace(card.task, shortened=False)
            case "jpeg":
                task = RejudgeTask(card, format="JPEG")
            case "cover":
                task = RejudgeTask(card, cover=True)
            case "add_judge":
                task = RejudgeTask(card, more_judges=(self.hosting.get_model(message.text),))
            case _:
                task = ScoreTask(card)
        self.app_state.submit_task(snapshot.client_id, self.name, snapshot.image, task, card)

    def ask_question(self, snapshot: TabSnapshot) -> None:
        """Enqueue the prompt `message.text` for the source image and each card's file."""
        view = self._create_view(snapshot)
        cards = tuple(card_view.card for card_view in view.card_views if card_view.card)
        task = AskTask(view.form.get_model(self.hosting), parse_prompt(snapshot.message.text), cards)
        self.app_state.submit_task(snapshot.client_id, self.name, snapshot.image, task)

    def segment_object(self, snapshot: TabSnapshot) -> None:
        """Enqueue segmentation of the object at `message.point`."""
        image = snapshot.get_image(snapshot.message.image_id)
        pairs = zip(snapshot.message.point, image.size, strict=True)
        x, y = (min(max(int(fraction * side), 0), side - 1) for fraction, side in pairs)
        self.app_state.submit_task(snapshot.client_id, self.name, image, SegmentTask(snapshot.message.item, (x, y)))

    def find_instances(self, snapshot: TabSnapshot) -> None:
        """Enqueue a `FindTask` for each image of the search `message.item`."""
        message = snapshot.message
        if message.item not in message.searches:
            raise InputError(NOT_FOUND_MESSAGE)
        search = message.searches[message.item]
        form = self._create_view(snapshot).form
        task = FindTask(message.item, form.parse_search(search.name), search.action, form.get_detector())
        for image in map(snapshot.get_image, search.image_ids):
            self.app_state.submit_task(snapshot.client_id, self.name, image, task, is_batch=len(search.image_ids) > 1)

    def precompute_encoding(self, snapshot: TabSnapshot) -> None:
        """Enqueue a `PrecomputeTask` if the queue is idle, the model is small and cached, and no quota applies."""
        spec = self.hosting.models.get(self._create_view(snapshot).form.model, self.hosting.default_model)
        is_cheap = is_small_model(spec) and is_cached(spec.repo) and not hardware.check_memory(spec)
        if is_cheap and not self.hosting.zero_gpu and not self.app_state.job_queue.list_foreground_jobs():
            self.app_state.submit_task(snapshot.client_id, self.name, snapshot.image, PrecomputeTask(spec))

    # Synchronous actions.

    def parse_search(self, snapshot: TabSnapshot) -> str:
        """Return `message.text` as a normalised name that the selected detector can find."""
        return self._create_view(snapshot).form.parse_search(snapshot.message.text)

    def add_mask(self, snapshot: TabSnapshot) -> bool:
        """Parse the uploaded mask and store it under the ID `message.item`."""
        message = snapshot.message
        image = snapshot.get_image(message.image_id)
        upload_path = self.app_state.storage.resolve_upload(message.upload)
        suffix = ".json" if message.text.lower().endswith(".json") else ""
        # Error messages quote the file name, so restore it.
        named_path = upload_path.rename(upload_path.with_name(sanitize_stem(message.text) + suffix))
        try:
            mask = read_mask(named_path, image.size)
        finally:
            named_path.unlink()
        self.app_state.job_queue.add_finished_job(
            snapshot.client_id, self.name, image, SegmentTask(message.item, None), [mask]
        )
        return True

    def create_archive(self, snapshot: TabSnapshot) -> str:
        """Return the URL of a ZIP of the batch's files. Only hidden, up-to-date files are at its top level."""
        rows = self._create_view(snapshot).build_batch_rows()
        path = self.app_state.storage.create_result_path("concealed.zip")
        with files.open_atomically(path) as partial_path, zipfile.ZipFile(partial_path, "w") as archive:
            for row in rows:
                if not row.card:
                    continue
                directory = "" if row.card.result.verdict == HIDDEN else "not-hidden/"
                directory += "out-of-date/" if row.outdated else ""
                archive.write(row.card.path, f"{directory}{row.image.stem}{row.card.path.suffix}")
        return get_file_url(path)

    def get_preview(self, snapshot: TabSnapshot) -> str:
        """Return a preview; `message.item` may also be "mask/<mask ID>" or "change/<card ID>"."""
        kind, _, item_id = snapshot.message.item.partition("/")
        if kind == "mask":
            masks = self._create_view(snapshot).get_masks(snapshot.image)
            if item_id not in masks:
                raise InputError(NOT_FOUND_MESSAGE)
            return to_data_url(render_mask_png(masks[item_id]), "png")
        if kind == "change":
            card = self._get_card(snapshot, item_id)
            return to_data_url(render_difference_jpeg(snapshot.image.path, card.path), "jpeg")
        return super().get_preview(snapshot)

    def _get_card(self, snapshot: TabSnapshot, card_id: str) -> Card:
        for card in self._create_view(snapshot).get_cards(snapshot.image).values():
            if card.id == card_id:
                return card
        raise InputError(f"Result {card_id!r} was replaced or deleted; use the card that is currently displayed.")
