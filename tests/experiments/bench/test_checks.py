"""Additional judges, sharing transforms and defences."""

import pytest
from PIL import Image

from bcr_core.evaluation.grid import Grid
from bcr_core.models.detectors import objects
from bcr_core.models.detectors.objects import Detr
from bcr_core.models.loading.catalogue import find_model
from bcr_core.pipelines import conceal
from tests.conftest import EXAMPLES
from tests.data.test_cases import write_lines
from tests.experiments.bench.conftest import get_corner_pixels, is_untransformed
from tests.experiments.conftest import has_red, read_result_rows


@pytest.mark.parametrize(("judge", "name"), [("detr", "cup"), ("imagenet", "espresso")])
def test_mask_hides_from_trained_detector_and_classifier(run_bench, tmp_path, monkeypatch, judge, name):
    monkeypatch.setattr(Detr, "has_class", lambda self, word: word == "cup")
    monkeypatch.setattr(objects.load_detector("detr").processor, "do_resize", False)  # for speed
    Image.open(EXAMPLES / "coffee.png").reduce(2).save(tmp_path / "coffee.png")
    case = {
        "image": "coffee.png",
        "object": name,
        "box": [30, 4, 250, 198],
    }  # includes the saucer, which implies the cup
    source = write_lines(tmp_path / "c.jsonl", [case])
    check = "detector" if judge == "detr" else judge
    methods = run_bench("none,mask", "--detector", "detr", "--checks", check, source=source)[1]["methods"]
    assert [method["judges"][judge]["as saved"]["mean"] for method in methods.values()] == [0, 1]


@pytest.mark.parametrize(
    ("score", "is_leaked"),
    [
        ("hidden_jpeg", lambda image: image.size == (64, 64) and not is_untransformed(image)),
        ("hidden_half", lambda image: image.size == (32, 32)),
        ("hidden_crop", lambda image: image.size == (48, 48)),
    ],
)
def test_each_transform_has_separate_score(run_bench, script, score, is_leaked):
    script.is_visible = lambda judge, image: has_red(image) or is_leaked(image)
    mask = run_bench("mask", "--limit", 1, "--checks", "jpeg,half,crop")[1]["methods"]["mask"]
    expected = dict.fromkeys(["hidden", "hidden_saved", "hidden_jpeg", "hidden_half", "hidden_crop"], 1) | {score: 0}
    assert {name: mask[name] for name in expected} == expected


def test_tiling_processor_has_separate_score(run_bench, script, always_yes_model, monkeypatch):
    for module in ("checks", "run"):
        monkeypatch.setattr(
            f"bcr_core.experiments.bench.{module}.get_tiled_variant", lambda spec: find_model(always_yes_model)
        )
    script.is_visible = lambda judge, image: has_red(image) or judge == always_yes_model
    mask = run_bench("mask", "--limit", 1, "--checks", "tiling")[1]["methods"]["mask"]
    assert (mask["hidden_saved"], mask["hidden_tiled"]) == (1, 0)


def test_transfer_excludes_cases_undetected_by_second_model(run_bench, script, always_yes_model, tmp_path):
    def is_visible(judge, image):
        if judge != always_yes_model:
            return has_red(image)
        index = [get_corner_pixels(Image.open(tmp_path / f"{n}.png")) for n in range(3)].index(get_corner_pixels(image))
        return [has_red(image), True, False][index]  # hidden, visible, not seen

    script.is_visible = is_visible
    mask, none = run_bench("mask,none", "--transfer", always_yes_model)[1]["methods"].values()
    assert (mask["hidden"], mask["transfer"], mask["intervals"]["transfer"]["n"], none["transfer"]) == (1, 0.5, 2, 0)


def test_added_judge_reuses_images_and_retries_no_answer(run_bench, script, always_yes_model, tmp_path):
    run_bench("mask")
    script.is_visible = lambda judge, image: has_red(image) or None
    mask = run_bench("mask", "--judge", always_yes_model)[1]["methods"]["mask"]
    assert (mask["judges"][always_yes_model]["as saved"]["mean"], mask["unanswered"], mask["hidden"]) == (
        0,
        {always_yes_model: 3},
        1,
    )
    script.is_visible = lambda judge, image: has_red(image)
    for expected_query_count in (6, 0):
        script.encoded_images.clear()
        mask = run_bench("mask", "--judge", always_yes_model)[1]["methods"]["mask"]
        assert (mask["judges"][always_yes_model]["as saved"]["mean"], len(script.encoded_images)) == (
            1,
            expected_query_count,
        )
    assert (
        len(script.completed_methods) == 3
        and read_result_rows(tmp_path / "out")[0]["judges"][always_yes_model]["before"]["caption"] == "A gizmo."
    )


def test_verdict_cells_are_not_queried_twice(run_bench, script, always_yes_model, monkeypatch):
    for module in ("pipelines.judge_selection", "experiments.bench.run"):
        monkeypatch.setattr(f"bcr_core.{module}.get_held_out_judge", lambda spec: find_model(always_yes_model))
    options = ["--reach", "wide", "--transfer", always_yes_model, "--limit", 1, "--checks", "jpeg,half,crop"]
    _, summary, _ = run_bench("mask", *options)
    assert summary["methods"]["mask"]["transfer"] == summary["methods"]["mask"]["hidden_crop"] == 1
    assert len([judge for judge, _ in script.encoded_images if judge == always_yes_model]) == 2 * 4
    assert len([image for _, image in script.encoded_images if image.size == (32, 32)]) == 2 * 2


def test_defences_do_not_affect_method_scores(run_bench, script, tmp_path):
    (tmp_path / "mine.py").write_text("def shrink(image):\n    return image.resize((20, 20))\n")
    script.is_visible = lambda judge, image: has_red(image) or image.size == (20, 20)
    undefended = run_bench("mask", "--limit", 1)[1]["methods"]["mask"]
    defended = run_bench("mask", "--limit", 1, "--defences", "jpeg:50, crop:0.8,mine.py:shrink")[1]["methods"]["mask"]
    rates = {name: rate["mean"] for name, rate in defended["defences"].items()}
    assert rates == {"jpeg:50": 1, "crop:0.8": 1, "mine.py:shrink": 0}
    assert (defended["eps_used"], defended["hidden"], len(script.completed_methods)) == (undefended["eps_used"], 1, 1)
    assert "| mask | 1.00" in (tmp_path / "out/tables.md").read_text().partition("behind each defence")[2]


def test_detector_option_is_passed_to_preparation(run_bench, monkeypatch):
    detectors = []

    def record_detector(*arguments, detector, prepare_image=conceal.prepare_image):
        detectors.append(detector)
        return prepare_image(*arguments, detector=detector)

    monkeypatch.setattr(conceal, "prepare_image", record_detector)
    run_bench("none", "--detector", "DETR", "--limit", 1)
    assert detectors == ["detr"]


def test_checks_can_be_added_to_finished_run(run_bench, script):
    mask = run_bench("mask", "--limit", 1, "--checks", "none")[1]["methods"]["mask"]
    assert (mask["hidden_saved"], mask["hidden_jpeg"], mask["hidden_half"]) == (1, None, None)
    mask = run_bench("mask", "--limit", 1, "--checks", "half")[1]["methods"]["mask"]
    assert (mask["hidden_jpeg"], mask["hidden_half"], script.completed_methods) == (None, 1, ["mask"])


def test_check_uses_same_control_as_verdict(run_bench, monkeypatch):
    controls = []
    evaluate_image = Grid.evaluate_image
    monkeypatch.setattr(
        Grid, "evaluate_image", lambda self, *rest: controls.append(self.control_image) or evaluate_image(self, *rest)
    )
    run_bench("mask", "--limit", 1, "--checks", "jpeg")
    verdict_control, check_control = controls
    assert check_control == verdict_control and not has_red(check_control)
