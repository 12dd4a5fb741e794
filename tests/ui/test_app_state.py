"""Deletion and expiry of clients' files."""

import os
from pathlib import Path

import pytest

from tests.conftest import make_image
from ui.queue.jobs import JobState
from ui.queue.tasks import Card


def list_job_files(job):
    return [job.image.path, *(card.path for card in job.get_outputs(Card))]


def advance_time(app_state, seconds):
    """Simulate the passage of `seconds` on the queue's clock and in all file mtimes."""
    now = app_state.job_queue._clock() + seconds
    app_state.job_queue._clock = lambda: now
    for path in app_state.storage.root.rglob("*"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def test_remove_image_deletes_only_its_files(client):
    for _ in range(2):
        client.add_image()
        client.send_action("start")
    client.run_jobs()
    retained, removed = map(list_job_files, client.jobs)
    client.send_action("remove_image", item=client.state["image_id"])
    assert [path.exists() for path in (*retained, *removed)] == [True, True, False, False]


@pytest.mark.parametrize("activity", ["open page", "pending batch"])
def test_files_expire_only_after_client_becomes_idle(client, activity):
    app_state = client.tab.app_state
    timeout = app_state.storage.ttl_seconds
    for seed in range(2):
        client.add_image(seed=seed)
    client.add_image(box=None)
    client.send_action("run_all")
    app_state.worker.run_next_job()
    if activity == "open page":
        client.run_jobs()
    else:
        app_state.job_queue.mark_disconnected(client.state["client_id"])
    paths = [image.path for image in app_state.job_queue.list_images(client.state["client_id"], "conceal")]
    paths += list_job_files(client.jobs[0])
    orphan = Path(client.write_upload(make_image(8, 8)))
    for _ in range(3):
        advance_time(app_state, 0.9 * timeout)
        if activity == "open page":
            client.send_action("get_view")
        app_state.delete_expired_files()
    assert all(path.exists() for path in paths) and not orphan.exists()
    client.run_jobs()
    assert [job.state for job in client.jobs] == [JobState.DONE] * 2

    advance_time(app_state, 0.9 * timeout)
    app_state.delete_expired_files()
    assert all(path.exists() for path in paths)
    advance_time(app_state, 0.2 * timeout)
    app_state.delete_expired_files()
    assert not any(path.exists() for path in paths) and not client.tab.examples[0].is_expired
