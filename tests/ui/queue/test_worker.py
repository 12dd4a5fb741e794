"""`JobWorker` with scripted jobs."""

import contextvars

from bcr_core.errors import InputError
from bcr_core.events import Status
from tests.ui.queue.test_job_queue import create_image, create_task
from ui.queue.job_queue import JobQueue
from ui.queue.jobs import JobState
from ui.queue.tasks import SegmentTask
from ui.queue.worker import JobWorker


def test_worker_preempts_for_segmentation_and_closes_stopped_generator():
    job_queue, log = JobQueue(), []

    def execute_job(job):
        if isinstance(job.task, SegmentTask):
            log.append("click")
            yield "mask"
            return
        try:
            for number in range(1, 9):
                log.append(number)
                if number == 2:
                    job_queue.submit_task("bob", "conceal", create_image("b"), SegmentTask("m", (1, 1)))
                if number == 4:
                    job_queue.stop_jobs("ann", "conceal")
                yield Status("working")
        finally:
            log.append("closed")

    job_queue.submit_task("ann", "conceal", create_image("a"), create_task())
    assert JobWorker(job_queue, execute_job).run_next_job()
    assert log == [1, 2, "click", 3, 4, "closed"]
    assert job_queue.list_jobs("bob")[0].outputs == ("mask",)


def test_worker_runs_job_in_its_request_context():
    """ZeroGPU reads the client's token from the request's `contextvars` context."""
    request, job_queue = contextvars.ContextVar("request"), JobQueue()
    worker = JobWorker(job_queue, lambda job: (request.get() for _ in range(1)))
    for client_id in ("ann", "bob"):
        request.set(client_id)
        worker.capture_request_context(job_queue.submit_task(client_id, "conceal", create_image("a"), create_task()))
    while worker.run_next_job():
        pass
    assert [job_queue.list_jobs(client_id)[0].outputs for client_id in ("ann", "bob")] == [("ann",), ("bob",)]


def test_worker_isolates_job_exceptions():
    job_queue = JobQueue()

    def execute_job(job):
        if job.image.id == "bug":
            raise KeyError("a secret path")
        if job.image.id == "bad":
            raise InputError("Invalid input.")
        yield "result"

    for image_id in ("bug", "bad", "good"):
        job_queue.submit_task("ann", "conceal", create_image(image_id), create_task())
    worker = JobWorker(job_queue, execute_job)
    while worker.run_next_job():
        pass
    bug, bad, good = job_queue.list_jobs("ann")
    assert "KeyError" in bug.error and "secret" not in bug.error
    assert (bad.state, bad.error) == (JobState.FAILED, "Invalid input.")
    assert (good.state, good.outputs) == (JobState.DONE, ("result",))
