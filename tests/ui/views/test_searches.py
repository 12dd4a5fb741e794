"""Find and per-target actions, with scripted detectors."""

import pytest

from bcr_core.errors import InputError
from bcr_core.images.io import load_image
from tests.conftest import make_image
from tests.helper_models import draw_objects, locate_rectangles
from ui.queue.tasks import Card

FACES = [(10, 10, 30, 30), (60, 10, 80, 30)]
KITE = (60, 50, 90, 80)


def add_scene(client, **boxes_by_name):
    upload = client.write_upload(draw_objects(make_image(120, 90), **boxes_by_name))
    client.state["image_id"] = client.send_action("add_image", upload=upload, text="scene.png")
    return client.state["image_id"]


def run_search(client, raw_name, *image_ids):
    """Search the images and append a target to each, as search.js does."""
    name = client.send_action("parse_search", text=raw_name)
    client.state["searches"] = {name: {"name": name, "image_ids": list(image_ids)}}
    client.send_action("find", item=name)
    assert "still running" in client.get_panel("hint")
    client.run_jobs()
    for result in client.send_action("get_view")["searches"]:
        target = {"name": name, "searched_name": name, "action": result["action"], "regions": result["regions"]}
        client.state["targets"].setdefault(result["image_id"], []).append(target)
    client.state["searches"] = {}


def test_batch_covers_found_faces_without_model_and_skips_image_without_any(client, monkeypatch):
    monkeypatch.setattr("ui.queue.runners.conceal", None)
    image_ids = [add_scene(client), add_scene(client, face=FACES)]
    run_search(client, "Faces", *image_ids)
    del client.state["targets"][image_ids[1]][0]["regions"][0]
    client.send_action("run_all")
    client.run_jobs()
    (card,) = [card for job in client.jobs for card in job.get_outputs(Card)]
    assert (card.method, card.result.verdict) == ("cover", "hidden")
    assert locate_rectangles(load_image(card.path), "face") == FACES[:1]
    assert "No “face” was found" in client.get_panel("batch") and "out of date" not in client.get_panel("batch")
    assert "Covered: the face" in client.get_panel("answer")
    client.state["targets"][image_ids[1]][0]["cover_style"] = "solid"
    assert "before you changed the actions." in client.get_panel("cards")


def test_mixed_actions_keep_covers_through_follow_ups(client):
    client.form["methods"] = ["bcr"]
    image_id = add_scene(client, face=FACES, kite=[KITE])
    client.send_action("precompute")
    for name in ("face", "kite"):
        run_search(client, name, image_id)
    (mask_state,) = client.send_action("get_view")["masks"].values()
    assert mask_state["box"] == [edge / side for edge, side in zip(KITE, (120, 90) * 2, strict=True)]
    item = ""
    for action, expected_covered in (("start", ["face"]), ("cover", ["kite", "face"]), ("jpeg", ["kite", "face"])):
        client.send_action(action, item=item)
        client.run_jobs()
        (card,) = client.jobs[-1].get_outputs(Card)
        item = card.id
        assert [target.action for target in card.result.targets] == ["perturb", "cover"]
        assert card.result.covered == expected_covered and not locate_rectangles(load_image(card.path), "face")
    assert "Out of date" not in client.get_panel("cards")


def test_name_outside_detector_vocabulary_is_rejected_until_detector_changes(client):
    client.form["detector"] = "detr"
    with pytest.raises(InputError, match="set the detector to owlv2"):
        client.send_action("parse_search", text="lanterns")
    client.form["detector"] = "owlv2"
    assert client.send_action("parse_search", text="lanterns") == "lantern"
