"""`JobQueue` under random sequences of client actions and worker steps, without a model."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from bcr_core.errors import InputError
from bcr_core.events import Step
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Target
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.models.loading.catalogue import CATALOGUE, SMALLEST_MODEL
from tests.conftest import ROOT
from ui.queue.job_queue import DISCONNECT_GRACE_SECONDS, MAX_WAITING_CLIENTS, POLL_TIMEOUT_SECONDS, JobQueue
from ui.queue.jobs import JobState, get_latest_cards
from ui.queue.tasks import Card, CompareTask, PrecomputeTask, RejudgeTask, SourceImage

SPEC = CATALOGUE[SMALLEST_MODEL]
EXISTING_PATH = Path(__file__)
TABS = ("conceal", "ghost")
client_ids = st.sampled_from(["ann", "bob", "cy"])


def create_image(image_id):
    return SourceImage(image_id, "same name.png", EXISTING_PATH, (64, 64))


def create_task(eps=0.2, methods=("bcr-plus", "vip")):
    runs = tuple(parse_settings(SPEC, method, MethodOptions(eps=eps)) for method in methods)
    return CompareTask(SPEC, (Target("dog", (Box(0, 0, 9, 9),)),), runs)


def create_card(job, method):
    task = job.card.task if job.card else job.task.select_method(method)
    origin = job.card.origin if job.card else job.id
    return Card(f"{job.client_id} {job.image.id} {job.id} {method}", task, None, EXISTING_PATH, "", (), origin, task)


class JobQueueMachine(RuleBasedStateMachine):
    """Each worker step is a separate rule, so that any client action can interleave with them."""

    def __init__(self):
        super().__init__()
        self.now = 1.0
        self.job_queue = JobQueue(lambda: self.now)
        self.running_job = None  # the job record returned by `start_next_job`
        self.versions = {}  # job ID -> record at the previous check
        self.previous_cards = {}  # (client ID, image) -> cards at the previous check
        self.image_count = 0
        for client_id in ("ann", "bob", "cy"):
            self.add_image(client_id)

    def get_image(self, client_id, index):
        images = self.job_queue.list_images(client_id, "conceal")
        return images[index % len(images)]

    def list_all_jobs(self):
        return [job for client_id in ("ann", "bob", "cy") for job in self.job_queue.list_jobs(client_id)]

    @rule(client_id=client_ids)
    def add_image(self, client_id):
        before = self.list_all_jobs()
        self.image_count += 1
        self.job_queue.add_image(client_id, "conceal", create_image(f"{client_id}{self.image_count}"))
        assert self.list_all_jobs() == before

    @rule(client_id=client_ids, index=st.integers(0, 3))
    def remove_image(self, client_id, index):
        if len(self.job_queue.list_images(client_id, "conceal")) > 1:
            selected = self.get_image(client_id, index)
            other_jobs = [job for job in self.list_all_jobs() if job.image != selected]
            self.job_queue.remove_image(client_id, "conceal", selected)
            self.previous_cards.pop((client_id, selected), None)
            assert self.list_all_jobs() == other_jobs

    @rule(client_id=client_ids, index=st.integers(0, 3), eps=st.sampled_from([0.1, 0.2]))
    def submit_comparison(self, client_id, index, eps):
        selected = self.get_image(client_id, index)
        other_jobs = [job for job in self.list_all_jobs() if job.image != selected]
        job = self.job_queue.submit_task(client_id, "conceal", selected, create_task(eps))
        assert job.is_pending and (job.image, job.task) == (selected, create_task(eps))  # a submission is never dropped
        interactive_jobs = [
            other_job
            for other_job in self.job_queue.list_jobs(client_id)
            if other_job.is_pending and other_job.image == selected and not (other_job.card or other_job.is_batch)
        ]
        assert [other_job for other_job in interactive_jobs if isinstance(other_job.task, CompareTask)] == [job]
        assert [other_job for other_job in self.list_all_jobs() if other_job.image != selected] == other_jobs

    @rule(client_id=client_ids)
    def submit_batch(self, client_id):
        for image in self.job_queue.list_images(client_id, "conceal"):
            assert self.job_queue.submit_task(
                client_id, "conceal", image, create_task(methods=["bcr-plus"]), is_batch=True
            ).is_pending

    @rule(client_id=client_ids, index=st.integers(0, 3), format=st.sampled_from(["PNG", "JPEG"]))
    def submit_follow_up(self, client_id, index, format):
        selected = self.get_image(client_id, index)
        pending_ids = {job.id for job in self.job_queue.list_pending_jobs()}
        for card in get_latest_cards(self.job_queue.list_jobs(client_id), selected).values():
            assert self.job_queue.submit_task(
                client_id, "conceal", selected, RejudgeTask(card, (), format=format), card
            ).is_pending
        assert pending_ids <= {job.id for job in self.job_queue.list_pending_jobs()}

    @rule(client_id=client_ids, tab=st.sampled_from(TABS))
    def stop_jobs(self, client_id, tab):
        other_jobs = [job for job in self.list_all_jobs() if (job.client_id, job.tab) != (client_id, tab)]
        self.job_queue.stop_jobs(client_id, tab)
        assert not any(job.is_pending for job in self.job_queue.list_jobs(client_id, tab))
        assert [job for job in self.list_all_jobs() if (job.client_id, job.tab) != (client_id, tab)] == other_jobs

    @rule(client_id=client_ids)
    def reload_page(self, client_id):
        before = self.job_queue.list_jobs(client_id), self.job_queue.list_images(client_id, "conceal")
        self.job_queue.mark_disconnected(client_id)
        self.now += 2
        self.job_queue.mark_connected(client_id)
        assert (self.job_queue.list_jobs(client_id), self.job_queue.list_images(client_id, "conceal")) == before

    @precondition(lambda self: not self.running_job)
    @rule()
    def start_job(self):
        positions = {job.id: self.job_queue.count_jobs_ahead(job) for job in self.job_queue.list_pending_jobs()}
        assert sorted(positions.values()) == list(range(len(positions)))
        self.running_job = self.job_queue.start_next_job()
        assert positions[self.running_job.id] == 0 if positions else self.running_job is None
        if self.running_job:
            self.remaining_methods = (
                [self.running_job.card.method] if self.running_job.card else self.running_job.task.methods
            )

    @precondition(lambda self: self.running_job)
    @rule()
    def append_card(self):
        """Append a card even to a stopped job: the real worker detects a stop only at its next event."""
        self.job_queue.append_event(self.running_job, Step("bcr", 1, 2, {"tv": 1.0}, 0.1))
        self.job_queue.append_output(self.running_job, create_card(self.running_job, self.remaining_methods.pop(0)))
        if not self.remaining_methods:
            self.finish_job("")

    @precondition(lambda self: self.running_job)
    @rule(error=st.just("Job failed."))
    def finish_job(self, error):
        self.job_queue.finish_job(self.running_job, error)
        assert not self.job_queue.get_current_job(self.running_job).is_pending
        self.running_job = None

    @invariant()
    def check_outputs_are_append_only(self):
        for job in self.list_all_jobs():
            old = self.versions.get(job.id, job)
            assert (job.client_id, job.image, job.task) == (old.client_id, old.image, old.task)
            assert job.outputs[: len(old.outputs)] == old.outputs
            assert old.is_pending or job == old
            self.versions[job.id] = job

    @invariant()
    def check_at_most_one_job_runs(self):
        running_job = [job.id for job in self.list_all_jobs() if job.state == JobState.RUNNING]
        assert running_job in ([], [self.running_job and self.running_job.id])

    @invariant()
    def check_cards_are_isolated_and_monotonic(self):
        for client_id in ("ann", "bob", "cy"):
            client_jobs = self.job_queue.list_jobs(client_id)
            assert all(job.client_id == client_id for job in client_jobs)
            for image in self.job_queue.list_images(client_id, "conceal"):
                cards = get_latest_cards(client_jobs, image)
                assert all(card.id.startswith(f"{client_id} {image.id} ") for card in cards.values())
                for method, old in self.previous_cards.get((client_id, image), {}).items():
                    assert cards[method].origin >= old.origin
                for card in (card for job in client_jobs if job.image == image for card in job.get_outputs(Card)):
                    assert cards[card.method].origin >= card.origin
                self.previous_cards[client_id, image] = cards


TestJobQueueMachine = JobQueueMachine.TestCase
TestJobQueueMachine.settings = settings(max_examples=60, stateful_step_count=60)


def drain_queue(job_queue):
    started = []
    while job := job_queue.start_next_job():
        started.append(job)
        job_queue.finish_job(job)
    return started


def test_queue_package_does_not_import_gradio():
    code = "import sys, ui.queue.worker; assert 'torch' not in sys.modules; "
    code += "import ui.queue.runners; assert 'gradio' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_follow_up_on_old_card_does_not_replace_newer_card():
    job_queue = JobQueue()
    first = job_queue.submit_task("ann", "conceal", create_image("a"), create_task(0.1, ["vip"]))
    job_queue.append_output(job_queue.start_next_job(), old := create_card(first, "vip"))
    job_queue.finish_job(first)
    second = job_queue.submit_task("ann", "conceal", create_image("a"), create_task(0.2, ["vip"]))
    follow_up = job_queue.submit_task("ann", "conceal", create_image("a"), RejudgeTask(old, (), cover=True), old)
    for job in (second, follow_up):
        job_queue.append_output(job_queue.start_next_job(), create_card(job, "vip"))
        job_queue.finish_job(job)
    assert get_latest_cards(job_queue.list_jobs("ann"), create_image("a"))["vip"].settings.eps == 0.2


def test_scheduler_interleaves_batch_with_other_clients():
    job_queue = JobQueue()
    for index in range(5):
        job_queue.submit_task("ann", "conceal", create_image(str(index)), create_task(), is_batch=True)
    job_queue.finish_job(job_queue.start_next_job())
    job_queue.submit_task("bob", "conceal", create_image("b"), create_task())
    assert [job.client_id for job in drain_queue(job_queue)] == ["bob", "ann", "ann", "ann", "ann"]


def test_disconnected_job_stops_only_when_another_client_waits():
    now = [1.0]
    job_queue = JobQueue(lambda: now[0])
    disconnected_job = job_queue.submit_task("ann", "conceal", create_image("a"), create_task())
    job_queue.start_next_job()
    job_queue.mark_disconnected("ann")
    now[0] += 60
    job_queue.start_next_job(preempting_only=True)
    assert job_queue.get_current_job(disconnected_job).state == JobState.RUNNING
    job_queue.submit_task("bob", "conceal", create_image("b"), create_task())
    job_queue.start_next_job(preempting_only=True)
    assert job_queue.get_current_job(disconnected_job).state == JobState.STOPPED


@pytest.mark.parametrize(
    ("is_page_hidden", "timeout"), [(False, DISCONNECT_GRACE_SECONDS), (True, POLL_TIMEOUT_SECONDS)]
)
def test_job_stops_when_polls_end_after_heartbeat_was_lost(is_page_hidden, timeout):
    now = [1.0]
    job_queue = JobQueue(lambda: now[0])
    job = job_queue.submit_task("ann", "conceal", create_image("a"), create_task())
    job_queue.start_next_job()
    job_queue.submit_task("bob", "conceal", create_image("b"), create_task())
    job_queue.mark_disconnected("ann")
    for _ in range(3):
        job_queue.record_request("ann", is_page_hidden)
        now[0] += timeout - 1
        job_queue.start_next_job(preempting_only=True)
    assert job_queue.get_current_job(job).state == JobState.RUNNING
    now[0] += 2
    job_queue.start_next_job(preempting_only=True)
    assert job_queue.get_current_job(job).state == JobState.STOPPED


def test_submit_raises_when_queue_is_full():
    job_queue = JobQueue()
    for index in range(MAX_WAITING_CLIENTS):
        job_queue.submit_task(str(index), "conceal", create_image("a"), create_task())
    with pytest.raises(InputError, match="queue is full"):
        job_queue.submit_task("late", "conceal", create_image("a"), create_task())


def test_precompute_job_runs_last_and_is_not_counted():
    job_queue = JobQueue()
    job_queue.submit_task("ann", "conceal", create_image("a"), PrecomputeTask(SPEC))
    job = job_queue.submit_task("bob", "conceal", create_image("b"), create_task())
    assert job_queue.count_jobs_ahead(job) == 0
    assert [started_job.client_id for started_job in drain_queue(job_queue)] == ["bob", "ann"]
    assert job_queue.list_jobs("ann") == []
