"""The shared job queue, with each client's images and jobs."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.errors import InputError
from bcr_core.events import Event

from .jobs import JobRecord, JobState, list_cards, list_output_files
from .tasks import (
    Card,
    CompareTask,
    GhostTask,
    PrecomputeTask,
    RejudgeTask,
    ScoreTask,
    SourceImage,
    TaskSpec,
)

MAX_WAITING_CLIENTS = 64
MAX_IMAGES = 100  # per client and tab
MAX_PENDING_JOBS = MAX_IMAGES + 20  # per client: a full batch plus interactive jobs
MAX_PREEMPTING_JOBS = 4
DISCONNECT_GRACE_SECONDS = 8  # longer than a page reload
POLL_TIMEOUT_SECONDS = 120  # browsers throttle a background tab to one poll a minute


@dataclass
class _ClientState:
    last_active_at: float
    disconnect_deadline: float | None = None  # None while Gradio's heartbeat connection is open
    images: dict[str, dict[str, SourceImage]] = field(default_factory=dict)  # tab -> image ID -> image
    jobs: dict[int, JobRecord] = field(default_factory=dict)

    def is_disconnected(self, now: float) -> bool:
        """Return whether the heartbeat has ended and no request has arrived in time."""
        return self.disconnect_deadline is not None and now > self.disconnect_deadline

    def list_files(self) -> set[Path]:
        """Return the paths of the client's uploads and results. Examples are shared, so they are excluded."""
        images = [image for tab_images in self.images.values() for image in tab_images.values()]
        images += [job.image for job in self.jobs.values()]
        return {*(image.path for image in images if not image.is_example), *list_output_files(self.jobs.values())}


class JobQueue:
    """A thread-safe round-robin scheduler. A `client_id` is a secret, and accesses only the data stored under it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.condition = threading.Condition()  # its lock guards all mutable state
        self._clock = clock
        self._clients: dict[str, _ClientState] = {}
        self._job_ids = itertools.count(1)
        self._round_index = 0

    # Client commands.

    def mark_connected(self, client_id: str) -> None:
        """Record that the client's page has loaded, and so has a heartbeat connection."""
        with self.condition:
            self._get_client(client_id).disconnect_deadline = None

    def mark_disconnected(self, client_id: str) -> None:
        """Record the end of the heartbeat, which never reconnects. From now on only requests keep the jobs alive."""
        with self.condition:
            self._get_client(client_id).disconnect_deadline = self._clock() + DISCONNECT_GRACE_SECONDS

    def record_request(self, client_id: str, is_page_hidden: bool = False) -> None:
        """Record a request from the client, which extends its `disconnect_deadline` if it has one."""
        with self.condition:
            client = self._get_client(client_id)
            client.last_active_at = self._clock()
            if client.disconnect_deadline is not None:
                timeout = POLL_TIMEOUT_SECONDS if is_page_hidden else DISCONNECT_GRACE_SECONDS
                client.disconnect_deadline = self._clock() + timeout

    def add_image(self, client_id: str, tab: str, image: SourceImage) -> None:
        """Add `image` to the client's `tab` with a unique `stem`; raise `InputError` if that exceeds `MAX_IMAGES`."""
        with self.condition:
            images = self._get_client(client_id).images.setdefault(tab, {})
            if len(images) >= MAX_IMAGES:
                raise InputError(f"{image.name} was not added: the limit is {MAX_IMAGES} photos per tab; remove some.")
            used_stems = {files.casefold_name(other.stem) for other in images.values()}
            stem = files.find_unused_name(image.stem, "", lambda name: files.casefold_name(name) in used_stems)
            images[image.id] = replace(image, stem=stem)

    def remove_image(self, client_id: str, tab: str, image: SourceImage) -> list[JobRecord]:
        """Remove `image` and its jobs, which cancels the pending ones, and return the removed jobs."""
        with self.condition:
            self._get_client(client_id).images.get(tab, {}).pop(image.id, None)
            jobs = [job for job in self.list_jobs(client_id, tab) if job.image == image]
            for job in jobs:
                del self._get_client(client_id).jobs[job.id]
            return jobs

    def submit_task(
        self,
        client_id: str,
        tab: str,
        image: SourceImage,
        task: TaskSpec,
        card: Card | None = None,
        is_batch: bool = False,
    ) -> JobRecord:
        """Enqueue `task` and return its job, or return the pending job that has an identical task.

        A submission of the form stops and replaces the pending one for `image`, whose outputs are retained.
        """
        with self.condition:
            pending_jobs = [job for job in self.list_jobs(client_id) if job.is_pending]
            for job in pending_jobs:
                if (job.tab, job.image, job.task) == (tab, image, task):
                    return job
            round_index = max([self._round_index, *(job.round_index for job in pending_jobs)]) + 1
            new_job = JobRecord(next(self._job_ids), client_id, tab, image, task, card, is_batch, round_index)
            self._check_capacity(pending_jobs, new_job)
            for job in pending_jobs:
                if _is_replacement(new_job, job):
                    self._store_job(replace(job, state=JobState.STOPPED))
                    inherited_round = max(job.round_index, self._round_index + 1)
                    new_job = replace(new_job, round_index=min(new_job.round_index, inherited_round))
            self._store_job(new_job)
            return new_job

    def add_finished_job(
        self, client_id: str, tab: str, image: SourceImage, task: TaskSpec, outputs: Iterable[Any]
    ) -> JobRecord:
        """Store and return a completed job whose `outputs` needed no worker, such as an uploaded mask."""
        with self.condition:
            job = JobRecord(
                next(self._job_ids), client_id, tab, image, task, state=JobState.DONE, outputs=tuple(outputs)
            )
            self._store_job(job)
            return job

    def stop_jobs(self, client_id: str, tab: str) -> None:
        """Stop the client's pending jobs on `tab`. Their outputs are retained."""
        with self.condition:
            self._stop_pending_jobs(self.list_jobs(client_id, tab))

    # Client queries.

    def list_images(self, client_id: str, tab: str) -> list[SourceImage]:
        """Return the client's images on `tab` in insertion order."""
        with self.condition:
            return list(self._get_client(client_id).images.get(tab, {}).values())

    def list_jobs(self, client_id: str, tab: str | None = None) -> list[JobRecord]:
        """Return the client's jobs on `tab` (all tabs if None), oldest first."""
        with self.condition:
            return [job for job in self._get_client(client_id).jobs.values() if tab in (None, job.tab)]

    def get_current_job(self, job: JobRecord) -> JobRecord:
        """Return the current version of `job`. A removed job is returned as `STOPPED`."""
        with self.condition:
            jobs = self._clients[job.client_id].jobs if job.client_id in self._clients else {}
            return jobs.get(job.id) or replace(job, state=JobState.STOPPED)

    def count_jobs_ahead(self, job: JobRecord) -> int:
        """Return the number of foreground jobs scheduled before `job`."""
        with self.condition:
            return sum(_get_sort_key(other_job) < _get_sort_key(job) for other_job in self.list_foreground_jobs())

    # Worker and cleanup interface.

    def list_pending_jobs(self) -> list[JobRecord]:
        """Return all clients' running and queued jobs in execution order."""
        with self.condition:
            jobs = (job for client in self._clients.values() for job in client.jobs.values())
            return sorted((job for job in jobs if job.is_pending), key=_get_sort_key)

    def list_foreground_jobs(self) -> list[JobRecord]:
        """Return the pending jobs, excluding background `PrecomputeTask` jobs."""
        return [job for job in self.list_pending_jobs() if not isinstance(job.task, PrecomputeTask)]

    def start_next_job(self, preempting_only: bool = False) -> JobRecord | None:
        """Mark the next queued job as running and return it. `preempting_only` excludes long jobs."""
        with self.condition:
            self._stop_disconnected_jobs()
            for job in self.list_pending_jobs():
                if job.state == JobState.QUEUED and (job.is_preempting or not preempting_only):
                    if not job.is_preempting and not isinstance(job.task, PrecomputeTask):
                        self._round_index = max(self._round_index, job.round_index)
                    return self._store_job(replace(job, state=JobState.RUNNING))
            return None

    def resolve_task(self, job: JobRecord) -> TaskSpec:
        """Return the task to execute for `job`. A follow-up is rebased on the latest version of its card."""
        if job.card is None:
            return job.task
        cards = list_cards(self.list_jobs(job.client_id), job.image)
        versions = [card for card in cards if card.is_version_of(job.card)]
        card = versions[-1] if versions else job.card
        if isinstance(job.task, RejudgeTask | ScoreTask):
            return replace(job.task, card=card)
        return replace(card.task, shortened=False)

    def append_event(self, job: JobRecord, event: Event) -> None:
        """Append a `Step` or `Status` event to `job`, if it is running."""
        with self.condition:
            job = self.get_current_job(job)
            if job.state == JobState.RUNNING:
                self._store_job(replace(job, events=(*job.events, event)))

    def append_output(self, job: JobRecord, output: Any) -> None:
        """Append `output` to `job`, if it is running. A `Card` output clears the job's events."""
        with self.condition:
            job = self.get_current_job(job)
            if job.state == JobState.RUNNING:
                events = () if isinstance(output, Card) else job.events
                self._store_job(replace(job, events=events, outputs=(*job.outputs, output)))

    def finish_job(self, job: JobRecord, error: str = "") -> None:
        """Set a running job's state to `DONE`, or to `FAILED` if `error` is not empty."""
        with self.condition:
            job = self.get_current_job(job)
            if job.state == JobState.RUNNING:
                self._store_job(replace(job, state=JobState.FAILED if error else JobState.DONE, error=error))

    def remove_idle_clients(self, timeout: float) -> set[Path]:
        """Remove clients with no open page and no pending job for `timeout` seconds, and return their files."""
        with self.condition:
            now = self._clock()
            paths: set[Path] = set()
            for client_id, client in list(self._clients.items()):
                if any(job.is_pending for job in client.jobs.values()):
                    client.last_active_at = now
                client_timeout = timeout if client.is_disconnected(now) else max(timeout, POLL_TIMEOUT_SECONDS)
                if now - client.last_active_at > client_timeout:
                    paths |= self._clients.pop(client_id).list_files()
            return paths

    def list_files(self) -> set[Path]:
        """Return the paths of every client's uploads and results."""
        with self.condition:
            return {path for client in self._clients.values() for path in client.list_files()}

    def _get_client(self, client_id: str) -> _ClientState:
        return self._clients.setdefault(client_id, _ClientState(self._clock()))

    def _store_job(self, job: JobRecord) -> JobRecord:
        jobs = self._get_client(job.client_id).jobs
        jobs[job.id] = job
        if isinstance(job.task, PrecomputeTask) and not job.is_pending:  # it has no outputs to display
            del jobs[job.id]
        self.condition.notify_all()
        return job

    def _stop_pending_jobs(self, jobs: Iterable[JobRecord]) -> None:
        for job in jobs:
            if job.is_pending:
                self._store_job(replace(job, state=JobState.STOPPED))

    def _stop_disconnected_jobs(self) -> None:
        """Stop disconnected clients' jobs if a connected client has a pending job."""
        now = self._clock()
        disconnected_ids = {client_id for client_id, client in self._clients.items() if client.is_disconnected(now)}
        pending_jobs = self.list_foreground_jobs()
        if any(job.client_id not in disconnected_ids for job in pending_jobs):
            self._stop_pending_jobs(job for job in pending_jobs if job.client_id in disconnected_ids)

    def _check_capacity(self, client_jobs: list[JobRecord], new_job: JobRecord) -> None:
        preempting_count = sum(job.is_preempting for job in client_jobs)
        if new_job.is_preempting and preempting_count >= MAX_PREEMPTING_JOBS:
            raise InputError(f"{preempting_count} clicks or searches are still running; wait until they finish.")
        if len(client_jobs) >= MAX_PENDING_JOBS:
            raise InputError(f"{MAX_PENDING_JOBS} of your jobs are pending; wait until some finish, or click Stop.")
        waiting_client_ids = {job.client_id for job in self.list_pending_jobs() if job.state == JobState.QUEUED}
        if not client_jobs and len(waiting_client_ids) >= MAX_WAITING_CLIENTS:
            raise InputError(
                f"The queue is full ({len(waiting_client_ids)} clients are waiting); try again in a few minutes."
            )


def _is_replacement(new_job: JobRecord, old_job: JobRecord) -> bool:
    """Return whether `new_job` supersedes `old_job`."""
    if isinstance(old_job.task, PrecomputeTask):
        return isinstance(new_job.task, PrecomputeTask)
    are_form_submissions = all(
        isinstance(job.task, CompareTask | GhostTask) and not job.card and not job.is_batch
        for job in (new_job, old_job)
    )
    return are_form_submissions and (new_job.tab, new_job.image) == (old_job.tab, old_job.image)


def _get_sort_key(job: JobRecord) -> tuple[int, int, bool, int]:
    """Return the scheduling key: running jobs, then preempting jobs, then other jobs by round, then precomputation.

    Within a round, batch jobs sort last.
    """
    if job.state == JobState.RUNNING:
        rank = 0
    elif job.is_preempting:
        rank = 1
    elif isinstance(job.task, PrecomputeTask):
        rank = 3
    else:
        rank = 2
    return rank, job.round_index, job.is_batch, job.id
