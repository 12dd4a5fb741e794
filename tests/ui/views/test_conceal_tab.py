"""The Conceal tab's actions and panels, tested with a tiny model and a fake browser."""

import re
import zipfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from bcr_core.errors import InputError
from bcr_core.images.io import load_image
from bcr_core.images.regions import Mask
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import MethodOptions, parse_settings
from tests.conftest import make_image
from tests.ui.conftest import FakeBrowser
from ui.queue import runners
from ui.queue.jobs import JobState
from ui.queue.tasks import Card, PrecomputeTask


def url_to_path(url):
    return Path(unquote(url.partition("file=")[2]))


def list_download_paths(html):
    return [url_to_path(href) for href in re.findall(r'download="[^"]*" href="([^"]*)"', html)]


def get_change_mask(path, seed=0):
    """Return a [height, width] boolean array that is True where the file at `path` differs from test image `seed`."""
    return (np.asarray(load_image(path)) != np.asarray(make_image(80, 60, seed))).any(-1)


def test_job_ignores_later_form_changes(client):
    client.form.update(methods=["bcr"], eps="4/255")
    first = client.add_image(seed=1)
    client.send_action("start")
    client.add_image(seed=2)
    client.form["eps"] = "0.2"
    client.run_jobs()
    assert client.get_panel("cards") == client.get_panel("answer") == ""
    client.state["image_id"] = first
    (path,) = list_download_paths(client.get_panel("cards"))
    difference = np.abs(np.asarray(load_image(path), int) - np.asarray(make_image(80, 60, 1)))
    assert 0 < difference.max() <= 4
    assert "(4/255)" in client.get_panel("cards")
    assert "before you changed the ε." in client.get_panel("cards")


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [({"seed": "3"}, "seed"), ({"layers": "1"}, "layers or weights"), ({"reach": "wide"}, "reach"), ({}, None)]
    + [({"methods": ["vip"]}, None), ({"prompts": "Who?"}, "questions"), ({"eps": "9"}, "marks or settings")],
)
def test_card_lists_changed_settings(client, change, expected_text):
    client.form["methods"] = ["bcr"]
    client.add_image()
    client.send_action("start")
    client.run_jobs()
    client.form.update(change)
    assert re.findall(r"before you changed the (.*)\.", client.get_panel("cards")) == [expected_text] * bool(
        expected_text
    )


def test_stop_retains_existing_cards(client):
    client.add_image()
    client.send_action("start")
    client.run_jobs()
    before = list_download_paths(client.get_panel("cards"))
    client.send_action("start")
    client.send_action("stop")
    client.run_jobs()
    assert "Stopped" in client.get_panel("status")
    assert list_download_paths(client.get_panel("cards")) == before


def test_batch_isolates_row_failures_and_archives_latest_files(client):
    image_ids = [client.add_image("same.png", seed) for seed in range(3)]
    client.add_image("unmarked.png", box=None)
    client.state["image_id"] = image_ids[0]
    client.form["methods"] = ["blur"]
    client.send_action("start")
    client.form["methods"] = ["mask"]
    client.send_action("run_all")
    client.jobs[-1].image.path.unlink()
    client.run_jobs()
    assert [job.state for job in client.jobs] == [JobState.DONE] * 3 + [JobState.FAILED]
    assert all(text in client.get_panel("batch") for text in ("Photo 2 of 4", "deleted from the server", "no box yet"))
    assert 'id="card-blur"' in client.get_panel("cards")

    client.send_action("run_all")
    assert len(client.jobs) == 4  # up-to-date cards are not recomputed
    client.state["targets"][image_ids[0]][0]["regions"] = [{"box": [0.5, 0.5, 0.75, 1]}]
    assert client.get_panel("batch").count("out of date") == 1
    client.send_action("start")
    client.run_jobs()
    archive = zipfile.ZipFile(url_to_path(client.send_action("archive")))
    assert archive.namelist() == ["same.png", "same-2.png"]
    newest = archive.read("same.png")
    assert get_change_mask(newest)[30:, 40:60].all() and not get_change_mask(newest)[:30].any()
    assert list_download_paths(client.get_panel("batch"))[0].read_bytes() == newest


def test_stopped_batch_archives_completed_files(client):
    for seed in range(3):
        client.add_image(f"{seed}.png", seed)
    client.send_action("run_all")
    client.tab.app_state.worker.run_next_job()
    client.send_action("stop")
    assert client.get_panel("batch").count("Stopped") == 2
    assert len(zipfile.ZipFile(url_to_path(client.send_action("archive"))).namelist()) == 1


def test_follow_up_reports_progress_and_errors_on_its_card(client, monkeypatch):
    def raise_detector_error(*_):
        raise InputError("Detector unavailable.")

    monkeypatch.setattr(runners, "load_detector", raise_detector_error)
    client.add_image()
    client.send_action("start")
    client.run_jobs()
    (card,) = client.jobs[0].get_outputs(Card)
    client.send_action("score", item=card.id)
    client.send_action("jpeg", item=card.id)
    assert "Waiting: place 1" in client.get_panel("cards")
    client.run_jobs()
    assert "Detector unavailable" in client.get_panel("cards")
    assert [Image.open(path).format for path in list_download_paths(client.get_panel("cards"))] == ["PNG", "JPEG"]


def test_follow_ups_chain_without_mutating_original_card(create_conceal_tab, always_yes_model, smallest_model):
    client = FakeBrowser(
        create_conceal_tab(BCR_MODELS=f"{always_yes_model},{smallest_model}"), reach="model", methods=["none"]
    )
    client.add_image()
    client.send_action("start")
    client.run_jobs()
    (first,) = client.jobs[0].get_outputs(Card)
    client.send_action("cover", item=first.id)
    client.send_action("add_judge", item=first.id, text=smallest_model)  # submitted before the cover job finishes
    client.run_jobs()
    (rejudged_card,) = client.jobs[2].get_outputs(Card)
    assert not get_change_mask(first.path).any() and not first.result.covered
    assert get_change_mask(rejudged_card.path)[12:36, 20:40].mean() > 0.9 and rejudged_card.result.covered == ["gizmo"]
    assert list(rejudged_card.result.judges)[:2] == [always_yes_model, smallest_model]
    assert "Out of date" not in client.get_panel("answer")
    with pytest.raises(InputError, match="not offered"):
        client.send_action("add_judge", item=rejudged_card.id, text="smolvlm-500m")


def test_start_accepts_uploaded_mask_and_two_targets(client):
    image_id = client.add_image()
    triangle = np.tri(60, 80, -30, bool)
    client.send_action("add_mask", upload=client.write_upload(Image.fromarray(triangle)), text="mask.png", item="m")
    client.state["targets"][image_id] = [
        {"name": "cat", "regions": [{"mask": "m"}]},
        {"name": "dog", "regions": [{"box": [0.75, 0, 1, 0.5]}]},
    ]
    assert client.send_action("get_preview", item="mask/m").startswith("data:image/png")
    client.send_action("start")
    client.run_jobs()
    (card,) = client.jobs[-1].get_outputs(Card)
    triangle[:30, 60:] = True
    assert (get_change_mask(card.path) == triangle).all()
    assert [target.object for target in card.result.targets] == ["cat", "dog"]


def test_segment_returns_mask_or_error(client, monkeypatch):
    def fake_segment(image, point):
        if point != (40, 15):
            raise InputError("No object at this point.")
        return Mask.from_pixels(np.tri(60, 80, -30, bool))

    monkeypatch.setattr(runners, "segment_object", fake_segment)
    image_id = client.add_image()
    client.state["targets"][image_id] = [{"regions": [{"mask": "good"}]}]
    client.send_action("segment", item="good", point=[0.5, 0.25])
    client.send_action("segment", item="bad", point=[1, 1])
    assert not client.send_action("get_view")["ready"]
    client.run_jobs()
    view = client.send_action("get_view")
    assert view["ready"] and view["masks"]["good"] == {"box": [0, 0.5, 0.375, 1]}
    assert view["masks"]["bad"] == {"error": "No object at this point."}


def test_precomputed_encoding_is_reused_with_identical_output(client, monkeypatch):
    client.form["methods"] = ["bcr"]
    client.add_image()
    client.send_action("start")
    client.run_jobs()
    client.add_image()
    client.send_action("precompute")
    assert isinstance(client.jobs[-1].task, PrecomputeTask)
    client.run_jobs()
    monkeypatch.setattr(runners.conceal, "precompute_encoding", None)
    client.send_action("start")
    client.run_jobs()
    uncached_bytes, precomputed_bytes = (job.get_outputs(Card)[0].path.read_bytes() for job in client.jobs)
    assert uncached_bytes == precomputed_bytes


def test_client_cannot_access_other_clients_data(client):
    image_id = client.add_image()
    client.send_action("start")
    client.run_jobs()
    (card,) = client.jobs[0].get_outputs(Card)
    other_client = FakeBrowser(client.tab, **client.form)
    other_client.state.update(image_id=image_id, targets=client.state["targets"])
    assert other_client.send_action("get_view")["image"]["id"] == "example-camera"
    requests = [
        ("get_preview", f"large/{image_id}"),
        ("get_preview", f"change/{card.id}"),
        ("jpeg", card.id),
        ("remove_image", image_id),
    ]
    for action, item in [*requests, ("start", "")]:
        with pytest.raises(InputError):
            other_client.send_action(action, item=item)
    for path in (client.jobs[0].image.path, card.path, Path(__file__)):
        with pytest.raises(InputError, match="not found on the server"):
            other_client.send_action("add_image", upload=str(path), text="a.png")
    with pytest.raises(InputError, match="malformed"):
        other_client.send_action("get_view", client_id="")


@pytest.mark.parametrize(
    ("variables", "expected_error"), [({}, "not offered"), ({"BCR_MODELS": "smolvlm-256m-single"}, "at most 20")]
)
def test_hosting_limits_apply_to_stored_card_follow_ups(create_conceal_tab, variables, expected_error):
    client = FakeBrowser(create_conceal_tab(BCR_MAX_STEPS="20", **variables))
    assert "all_steps" not in client.get_panel("cards")
    with pytest.raises(InputError, match=expected_error):
        client.send_action("all_steps", item="camera-bcr")
    assert client.jobs == []


def test_stored_examples_load_and_are_up_to_date(create_conceal_tab):
    client = FakeBrowser(create_conceal_tab(BCR_MODELS="smolvlm-256m-single"))
    for example in client.tab.examples:
        client.state["image_id"] = example.id
        assert client.send_action("get_view")["ready"]
        assert "stored result" in client.get_panel("answer") and "Out of date" not in client.get_panel("cards")
        assert load_image(list_download_paths(client.get_panel("cards"))[-1]).size == example.size
    client.form["reach"] = client.tab.stored_examples[example.id].cards["bcr-plus"].result.reach
    assert "Out of date" not in client.get_panel("cards")


def test_archive_separates_outdated_and_not_hidden_files_and_contains_no_target_text(client, monkeypatch):
    verdicts = iter(["hidden", "hidden", "visible", "partly hidden"])
    create_card = client.tab.app_state._create_card
    monkeypatch.setattr(
        client.tab.app_state,
        "_create_card",
        lambda job, task, result: create_card(job, task, result.model_copy(update={"verdict": next(verdicts)})),
    )
    client.form["prompts"] = "What is the secret?"
    image_ids = [client.add_image(f"{name}.png") for name in "abcd"]
    client.send_action("run_all")
    client.run_jobs()
    for image_id in image_ids[1::2]:
        client.state["targets"][image_id][0]["regions"].append({"box": [0.5, 0.7, 0.7, 0.9]})
    archive = zipfile.ZipFile(url_to_path(client.send_action("archive")))
    assert archive.namelist() == ["a.png", "out-of-date/b.png", "not-hidden/c.png", "not-hidden/out-of-date/d.png"]
    assert not archive.comment and not any(entry.comment or entry.extra for entry in archive.infolist())
    for name in archive.namelist():
        assert not Image.open(archive.open(name)).info
        assert not re.search(b"gizmo|secret", archive.read(name))


@pytest.mark.parametrize("reach", ["wide", "model"])
def test_form_defaults_equal_cli_defaults(client, reach):
    client.form.update(reach=reach, methods=["bcr-plus", "vip", "bcr"], steps="")
    client.add_image()
    client.send_action("start")
    task = client.jobs[0].task
    assert task.runs == tuple(parse_settings(task.model, method, MethodOptions(reach=reach)) for method in task.methods)


def test_swapped_names_and_unticked_cover_make_card_outdated(client):
    client.form["cover"] = True
    targets = client.state["targets"][client.add_image()]
    targets.append({"name": "dog", "regions": [{"box": [0.6, 0.2, 0.8, 0.6]}]})
    client.send_action("start")
    client.run_jobs()
    assert "Out of date" not in client.get_panel("cards")
    client.form["cover"] = False
    assert "before you changed the covering." in client.get_panel("cards")
    targets[0]["name"], targets[1]["name"] = "dog", "gizmo"
    assert "before you changed the names." in client.get_panel("cards")


def test_follow_ups_of_stored_example_are_up_to_date(create_conceal_tab):
    client = FakeBrowser(create_conceal_tab(BCR_MODELS="smolvlm-256m-single"))
    example = next(iter(client.tab.stored_examples.values()))
    card = example.cards["bcr-plus"]
    app_state = client.tab.app_state
    app_state.task_runner = lambda task, path: [card.result.model_copy(update={"data": b"covered"})]
    for action in ("cover", "all_steps"):
        client.send_action(action, item=client.jobs[-1].outputs[0].id if client.jobs else card.id)
        client.run_jobs()
        assert client.jobs[-1].outputs[0].path in list_download_paths(client.get_panel("cards"))
        assert "Out of date" not in client.get_panel("cards")


def test_adding_judge_retains_jpeg_and_replies(create_conceal_tab, always_yes_model, smallest_model):
    tab = create_conceal_tab(BCR_MODELS=f"{always_yes_model},{smallest_model}")
    client = FakeBrowser(tab, reach="model", methods=["none"])
    client.add_image()
    client.send_action("start")
    client.run_jobs()
    (card,) = client.jobs[0].get_outputs(Card)
    for action, text in (("jpeg", ""), ("ask", "What is it?"), ("add_judge", smallest_model)):
        client.send_action(action, item=card.id, text=text)
        client.run_jobs()
    assert smallest_model in client.get_panel("answer")
    assert "Download JPEG" in client.get_panel("cards") and "not judged by" in client.get_panel("cards")
    assert client.get_panel("answers").count('class="reply"') == 2


def test_download_names_keep_combining_marks_and_are_unique(client):
    for name in ("कुत्ता.jpg", "कुत्ता.png", "a/b:c.png"):
        client.add_image(name)
    client.send_action("run_all")
    client.run_jobs()
    names = [path.name for path in list_download_paths(client.get_panel("batch"))]
    assert names == ["कुत्ता-mask.png", "कुत्ता-2-mask.png", "b_c-mask.png"]


def test_typed_steps_are_validated_and_not_reported_as_shortened(create_conceal_tab):
    client = FakeBrowser(create_conceal_tab(BCR_MAX_STEPS="50"), reach="model", methods=["bcr"], steps="0")
    client.add_image()
    assert "from 1 to 50" in client.get_panel("hint")
    client.form["steps"] = "3"
    client.send_action("start")
    client.run_jobs()
    assert ", 3 steps" in client.get_panel("cards") and "shortened" not in client.get_panel("cards")


def test_confidence_plot_names_selected_method_and_shows_its_file(client):
    client.form["methods"] = ["bcr", "mask"]
    client.add_image()
    client.send_action("start")
    assert "How sure" in client.get_panel("curves")
    client.run_jobs()
    for card in client.jobs[0].get_outputs(Card):
        client.state["selected_method"] = card.method
        assert f"{METHODS[card.method].label}, from the original to the saved file" in client.get_panel("curves")
        assert f"{max(card.result.after.p_yes.values()):.0%}</strong>" in client.get_panel("curves")
