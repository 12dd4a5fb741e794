"""Progress text for jobs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bcr_core.events import Step
from bcr_core.methods.ghost.settings import LABELS as GHOST_LABELS
from bcr_core.methods.registry import METHODS
from bcr_core.pipelines.actions import COVER_METHOD

from ..queue.jobs import JobRecord, JobState
from ..queue.tasks import AskTask, FindTask, PrecomputeTask, SegmentTask, SourceImage

LABELS = {**GHOST_LABELS, **{name: method.label for name, method in METHODS.items()}, COVER_METHOD: "Cover"}


@dataclass(frozen=True)
class JobProgress:
    """The state of a job and its display text."""

    state: JobState
    text: str
    detail: str = ""
    fraction: float | None = None  # completed fraction of the running method's steps

    @property
    def is_pending(self) -> bool:
        """Whether the job is queued or running."""
        return self.state in (JobState.QUEUED, JobState.RUNNING)


def get_job_progress(job: JobRecord, count_jobs_ahead: Callable[[JobRecord], int]) -> JobProgress:
    """Return the progress of `job`, derived from its state and its last event."""
    if job.state == JobState.FAILED:
        return JobProgress(job.state, job.error)
    if job.state == JobState.STOPPED:
        return JobProgress(job.state, "Stopped.", "Finished results are kept.")
    if job.state == JobState.DONE:
        return JobProgress(job.state, "Done.")
    if job.state == JobState.QUEUED:
        jobs_ahead_count = count_jobs_ahead(job)
        if not jobs_ahead_count:
            return JobProgress(job.state, "Starting…")
        detail = "1 job is ahead of it." if jobs_ahead_count == 1 else f"{jobs_ahead_count} jobs are ahead of it."
        return JobProgress(job.state, f"Waiting: place {jobs_ahead_count} in the queue", detail)
    event = job.events[-1] if job.events else None
    if not isinstance(event, Step):
        return JobProgress(job.state, f"{event.text if event else 'Working'}…")
    if not event.number:
        return JobProgress(job.state, "Reading the photo…")
    text = f"{LABELS.get(event.method, event.method)}: step {event.number} of {event.limit}"
    return JobProgress(
        job.state, text, f"At most {_format_duration(event.seconds_left)} left.", event.number / event.limit
    )


def get_tab_status(
    jobs: Sequence[JobRecord],
    image: SourceImage,
    get_image_title: Callable[[SourceImage], str],
    count_jobs_ahead: Callable[[JobRecord], int],
) -> JobProgress | None:
    """Return the progress of the client's running or next job, or else of the last job on `image`."""
    jobs = [job for job in jobs if not isinstance(job.task, PrecomputeTask | SegmentTask)]
    pending_jobs = [job for job in jobs if job.is_pending]
    if not pending_jobs:
        # Errors of follow-up jobs, questions and searches are displayed in their own panels.
        image_jobs = [
            job for job in jobs if job.image == image and not job.card and not isinstance(job.task, AskTask | FindTask)
        ]
        return get_job_progress(image_jobs[-1], count_jobs_ahead) if image_jobs else None
    job = min(
        pending_jobs,
        key=lambda pending_job: (pending_job.state != JobState.RUNNING, pending_job.round_index, pending_job.id),
    )
    progress = get_job_progress(job, count_jobs_ahead)
    detail = progress.detail
    if job.image != image or job.is_batch:
        detail = f"{get_image_title(job.image)}, {job.image.name}. {detail}"
    if len(pending_jobs) > 1:
        detail += f" {len(pending_jobs) - 1} more of yours to come."
    return JobProgress(progress.state, progress.text, detail.strip(), progress.fraction)


def _format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
