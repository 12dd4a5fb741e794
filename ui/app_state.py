"""The server state that both tabs and the API share."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bcr_core.errors import InputError
from bcr_core.pipelines.ghost_result import GhostResult
from bcr_core.pipelines.result import Result

from .hosting.settings import HostingSettings
from .hosting.storage import Storage
from .queue.job_queue import JobQueue
from .queue.jobs import JobRecord, list_output_files
from .queue.runners import run_task
from .queue.tasks import Card, CompareTask, GhostCard, RejudgeTask, SourceImage, TaskSpec
from .queue.worker import JobWorker

IMAGE_EXPIRED_MESSAGE = "This photo was deleted from the server; upload it again."
CLEANUP_INTERVAL_SECONDS = 30
PNG_SIGNATURE = b"\x89PNG"

TaskRunner = Callable[[TaskSpec, Path], Iterator[Any]]


class AppState:
    """Connects the hosting settings, the file storage, the job queue and its worker."""

    def __init__(self, hosting: HostingSettings, storage: Storage, task_runner: TaskRunner = run_task) -> None:
        self.hosting = hosting
        self.storage = storage
        self.task_runner = task_runner
        self.job_queue = JobQueue()
        self.worker = JobWorker(self.job_queue, self._execute_job)

    def start_threads(self) -> None:
        """Start the worker thread and the cleanup thread."""
        self.worker.start_thread()
        threading.Thread(target=self._run_cleanup_loop, name="cleanup", daemon=True).start()

    def submit_task(
        self,
        client_id: str,
        tab: str,
        image: SourceImage,
        task: TaskSpec,
        card: Card | None = None,
        is_batch: bool = False,
    ) -> JobRecord:
        """Validate `task` against the hosting limits and enqueue it. Every queued job is submitted here."""
        self.hosting.validate_task(task)
        with self.job_queue.condition:
            job = self.job_queue.submit_task(client_id, tab, image, task, card, is_batch)
            self.worker.capture_request_context(job)
        return job

    def remove_image(self, client_id: str, tab: str, image: SourceImage) -> None:
        """Remove an uploaded `image` with its jobs, and delete their files."""
        jobs = self.job_queue.remove_image(client_id, tab, image)
        self.storage.delete_files([image.path, *list_output_files(jobs)])

    def delete_expired_files(self) -> None:
        """Delete idle clients' files and expired files that no client owns. An active client's files never expire."""
        self.storage.delete_files(self.job_queue.remove_idle_clients(self.storage.ttl_seconds))
        self.storage.delete_expired_files(in_use=self.job_queue.list_files())

    def _run_cleanup_loop(self) -> None:
        while True:
            time.sleep(min(CLEANUP_INTERVAL_SECONDS, self.storage.ttl_seconds / 4))
            self.delete_expired_files()

    def _execute_job(self, job: JobRecord) -> Generator[Any, None, None]:
        """Yield the job's events and outputs. Each result is written to disk and yielded as a card."""
        if job.image.is_expired:
            raise InputError(IMAGE_EXPIRED_MESSAGE)
        task = self.job_queue.resolve_task(job)
        for item in self.task_runner(task, job.image.path):
            if isinstance(item, Result):
                yield self._create_card(self.job_queue.get_current_job(job), task, item)
            elif isinstance(item, GhostResult):
                path = self._write_result(job, item.method, item.data) if item.data else None
                yield GhostCard(replace(item, data=None), path)
            else:
                yield item

    def _create_card(self, job: JobRecord, task: TaskSpec, result: Result) -> Card:
        if isinstance(task, RejudgeTask):
            source_task = task.result_task
            curve = task.card.curve
        else:
            assert isinstance(task, CompareTask)
            source_task = task.select_method(result.method)
            curve = tuple(job.steps)
        return Card(
            id=secrets.token_hex(8),
            task=source_task,
            result=result.model_copy(update={"data": b""}),
            path=self._write_result(job, result.method, result.data),
            digest=hashlib.sha256(result.data).hexdigest(),
            curve=curve,
            origin=job.card.origin if job.card else job.id,
            submitted_task=job.card.submitted_task if job.card else source_task,
            source_digest=task.card.digest if isinstance(task, RejudgeTask) else "",
        )

    def _write_result(self, job: JobRecord, method: str, data: bytes) -> Path:
        suffix = ".png" if data.startswith(PNG_SIGNATURE) else ".jpg"
        return self.storage.write_result(f"{job.image.stem}-{method}{suffix}", data)
