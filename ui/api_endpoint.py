"""The `/conceal` endpoint for `gradio_client`. It shares the page's limits and job queue."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr
from pydantic import ValidationError

from bcr_core.errors import EXPECTED_ERRORS, InputError, ModelError, format_error
from bcr_core.images.boxes import Size, parse_boxes
from bcr_core.images.regions import Action, CoverStyle, Target
from bcr_core.methods.registry import DEFAULT_METHOD
from bcr_core.methods.settings import DEFAULT_EPS, DEFAULT_REACH
from bcr_core.text.lists import split_names

from .app_state import AppState
from .gradio_bridge import create_error
from .queue.jobs import JobRecord, JobState
from .queue.tasks import Card, FindOutput, FindTask, SourceImage, TaskSpec
from .views.forms import ConcealForm, validate_targets

POLL_SECONDS = 0.1
MAX_SEARCHES = 8


class ApiRequest(ConcealForm):
    """The keywords of one call: the page's form, and the targets."""

    boxes: Any = None
    object: str = ""
    find: list[str] = []
    action: Action | None = None  # of every target
    cover_style: CoverStyle = "fill"
    jpeg: bool = False

    def parse_searches(self) -> list[str]:
        """Return the unique normalised names in `find`."""
        if len(self.find) > MAX_SEARCHES:
            raise InputError(f"`find` has {len(self.find)} names; pass at most {MAX_SEARCHES}.")
        return list(dict.fromkeys(map(self.parse_search, self.find)))

    def parse_boxed_targets(self, size: Size) -> list[Target]:
        """Return the target that `boxes` and `object` describe; none if only `find` is given."""
        name = self.object.strip()
        if self.find and not self.boxes and not name:
            return []
        if not self.boxes:
            raise InputError("`boxes` is empty; pass [[x0, y0, x1, y1], ...] in pixels, or only `find`.")
        if name and len(split_names(name)) > 1:
            raise InputError(f"`object` is {name!r}, which names several things; pass one name for all of `boxes`.")
        options = (("action", self.action or "perturb"), ("cover_style", self.cover_style))
        marks = (*options, *(("box", box) for box in parse_boxes(self.boxes, size)), ("object", name or None))
        return list(validate_targets(marks, size))


def add_conceal_endpoint(app_state: AppState) -> None:
    """Add `/conceal` to the enclosing `gr.Blocks`. The handler's parameter names are the API's keywords."""

    async def conceal_image(
        photo: str | None,
        boxes: Any,
        object: str,
        model: str,
        method: str,
        eps: Any,
        layers: str,
        steps: Any,
        seed: Any,
        jpeg: bool,
        reach: str,
        judges: Any,
        prompts: Any,
        cover: bool,
        find: Any,
        action: str,
        cover_style: str,
        detector: str,
    ) -> AsyncIterator[tuple[str | None, dict[str, Any]]]:
        """Conceal `boxes`, [[x0, y0, x1, y1], ...] in pixels, and the names in `find`. Return (file, result)."""
        form = {
            "model": model,
            "methods": [method],
            "eps": eps,
            "layers": layers,
            "steps": steps,
            "seed": seed,
            "reach": reach,
            "judges": [judges] if isinstance(judges, str) else judges or [],
            "prompts": prompts or [],
            "cover": cover,
            "detector": detector or "",
            "boxes": boxes,
            "object": object or "",
            "find": [find] if isinstance(find, str) else find or [],
            "action": action or None,
            "cover_style": cover_style or "fill",
            "jpeg": jpeg,
        }
        try:
            async for update in _run_request(app_state, photo, form):
                yield update
        except EXPECTED_ERRORS as error:
            raise create_error(_to_keyword_message(format_error(error))) from None

    with gr.Row(visible=False):
        inputs = [
            gr.File(label="photo"),
            gr.JSON([], label="boxes"),
            gr.Textbox("", label="object"),
            gr.Textbox(app_state.hosting.default_model.id, label="model"),
            gr.Textbox(DEFAULT_METHOD, label="method"),
            gr.Textbox(str(DEFAULT_EPS), label="eps"),
            gr.Textbox("", label="layers"),
            gr.Textbox("", label="steps"),
            gr.Number(0, label="seed"),
            gr.Checkbox(False, label="jpeg"),
            gr.Textbox(DEFAULT_REACH, label="reach"),
            gr.JSON([], label="judges"),
            gr.JSON([], label="prompts"),
            gr.Checkbox(False, label="cover"),
            gr.JSON([], label="find"),
            gr.Textbox("", label="action"),
            gr.Textbox("fill", label="cover_style"),
            gr.Textbox("", label="detector"),
        ]
        outputs = [gr.File(label="file"), gr.JSON(label="result")]
        gr.Button("API").click(conceal_image, inputs, outputs, api_name="conceal", concurrency_limit=None)


async def _run_request(
    app_state: AppState, path: str | None, form: dict[str, Any]
) -> AsyncIterator[tuple[str | None, dict[str, Any]]]:
    """Yield (None, step) for each step, then (output path, result). The jobs run under a new client ID."""
    if not path:
        raise InputError("The parameter `photo` is missing; pass a file with handle_file.")
    request = _validate_request(form)
    hosting = app_state.hosting
    client_id = secrets.token_hex(16)
    names = await asyncio.to_thread(request.parse_searches)
    image = await asyncio.to_thread(app_state.storage.add_image, Path(path), Path(path).name, hosting.max_pixels)
    try:
        targets = await asyncio.to_thread(request.parse_boxed_targets, image.size)
        missing_names = []
        for name in names:
            search = FindTask(name, name, request.action, request.get_detector())
            *_, job = [job async for job in _run_job(app_state, client_id, image, search)]
            (found,) = job.get_outputs(FindOutput)
            if found.regions:
                targets.append(Target(name, found.regions, found.action, request.cover_style))
            else:
                missing_names.append(name)
        note = f"No {' and no '.join(missing_names)} was found." if missing_names else ""
        if not targets:
            raise InputError(f"{note} Pass `boxes` around any that the search missed.")
        task = await asyncio.to_thread(request.build_task, hosting, tuple(targets), image.size)
        task = replace(task, shortened=False, format="JPEG" if request.jpeg else "PNG")
        sent_step_count = 0
        async for job in _run_job(app_state, client_id, image, task):
            for step in job.steps[sent_step_count:]:
                sent_step_count += 1
                yield None, {"step": step.number, "terms": step.terms}
        (card,) = job.get_outputs(Card)
        result = card.result.model_copy(update={"note": f"{card.result.note} {note}".strip()})
        yield str(card.path), json.loads(json.dumps(result.to_dict()))
    finally:
        app_state.job_queue.remove_image(client_id, "api", image)
        app_state.storage.delete_files([image.path])


def _validate_request(form: dict[str, Any]) -> ApiRequest:
    try:
        return ApiRequest.model_validate(form)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"`{fault['loc'][0]}` has the wrong type or value. {fault['msg']}.") from error


async def _run_job(app_state: AppState, client_id: str, image: SourceImage, task: TaskSpec) -> AsyncIterator[JobRecord]:
    """Enqueue `task`, and yield its record at each poll until it is done. Raise `ModelError` if it ends otherwise."""
    job = app_state.submit_task(client_id, "api", image, task)
    while job.is_pending:
        app_state.job_queue.record_request(client_id)
        app_state.job_queue.mark_disconnected(client_id)  # a disconnect ends this loop, leaving the client marked
        await asyncio.sleep(POLL_SECONDS)
        job = app_state.job_queue.get_current_job(job)
        yield job
    if job.state != JobState.DONE:
        raise ModelError(job.error or "The job was stopped; call again.")


def _to_keyword_message(message: str) -> str:
    """Return `message` with the CLI's options as keywords: "--reach model" becomes "`reach` model"."""
    return re.sub(r"(?<!\S)--([a-z][a-z-]+)", lambda match: f"`{match[1].replace('-', '_')}`", message)
