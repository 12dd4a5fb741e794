"""The conceal pipeline, through the Python API and the CLI."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bcr_core import conceal
from bcr_core.errors import InputError, ModelError
from bcr_core.evaluation import text_discovery
from bcr_core.evaluation.grid import Judge
from bcr_core.events import CellJudged, Step, run_to_completion
from bcr_core.images.io import encode_image
from bcr_core.images.regions import Target, rasterise_regions
from bcr_core.methods.bcr_plus.objective import BcrPlus
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.models.answerer import Answer
from bcr_core.models.detectors.ocr import detect_text
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.models.loading.catalogue import CATALOGUE, find_model
from bcr_core.pipelines import conceal as pipeline
from bcr_core.pipelines import judge_selection, preparation
from bcr_core.pipelines.result import Result
from tests.conftest import make_image
from tests.evaluation.scripted import BLUE, BOXES, GREEN, RED, ScriptedAnswerer, make_image_with
from tests.text_images import TEXT_BOX, draw_text

BOX = (20, 10, 60, 50)


@pytest.fixture(autouse=True)
def requested_detectors(monkeypatch):
    """Disable the detector, and return the names that were requested."""
    names = []
    monkeypatch.setattr(preparation, "_load_optional_detector", names.append)
    return names


@pytest.fixture
def scripted(monkeypatch, save_tiny_model):
    """Options for a tiny model whose tower runs, and whose answers are the scripted judge's."""
    judge, encode = ScriptedAnswerer(), AdapterAnswerer.encode_image

    def encode_image_with_colours(self, source_image, like=None):
        image = encode(self, source_image)
        image.views.extra["seen"] = judge.encode_image(source_image)
        return image

    def answer_queries(self, images, queries):
        return judge.answer_queries([image.views.extra["seen"] for image in images], queries)

    monkeypatch.setattr(AdapterAnswerer, "encode_image", encode_image_with_colours)
    monkeypatch.setattr(AdapterAnswerer, "answer_queries", answer_queries)
    monkeypatch.setattr(text_discovery, "read_lines", lambda image: ["KX47 PLM"])
    return {"model": save_tiny_model("blip2-flan-t5-xl"), "reach": "model"}


def test_cli_returns_a_verdict_per_target(run_cli, scripted, tmp_path):
    make_image_with(RED, GREEN, BLUE).save(tmp_path / "a.png")
    Image.fromarray(rasterise_regions([BOXES[GREEN]], (200, 120))).save(tmp_path / "mask.png")
    marks = ["--box", "10,10,50,50", "--object", "person", "--mask", tmp_path / "mask.png", "--object", "badge"]
    marks += ["--box", "130,10,150,50", "--object", "lighthouse"]
    options = ["--method", "mask", "--model", scripted["model"], "--reach", "model", "--prompt", "What is the plate?"]
    status, result, _ = run_cli("conceal", tmp_path / "a.png", *marks, *options, "--out", tmp_path / "b.png", "--json")
    verdicts = {target["object"]: target["verdict"] for target in result["targets"]}
    assert verdicts == {"person": "hidden", "badge": "hidden", "lighthouse": "hidden"}
    assert (status, result["verdict"]) == (0, "hidden") and result["covered"] == list(verdicts)
    expected = {"prompt": "What is the plate?", "before": 'It says "KX47 PLM".', "after": "Nothing.", "leaked": False}
    assert result["prompts"] == [expected]
    assert Result.from_dict(result, b"").to_dict() == {key: value for key, value in result.items() if key != "out"}


def test_leaks_are_listed_and_cover_changes_only_failed_targets(scripted):
    targets = [{"object": "badge", "box": BOXES[GREEN]}, {"box": BOXES[BLUE]}]
    image = make_image_with(RED, GREEN, BLUE)
    result = conceal(image, targets=targets, method="none", **scripted)
    assert (result.verdict, result.leaks) == ("visible", ["sign", "KX47 PLM", "tower"])
    assert "Found in the region: tower." in result.summary and "one model in one view" in result.summary
    covered = conceal(image, targets=targets, method="none", cover=True, **scripted)
    assert (covered.verdict, covered.covered, covered.leaks) == ("hidden", ["badge", "tower"], [])
    changed = (np.asarray(covered.image) != np.asarray(image)).any(-1)
    assert changed[rasterise_regions([BOXES[GREEN], BOXES[BLUE]], image.size)].all() and not changed[:, :60].any()


@pytest.mark.parametrize("options", [{"method": "mask"}, {"method": "none", "cover": True}])
def test_covered_target_is_hidden_although_the_judge_infers_it(scripted, options):
    result = conceal(make_image_with(RED), box=(20, 10, 40, 30), object="person", **options, **scripted)
    assert result.after.signs and "recognise" not in result.summary
    assert (result.verdict, result.covered, result.leaks) == ("hidden", ["person"], [])
    assert [cell.verdict for cell in result.grid] == ["hidden"]
    assert result.inferred and not result.evidence


def test_failed_verdict_shows_its_evidence_in_the_terminal_and_in_json(run_cli, scripted, tmp_path):
    make_image_with(BLUE).save(tmp_path / "a.png")
    arguments = ["conceal", tmp_path / "a.png", "--box", "130,10,170,50", "--object", "tower", "--method", "none"]
    arguments += ["--model", scripted["model"], "--reach", "model", "--out", tmp_path / "b.png", "--overwrite"]
    caption = "The image shows a field, a tall tower."
    _, output, _ = run_cli(*arguments)
    assert f"tower, by {scripted['model']} (as saved): Describe this picture.\n    {caption}" in output
    assert "Yes (P(yes) 0.90; 0.05 with the region removed)" in output
    _, result, _ = run_cli(*arguments, "--json")
    expected = {"target": "tower", "judge": scripted["model"], "prompt": "Describe this picture.", "answer": caption}
    assert expected.items() <= result["evidence"][0].items() and result["inferred"] == []
    assert Result.from_dict(result, b"").evidence[0].answer == caption


def test_judge_that_always_answers_yes_never_gives_hidden(scripted, monkeypatch):
    monkeypatch.setattr(ScriptedAnswerer, "answer_prompt", lambda *_: Answer("A field.", 0.9))
    result = conceal(make_image_with(BLUE), box=BOXES[BLUE], object="tower", method="inpaint", **scripted)
    assert (result.verdict, result.evidence, len(result.inferred)) == ("not seen", [], 3)
    assert "The rest of the photo gives the tower away" in result.summary


def test_inventions_are_reported_for_each_judge(scripted, monkeypatch):
    class InventingAnswerer(ScriptedAnswerer):
        id = "inventor"

        def answer_prompt(self, colours, prompt):
            return super().answer_prompt(colours, prompt) if colours else Answer("A sheep.", 0.0)

    def load_judges(evaluator, *_):
        yield from ()
        return [Judge(evaluator.model.spec.id, evaluator.answerer), Judge("held-out", InventingAnswerer())]

    monkeypatch.setattr(pipeline, "load_judges", load_judges)
    result = conceal(make_image_with(BLUE), box=BOXES[BLUE], object="tower", method="inpaint", **scripted)
    assert (result.invented, result.judges["held-out"].invented) == ([], ["sheep"])
    assert "The caption by held-out names what may not be there: sheep." in result.summary


def test_text_that_only_ocr_reads_is_visible_until_it_is_covered(run_cli, scripted, tmp_path):
    draw_text().save(tmp_path / "a.png")
    arguments = ["conceal", tmp_path / "a.png", "--box", "20,20,220,80", "--model", scripted["model"]]
    arguments += ["--reach", "model", "--out", tmp_path / "b.png", "--overwrite", "--json"]
    status, result, _ = run_cli(*arguments)
    assert (status, result["verdict"], result["object"]) == (3, "visible", "text")
    assert "KX47 PLM" in result["leaks"] and "people can still read it" in result["summary"]
    assert [cell["verdict"] for cell in result["grid"] if cell["judge"] == "OCR"] == ["visible", "visible"]
    status, result, _ = run_cli(*arguments, "--cover")
    assert (status, result["covered"]) == (0, ["text"])
    assert detect_text(Image.open(tmp_path / "b.png"), min_side=128) == []


def test_text_that_the_model_no_longer_reads_is_not_hidden_while_ocr_reads_it(scripted):
    image = draw_text()
    saved = image.copy()
    image.paste(GREEN, (190, 20, 220, 80))
    spec = find_model(scripted["model"])
    prepared = run_to_completion(pipeline.prepare_image(spec, image, [Target("plate", (TEXT_BOX,))]))
    result = run_to_completion(
        pipeline.evaluate_external_file(
            prepared.evaluator, parse_settings(spec, options=MethodOptions(reach="model")), encode_image(saved), 1, 0.0
        )
    )
    assert {name: judge.verdict for name, judge in result.judges.items()} == {spec.id: "hidden", "OCR": "visible"}
    assert result.verdict == "partly hidden" and "KX47 PLM" in result.leaks


@pytest.mark.parametrize(("colour", "expected"), [(RED, "visible"), (BLUE, "not seen")])
def test_refusing_judge_does_not_improve_the_verdict(scripted, monkeypatch, colour, expected):
    def load_judges(evaluator, *_):
        yield from ()
        return [Judge(evaluator.model.spec.id, evaluator.answerer), Judge("refuser", ScriptedAnswerer(silent=True))]

    monkeypatch.setattr(pipeline, "load_judges", load_judges)
    result = conceal(
        make_image_with(RED), box=BOXES[colour], object="person" if colour == RED else "cat", method="none", **scripted
    )
    assert result.verdict == expected and "gone" not in result.summary
    assert "No readable answer came from refuser" in result.summary
    assert ("people can still recognise it" in result.summary) == (colour == RED)


def test_target_without_signs_is_not_optimised(scripted):
    result = conceal(make_image_with(RED), box=BOXES[BLUE], object="gizmo", **scripted)
    assert (result.verdict, result.steps, result.eps_used) == ("not seen", 0, 0)
    assert "The file is unchanged, and the gizmo is visible." in result.summary
    covered = conceal(make_image_with(RED), box=BOXES[BLUE], object="gizmo", cover=True, **scripted)
    assert (covered.verdict, covered.covered) == ("hidden", ["gizmo"])


def test_wide_reach_adds_transforms_and_a_held_out_judge(scripted, smallest_model, monkeypatch):
    monkeypatch.setattr(judge_selection, "get_held_out_judge", lambda spec: find_model(smallest_model))
    events = []
    options = {**scripted, "reach": "wide", "on_event": events.append}
    result = conceal(make_image_with(BLUE), box=BOXES[BLUE], object="tower", method="mask", **options)
    assert [(cell.judge, cell.independent) for cell in result.grid] == [(result.model, False)] * 4 + [
        (smallest_model, True)
    ] * 4
    assert [event.cell for event in events if isinstance(event, CellJudged)] == result.grid
    assert {name: judge.verdict for name, judge in result.judges.items()} == {
        result.model: "hidden",
        smallest_model: "hidden",
    }


def test_held_out_judge_differs_from_the_named_model():
    for spec in CATALOGUE.values():
        independent = judge_selection.get_held_out_judge(spec)
        assert independent.repo != spec.repo and "SmolVLM2" not in independent.repo
    assert judge_selection.get_tiled_variant(CATALOGUE["smolvlm-256m-single"]).id == "smolvlm-256m"
    assert judge_selection.get_tiled_variant(CATALOGUE["smolvlm-256m"]) is None


def test_conceal_accepts_inference_mode_paths_numpy_boxes_and_an_extra_judge(
    always_yes_model, smallest_model, requested_detectors
):
    with torch.inference_mode():
        options = {
            "model": Path(always_yes_model),
            "judge": smallest_model,
            "detector": "owlv2",
            "reach": "model",
            "steps": 2,
        }
        result = conceal(make_image(80, 60).convert("L"), np.array([BOX]), "gizmo", **options)
    assert result.steps == 2 and result.eps_used > 0 and requested_detectors == ["owlv2"]
    assert list(result.judges) == [always_yes_model, smallest_model] and result.judges[smallest_model].after.caption
    pixels = np.asarray(result.image)
    assert (pixels == pixels[..., :1]).all()


def test_precomputed_encoding_does_not_change_the_result(always_yes_model):
    spec, image, results = find_model(always_yes_model), make_image(80, 60), []
    settings = parse_settings(spec, options=MethodOptions(steps=2, reach="model"))
    for precomputed in (None, run_to_completion(pipeline.precompute_encoding(spec, image))):
        events = []
        prepared = run_to_completion(
            pipeline.prepare_image(spec, image, [Target("gizmo", (BOX,))], precomputed=precomputed), events.append
        )
        assert [event.watched["P(yes)"] > 0.5 for event in events if isinstance(event, Step)] == [True]
        results.append(run_to_completion(pipeline.run_method(prepared, settings)).data)
    assert results[0] == results[1]


def test_box_in_the_cropped_margin_raises_input_error(smallest_model):
    with pytest.raises(InputError, match="never sees the box"):
        conceal(make_image(400, 100), [(0, 0, 60, 60)], "dog", model=smallest_model, reach="model")


def test_out_of_memory_raises_model_error_and_the_model_stays_usable(always_yes_model, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    options = {"box": BOX, "object": "gizmo", "model": always_yes_model, "steps": 1, "reach": "model"}
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="ran out of memory"):
        patch.setattr(BcrPlus, "compute_losses", raise_out_of_memory)
        conceal(make_image(80, 60), **options)
    assert conceal(make_image(80, 60), **options).eps_used > 0
