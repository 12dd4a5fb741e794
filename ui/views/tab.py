"""The server side of a tab: dispatches client actions and returns panels as HTML."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import gradio as gr
from pydantic import ValidationError

from bcr_core.errors import EXPECTED_ERRORS, InputError, format_error
from bcr_core.models.loading import hardware

from ..app_state import AppState
from ..gradio_bridge import create_error, get_event_payload
from ..hosting.storage import PREVIEW_SIDES, read_preview
from ..queue.tasks import SourceImage
from .messages import ClientMessage, TabSnapshot
from .previews import to_data_url
from .rendering import read_static_files, render_gradio_template, render_template
from .status import get_tab_status

MALFORMED_REQUEST_MESSAGE = "The request is malformed; reload the page."


ActionHandler = Callable[[TabSnapshot], Any]


class Tab(ABC):
    """A `gr.HTML` component whose script sends `ClientMessage`s.

    Actions that start a job arrive as Gradio events, because only those carry the client's ZeroGPU token. Other actions
    arrive as server function calls, which bypass Gradio's queue.
    """

    name: ClassVar[str]  # also the name of its template
    script: ClassVar[str]  # JavaScript that initialises the tab
    script_files: ClassVar[tuple[str, ...]] = ()

    def __init__(self, app_state: AppState, examples: list[SourceImage]) -> None:
        self.app_state = app_state
        self.hosting = app_state.hosting
        self.examples = examples
        self.client_ids: dict[str, str] = {}  # Gradio session hash -> client ID
        self.actions: dict[str, ActionHandler] = {
            "get_view": self.get_view,
            "get_preview": self.get_preview,
            "add_image": self.add_image,
            "remove_image": self.remove_image,
            "stop": self.stop_jobs,
            "start": self.start_job,
            "open": self.register_session,
        }

    @abstractmethod
    def start_job(self, snapshot: TabSnapshot) -> None:
        """Enqueue the job of the tab's submit button."""

    @abstractmethod
    def build_view(self, snapshot: TabSnapshot) -> dict[str, Any]:
        """Return the tab-specific keys of `get_view`: `panels`, `ready` and optionally `image`."""

    def get_template_values(self) -> dict[str, Any]:
        """Return additional values for the tab's template."""
        return {}

    def mount_component(self, blocks: gr.Blocks) -> None:
        """Add the tab's component and event listeners to `blocks`."""
        models = [(spec, hardware.check_memory(spec)) for spec in self.hosting.models.values()]
        values = {"hosting": self.hosting, "models": models, "device": hardware.explain_device()}
        component = gr.HTML(
            html_template=render_gradio_template(self.name, **values, **self.get_template_values()),
            js_on_load=read_static_files("morph.js", "tab.js", *self.script_files) + self.script,
            server_functions=[self._create_server_function()],
            apply_default_css=False,
        )
        component.action(
            self.handle_event,
            api_visibility="private",
            show_progress="hidden",
            trigger_mode="multiple",
            concurrency_id="actions",
        )
        blocks.unload(self.handle_unload)

    # Request handling.

    def _create_server_function(self) -> Callable[[Any], dict[str, Any]]:
        def handle_call(payload: Any) -> dict[str, Any]:  # a closure, because Gradio sets attributes on it
            try:
                return {"value": self.handle_message(payload)}
            except EXPECTED_ERRORS as error:
                return {"error": format_error(error)}

        return handle_call

    def handle_event(self, event: gr.EventData, request: gr.Request) -> None:
        """Handle a message from Gradio's queue. An expected error is displayed as a toast."""
        payload = get_event_payload(event)
        try:
            self.handle_message(payload)
        except EXPECTED_ERRORS as error:
            raise create_error(format_error(error), title="Request rejected") from None
        self.client_ids[request.session_hash] = payload["client_id"]

    def handle_unload(self, request: gr.Request) -> None:
        """Mark the session's client as disconnected when its page closes or its connection drops."""
        if client_id := self.client_ids.pop(request.session_hash, None):
            self.app_state.job_queue.mark_disconnected(client_id)

    def handle_message(self, payload: Any) -> Any:
        """Validate `payload`, dispatch it to its action's handler, and return the handler's result."""
        try:
            message = ClientMessage.model_validate(payload)
            if message.action not in self.actions:
                raise InputError(MALFORMED_REQUEST_MESSAGE)
            return self.actions[message.action](self.take_snapshot(message))
        except ValidationError as error:
            raise InputError(MALFORMED_REQUEST_MESSAGE) from error

    def take_snapshot(self, message: ClientMessage) -> TabSnapshot:
        """Return the client's state. An unknown `image_id` falls back to the last upload, or to the first example."""
        job_queue = self.app_state.job_queue
        with job_queue.condition:
            job_queue.record_request(message.client_id, message.is_page_hidden)
            uploaded_images = job_queue.list_images(message.client_id, self.name)
            jobs = job_queue.list_jobs(message.client_id, self.name)
        images = [*self.examples, *uploaded_images]
        fallback = uploaded_images[-1] if uploaded_images else self.examples[0]
        image = next((candidate for candidate in images if candidate.id == message.image_id), fallback)
        return TabSnapshot(message, images, image, jobs)

    # Actions.

    def register_session(self, snapshot: TabSnapshot) -> None:
        """Mark the client as connected. `handle_event` records its Gradio session for `handle_unload`."""
        self.app_state.job_queue.mark_connected(snapshot.client_id)

    def get_view(self, snapshot: TabSnapshot) -> dict[str, Any]:
        """Return the tab's state, including only the panels whose digest differs from the browser's."""
        view = self.build_view(snapshot)
        image = snapshot.image
        status = get_tab_status(
            snapshot.jobs, image, snapshot.get_image_title, self.app_state.job_queue.count_jobs_ahead
        )
        panels = {
            "thumbnails": render_template("thumbnails", snapshot=snapshot),
            "status": render_template("status", status=status),
            **view.pop("panels"),
        }
        digests = {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in panels.items()}
        changed_panels = [name for name in panels if digests[name] != snapshot.message.digests.get(name)]
        return {
            **view,
            "image": {"id": image.id, "size": image.size, "expired": image.is_expired, **view.get("image", {})},
            "panels": {name: {"html": panels[name], "digest": digests[name]} for name in changed_panels},
            "busy": any(job.is_pending for job in snapshot.jobs),
        }

    def get_preview(self, snapshot: TabSnapshot) -> str:
        """Return a preview as a data URL; `message.item` is "<size name>/<image ID>"."""
        size_name, _, image_id = snapshot.message.item.partition("/")
        if size_name not in PREVIEW_SIDES:
            raise InputError(MALFORMED_REQUEST_MESSAGE)
        return to_data_url(read_preview(snapshot.get_image(image_id), size_name), "jpeg")

    def add_image(self, snapshot: TabSnapshot) -> str:
        """Store the uploaded image and return its ID."""
        storage = self.app_state.storage
        upload_path = storage.resolve_upload(snapshot.message.upload)
        try:
            image = storage.add_image(upload_path, snapshot.message.text or "photo", self.hosting.max_pixels)
        finally:
            upload_path.unlink()
        self.app_state.job_queue.add_image(snapshot.client_id, self.name, image)
        return image.id

    def remove_image(self, snapshot: TabSnapshot) -> None:
        """Delete the uploaded image `message.item` and its results."""
        image = snapshot.get_image(snapshot.message.item)
        if not image.is_example:
            self.app_state.remove_image(snapshot.client_id, self.name, image)

    def stop_jobs(self, snapshot: TabSnapshot) -> None:
        """Stop the client's pending jobs on this tab."""
        self.app_state.job_queue.stop_jobs(snapshot.client_id, self.name)
