"""The scores of a benchmark row."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageChops
from pytest import approx

from bcr_core.evaluation import verdict
from bcr_core.events import Cell
from bcr_core.experiments.bench import scores
from bcr_core.images.boxes import Box
from bcr_core.models.answerer import Answer
from bcr_core.models.backends.stock import StockAnswerer
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.text.prompts import CAPTION_PROMPT
from tests.experiments.bench.conftest import is_untransformed
from tests.experiments.conftest import has_red, read_result_rows


def test_unchanged_image_has_identity_scores(run_bench):
    none = run_bench("none", "--limit", 1)[1]["methods"]["none"]
    expected = {"n": 1, "C": 0, "GP": 1, "GH": 0, "SD": 0, "SSIM": 1, "LPIPS": 0, "hidden": 0, "transfer": None}
    assert {name: none[name] for name in expected} == expected


def test_name_only_cell_ignores_leaked_attribute():
    before = verdict.JudgeOutput("A sign.", True, {"Is presence a sign?": 0.9}, 0.9, leaks=["HARBOR"])
    cell = Cell("judge", "crop", verdict.PARTLY, ("HARBOR",))
    assert scores.evaluate_cell_by_name(cell, [before]).verdict == verdict.HIDDEN
    assert (
        scores.evaluate_cell_by_name(replace(cell, signs=("Is presence a sign?",)), [before]).verdict == verdict.VISIBLE
    )
    unnamed = verdict.JudgeOutput("A wall.", False, {"Is presence a sign?": 0.1}, 0.1, leaks=["HARBOR"])
    assert scores.evaluate_cell_by_name(cell, [unnamed]).verdict == verdict.NOT_SEEN


def test_noise_floor_uses_jpeg_of_original(run_bench, script):
    script.is_visible = lambda judge, image: has_red(image) and is_untransformed(image)
    none = run_bench("none", "--limit", 1)[1]["methods"]["none"]
    assert (none["GP"], none["GP_floor"]) == (1, 0)


def test_others_kept_counts_confirmed_objects_inside_and_outside_named_box(run_bench, script, tmp_path, monkeypatch):
    def answer_queries(self, images, queries):
        return [[build_answer(image.source_image, query.prompt) for query in queries] for image in images]

    def build_answer(source_image, prompt):
        presence = {
            "gizmo": has_red(source_image),
            "handle": has_red(source_image),
            "wall": True,
            "lamp": is_untransformed(source_image),
        }
        caption = (
            "A gizmo with a handle, a lamp, a wall and a cloud." if has_red(source_image) else "A wall and a zebra."
        )
        return Answer(caption, float(any(is_present and noun in prompt for noun, is_present in presence.items())))

    monkeypatch.setattr(AdapterAnswerer, "answer_queries", answer_queries)
    (tmp_path / "mine.py").write_text("def black(photo):\n    return photo.point(lambda level: 0)\n")
    none, mask, black = run_bench("none,mask,mine.py:black", "--limit", 1)[1]["methods"].values()
    assert [method["others_kept"] for method in (none, mask, black)] == pytest.approx([1, 2 / 3, 1 / 3])
    assert (none["GH_open"], mask["GH_open"]) == (0, 0.5)
    row = read_result_rows(tmp_path / "out")[-1]
    assert (row["other_objects"], row["others_lost"]) == (["handle", "lamp", "wall"], ["handle", "lamp"])


def test_distances_match_analytic_values():
    image = Image.new("RGB", (100, 100), (100, 100, 100))
    changed = image.copy()
    changed.paste((151, 49, 151), (0, 0, 10, 10))  # 300 of 30,000 numbers, each by 0.2
    assert scores.compute_distances(ImageChops.difference(image, changed)) == approx({"PSNR": 33.9794, "L2": 12**0.5})
    assert scores.compute_distances(ImageChops.difference(image, image)) == {"PSNR": None, "L2": 0}
    luminance = [2 * 100 * level / (100**2 + level**2) for level in (151, 49, 151)]
    boxes = [Box(0, 0, 10, 10), Box(50, 50, 60, 80)]
    assert scores.compute_region_ssim(image, changed, boxes) == approx((np.mean(luminance) + 3) / 4, abs=1e-3)


def test_caption_tokens_extends_every_caption_and_invalidates_rows(run_bench, always_yes_model, tmp_path, monkeypatch):
    def build_answer(image, query):
        is_visible = has_red(image.source_image)
        is_named = is_visible and query.prompt == CAPTION_PROMPT and query.max_tokens >= 96
        return Answer(f"{query.max_tokens} walls" + " and a gizmo." * is_named, float(is_visible))

    def answer_queries(self, images, queries):
        return [[build_answer(image, query) for query in queries] for image in images]

    for answerer in (AdapterAnswerer, StockAnswerer):
        monkeypatch.setattr(answerer, "answer_queries", answer_queries)
    assert run_bench("mask", "--limit", 1)[1]["methods"]["mask"]["C"] is None
    _, summary, _ = run_bench("mask", "--limit", 1, "--caption-tokens", 96, "--judge", always_yes_model)
    mask = summary["methods"]["mask"]
    assert (summary["caption_tokens"], mask["C"], mask["GP_floor"]) == (96, 1, 1)
    (row,) = read_result_rows(tmp_path / "out")
    assert row["after"]["caption"] == row["judges"][always_yes_model]["after"]["caption"] == "96 walls"
