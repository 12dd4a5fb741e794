"""The single worker thread, which serialises access to the models."""

import contextvars
import logging
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from bcr_core.errors import format_error, is_expected
from bcr_core.events import Status, Step

from .job_queue import JobQueue
from .jobs import JobRecord, JobState

IDLE_TIMEOUT_SECONDS = 1
INTERNAL_ERROR_MESSAGE = "Internal server error ({}); try again, and report it with the server log if it recurs."

logger = logging.getLogger(__name__)


class JobWorker:
    """Runs queued jobs with `execute_job`. A yielded `Status` or `Step` is an event; any other item is an output."""

    def __init__(self, job_queue: JobQueue, execute_job: Callable[[JobRecord], Generator[Any, None, None]]) -> None:
        self.job_queue = job_queue
        self.execute_job = execute_job
        self._contexts: dict[int, contextvars.Context] = {}

    def start_thread(self) -> None:
        """Start the daemon thread that consumes the queue."""
        threading.Thread(target=self._run_loop, name="jobs", daemon=True).start()

    def capture_request_context(self, job: JobRecord) -> None:
        """Store the current `contextvars` context for `job`; ZeroGPU reads the client's token from it."""
        with self.job_queue.condition:
            pending_ids = {pending_job.id for pending_job in self.job_queue.list_pending_jobs()}
            self._contexts = {job_id: context for job_id, context in self._contexts.items() if job_id in pending_ids}
            self._contexts[job.id] = contextvars.copy_context()

    def run_next_job(self, preempting_only: bool = False) -> bool:
        """Run the next queued job to completion, and return whether there was one."""
        with self.job_queue.condition:
            job = self.job_queue.start_next_job(preempting_only)
            if job is None:
                return False
            context = self._contexts.pop(job.id, None) or contextvars.copy_context()
        context.run(self._run_job, job, not preempting_only)
        return True

    def _run_loop(self) -> None:
        while True:
            if not self.run_next_job():
                with self.job_queue.condition:
                    self.job_queue.condition.wait_for(self.job_queue.list_pending_jobs, IDLE_TIMEOUT_SECONDS)

    def _run_job(self, job: JobRecord, is_preemptible: bool) -> None:
        try:
            with closing(self.execute_job(job)) as items:
                for item in items:
                    if isinstance(item, Status | Step):
                        self.job_queue.append_event(job, item)
                    else:
                        self.job_queue.append_output(job, item)
                    if is_preemptible:  # editor actions preempt a long job between two events
                        self.run_next_job(preempting_only=True)
                    if self.job_queue.get_current_job(job).state != JobState.RUNNING:
                        return
        except Exception as error:  # a failed job must not terminate the thread
            if is_expected(error):
                self.job_queue.finish_job(job, format_error(error))
            else:
                logger.exception("Job %d failed", job.id)
                self.job_queue.finish_job(job, INTERNAL_ERROR_MESSAGE.format(type(error).__name__))
        else:
            self.job_queue.finish_job(job)
