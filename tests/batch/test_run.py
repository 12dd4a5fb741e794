"""`bcr conceal CASES`. Naming, resuming and overwriting."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bcr_core.evaluation import verdict
from bcr_core.pipelines import conceal as job
from tests.batch.conftest import list_images, read_files
from tests.data.test_cases import write_coco, write_lines, write_voc
from tests.experiments.conftest import BOX, has_red, make_case_entry, read_result_rows, write_gizmo_image

LEFT, RIGHT = [4, 4, 20, 20], [40, 40, 60, 60]


def test_outputs_keep_source_names_resume_and_are_not_overwritten(conceal, cases, script, tmp_path):
    for _ in range(2):
        status, report, _ = conceal(cases)
        assert (status, len(report["results"]), len(script.completed_methods)) == (0, 3, 3)
    assert list_images(tmp_path / "out") == ["0.png", "1.png", "2.png"]
    before = read_files(tmp_path / "out")
    status, _, stderr = conceal(cases, method="inpaint")
    assert status == 2 and "already exists" in stderr and read_files(tmp_path / "out") == before


def test_every_annotated_object_is_concealed_or_listed(conceal, tmp_path):
    faces = [[x, 4, x + 8, 12] for x in (2, 16, 30, 44)]
    for name, boxes in {"plain": [BOX], "small": [[3, 3, 10, 10]], "four": faces, "missing": [BOX]}.items():
        write_voc(tmp_path / f"voc/{name}.xml", [("gizmo", box) for box in boxes])
        write_gizmo_image(tmp_path / f"voc/{name}.png", boxes=boxes)
    (tmp_path / "voc/missing.png").unlink()
    status, report, _ = conceal("voc")
    assert (status, list_images(tmp_path / "out")) == (3, ["four.png", "plain.png", "small.png"])
    assert not any(has_red(Image.open(path)) for path in (tmp_path / "out").glob("*.png"))
    assert [skip.split(",")[0] for skip in report["skipped"]] == ["missing.xml"]


def test_cases_of_one_image_produce_one_file(conceal, tmp_path):
    write_gizmo_image(tmp_path / "a.png", boxes=[LEFT, RIGHT])
    (tmp_path / "link.png").symlink_to("a.png")
    mask = np.zeros((64, 64), bool)
    mask[40:60, 40:60] = True
    Image.fromarray(mask).save(tmp_path / "mask.png")
    entries = [make_case_entry("a.png", boxes=[LEFT]), {"image": "./link.png", "object": "widget", "mask": "mask.png"}]
    status, report, _ = conceal(write_lines(tmp_path / "c.jsonl", entries))
    assert [target["object"] for target in report["results"][0]["targets"]] == ["gizmo", "widget"]
    assert (status, list_images(tmp_path / "out")) == (0, ["a.png"]) and not has_red(Image.open("out/a.png"))


def test_a_case_needs_no_name(conceal, tmp_path):
    write_gizmo_image(tmp_path / "a.png")
    status, report, _ = conceal(write_lines(tmp_path / "c.jsonl", [{"image": "a.png", "box": BOX}]))
    assert (status, report["results"][0]["object"]) == (0, "gizmo")


def test_coco_masks_change_no_other_pixels_of_the_box(conceal, tmp_path):
    path = write_coco(tmp_path / "coco", [[("dog", [10, 10, 40, 40], 0), ("cat", [60, 60, 30, 30], 1)]])
    (row,) = conceal(path, "--masks")[1]["results"]
    original = np.asarray(Image.open(tmp_path / "coco/val2017/0.jpg"))
    changed = (np.asarray(Image.open(tmp_path / "out" / row["picture"])) != original).any(2)
    assert changed[12, 12] and changed[62, 62] and not changed[48, 48]


@pytest.mark.parametrize("invalid_fields", [{"boxes": [[90, 90, 99, 99]]}, {"colour": "red"}])
def test_image_with_skipped_case_goes_to_not_hidden(conceal, tmp_path, invalid_fields):
    write_gizmo_image(tmp_path / "a.png")
    cases = write_lines(
        tmp_path / "c.jsonl", [make_case_entry("a.png"), make_case_entry("a.png", object="face", **invalid_fields)]
    )
    for _ in range(2):
        status, report, _ = conceal(cases)
        assert (status, report["not_hidden"]) == (3, {"not-hidden/a.png": "partly hidden"})
        assert [skip[:6] for skip in report["skipped"]] == ["line 2"]


@pytest.mark.parametrize("out", ["voc", "voc/out"])
def test_results_are_never_read_as_sources(conceal, script, tmp_path, out):
    write_voc(tmp_path / "voc/a.xml", [("gizmo", BOX)])
    write_gizmo_image(tmp_path / "voc/a.jpg")
    for arguments in ([], [], ["--overwrite"]):
        status, report, _ = conceal("voc", *arguments, out=out)
        assert (status, report["results"][0]["image"], len(script.completed_methods)) == (
            0,
            str(tmp_path / "voc/a.jpg"),
            1,
        )
    (tmp_path / "voc/a.jpg").unlink()
    status, _, stderr = conceal("voc", out="elsewhere")
    assert status == 2 and "Cannot read" in stderr


@pytest.mark.parametrize("alias", ["dot", "linked directory", "symlink", "hard link", "not-hidden", "past the limit"])
def test_no_flag_lets_a_result_replace_a_source(conceal, tmp_path, alias):
    source = write_gizmo_image(tmp_path / ("out/not-hidden/a.png" if alias == "not-hidden" else "a.png"))
    entries = [make_case_entry(source)]
    if alias == "linked directory":
        (tmp_path / "out").symlink_to(tmp_path)
    elif alias in ("symlink", "hard link"):
        (tmp_path / "out").mkdir()
        (os.symlink if alias == "symlink" else os.link)(source, tmp_path / "out/a.png")
    elif alias == "past the limit":
        entries.insert(0, make_case_entry(write_gizmo_image(tmp_path / "a.jpg", 1)))
    cases = write_lines(tmp_path / "cases.jsonl", entries)
    before = source.read_bytes()
    for arguments in ([], ["--overwrite"]):
        status, _, stderr = conceal(
            cases, "--limit", 1, *arguments, out="." if alias in ("dot", "past the limit") else "out"
        )
        assert status == 2 and "the source" in stderr and "--overwrite" not in stderr and source.read_bytes() == before


@pytest.mark.parametrize("relative_path", ["1.png", "not-hidden/1.png"])
def test_file_created_during_run_is_not_replaced(conceal, cases, script, tmp_path, relative_path):
    unrelated_file = tmp_path / "out" / relative_path

    def write_during_run(judge, image):
        if len(script.completed_methods) == 1:
            unrelated_file.parent.mkdir(exist_ok=True)
            unrelated_file.write_text("unrelated")
        return has_red(image)

    script.is_visible = write_during_run
    status, report, _ = conceal(cases)
    assert (status, unrelated_file.read_text()) == (3, "unrelated") and "already exists" in report["skipped"][0]
    assert [row["picture"] for row in read_result_rows(tmp_path / "out")] == ["0.png", "2.png"]


def test_changed_verdict_moves_file_without_leaving_a_duplicate(conceal, cases, tmp_path):
    for method, status, directory in (("mask", 0, ""), ("none", 3, "not-hidden/"), ("mask", 0, "")):
        assert conceal(cases, "--overwrite", method=method)[0] == status
        expected = [f"{directory}{index}.png" for index in range(3)]
        assert (
            list_images(tmp_path / "out") == [row["picture"] for row in read_result_rows(tmp_path / "out")] == expected
        )
        assert conceal(cases, method="inpaint")[0] == 2


def test_new_verdict_revision_recomputes_without_overwrite(conceal, cases, script, tmp_path, monkeypatch):
    assert conceal(cases, method="inpaint")[0] == 0
    monkeypatch.setattr(verdict, "REVISION", verdict.REVISION + 1)
    script.is_visible = lambda judge, image: True
    assert conceal(cases, method="inpaint")[0] == 3
    assert list_images(tmp_path / "out") == [f"not-hidden/{index}.png" for index in range(3)]


def test_second_case_list_keeps_previous_files_and_rows(conceal, cases, script, tmp_path):
    conceal(cases)
    image_paths = [
        write_gizmo_image(tmp_path / name, 5 + index)
        for index, name in enumerate(["day2/0.jpg", "b.jpg", "day2/B.jpg"])
    ]
    second = write_lines(tmp_path / "second.jsonl", map(make_case_entry, image_paths))
    for case_list in (second, cases, second):
        assert conceal(case_list, "--overwrite")[0] == 0
    expected = ["0-2.png", "0.png", "1.png", "2.png", "B-2.png", "b.png"]
    assert (
        list_images(tmp_path / "out")
        == sorted(row["picture"] for row in read_result_rows(tmp_path / "out"))
        == expected
    )
    assert len(script.completed_methods) == 6


def test_moved_sources_resume(conceal, cases, script, tmp_path):
    conceal(cases)
    (tmp_path / "moved").mkdir()
    for path in tmp_path.glob("*.jpg"):
        shutil.move(path, tmp_path / "moved")
    assert conceal(cases)[0] == 2 and len(read_result_rows(tmp_path / "out")) == 3
    assert conceal(cases, "--images", "moved")[0] == 0 and len(script.completed_methods) == 3


def test_failed_case_is_listed_privately_and_retried(conceal, cases, script, tmp_path, monkeypatch):
    def raise_out_of_memory(spec, image, *arguments, open_scene=job.prepare_image):
        if image.tobytes() == Image.open(tmp_path / "0.jpg").tobytes():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return open_scene(spec, image, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(job, "prepare_image", raise_out_of_memory)
        status, report, stderr = conceal(cases)
    assert (status, len(report["results"])) == (3, 2) and "Traceback" not in stderr
    assert "out of memory" in read_result_rows(Path(report["private_directory"]))[-1]["error"]
    assert [row["picture"] for row in read_result_rows(tmp_path / "out")] == ["1.png", "2.png"]
    assert conceal(cases)[0] == 0 and [row["verdict"] for row in read_result_rows(tmp_path / "out")] == ["hidden"] * 3


def test_options_are_passed_to_each_image(conceal, cases, always_yes_model, monkeypatch):
    detectors = []
    open_scene = job.prepare_image
    monkeypatch.setattr(
        job, "prepare_image", lambda *arguments: detectors.append(arguments[-1]) or open_scene(*arguments)
    )
    options = ["--prompt", "What is red?", "--judge", always_yes_model, "--cover", "--detector", "detr", "--limit", 1]
    status, report, _ = conceal(cases, *options, method="none")
    (row,) = report["results"]
    assert (status, row["covered"], detectors, report["left_out"]) == (0, ["gizmo"], ["detr"], {"past the limit": 2})
    assert row["prompts"][0]["prompt"] == "What is red?" and row["judges"][always_yes_model]["verdict"] == "hidden"


@pytest.mark.parametrize("stem", ["a" * 251, "写" * 83 + "ab"], ids=["ascii", "multibyte"])
def test_long_names_are_truncated_and_stay_distinct(conceal, script, tmp_path, stem):
    image_paths = [write_gizmo_image(tmp_path / f"{index}/{stem}.jpg", index) for index in range(2)]
    cases = write_lines(tmp_path / "cases.jsonl", map(make_case_entry, image_paths))
    assert (conceal(cases)[0], conceal(cases)[0], len(script.completed_methods)) == (0, 0, 2)
    names = list_images(tmp_path / "out")
    assert len(names) == 2 and names[0].endswith("-2.png") and names[1] == f"{stem}.png"
