"""Directories and several paths with --find, and --dry-run."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from bcr_core import conceal as conceal_api
from bcr_core.models.detectors.barcodes import detect_barcodes
from tests.batch.conftest import find_leaks, read_files
from tests.conftest import ROOT
from tests.data.test_cases import write_lines, write_voc
from tests.experiments.conftest import make_case_entry, write_gizmo_image
from tests.text_images import TEXT_BOX, draw_barcode, draw_text

EXPECTED_FILES = ["a.jpg", "day2/a.png", "not-hidden-2/b.png", "nothing-found/day2/empty.jpg"]


@pytest.fixture
def album(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exif = Image.Exif()
    exif[0x010F] = "SecretCamera"
    rotated = draw_barcode("hunter2").rotate(30, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    images = {"a.jpg": draw_barcode("hunter2"), "day2/a.png": rotated, "day2/empty.jpg": draw_text("")}
    for name, image in (images | {"not-hidden/b.png": draw_barcode()}).items():
        Path("album", name).parent.mkdir(parents=True, exist_ok=True)
        image.save(f"album/{name}", exif=exif)
    Path("album/notes.txt").write_text("notes")
    Path("album/.DS_Store").write_text("")
    return Path("album")


def list_outputs(directory):
    return sorted(name for name in read_files(Path(directory)) if name not in ("results.jsonl", ".bcr-batch-id"))


@pytest.mark.parametrize("out", ["post", "album/post"])
def test_album_is_mirrored_without_metadata_and_resumes(run_cli, album, out):
    for expected_progress in (True, False):
        status, report, stderr = run_cli("conceal", album, "--find", "code", "--out", out, "--json")
        assert (status, list_outputs(out), "1 of 4" in stderr) == (3, EXPECTED_FILES, expected_progress)
    assert report["skipped"] == ["album/notes.txt: it is not an image."]
    assert (report["nothing_found"], report["not_hidden"]) == (EXPECTED_FILES[-1:], {})
    assert not any(detect_barcodes(Image.open(Path(out, name))) for name in EXPECTED_FILES)
    assert find_leaks(Path(out), ["SecretCamera", "hunter2", "code", "album"]) == []


def test_several_paths_keep_their_names(album):
    outcome = conceal_api([album / "a.jpg", album / "day2"], find="code", out="post", format="webp", max_side=200)
    assert [row.picture for row in outcome.rows] == ["a.webp", "day2/a.webp", "nothing-found/day2/empty.webp"]
    assert Image.open("post/day2/a.webp").size == (200, 200)


def test_new_search_demotes_hidden_files_within_their_subdirectories(run_cli, album):
    run_cli("conceal", album, "--find", "code", "--out", "post")
    arguments = ["conceal", album, "--action", "cover", "--find", "code", "--box", "1,1,9,9", "--out", "post"]
    assert run_cli(*arguments)[0] == 2 and "not-hidden/day2/a.png" in list_outputs("post")
    run_cli(*arguments, "--overwrite")
    assert list_outputs("post") == ["a.jpg", "day2/a.png", "day2/empty.jpg", "not-hidden-2/b.png"]


def test_dry_run_writes_nothing_to_out_and_its_command_conceals_the_edited_cases(run_cli, album):
    status, review, _ = run_cli("conceal", album, "--find", "code", "--out", "post", "--dry-run", "--json")
    assert (status, review["found"], Path("post").exists()) == (0, {"code": 3}, False)
    assert Image.open(*review["contact_sheets"]).width > 1000 and Path(review["cases"]).parent.stat().st_mode % 64 == 0
    command = shlex.split(review["command"])[1:]
    assert run_cli(*command)[0] == 3 and list_outputs("post") == EXPECTED_FILES
    assert not any(detect_barcodes(Image.open(Path("post", name))) for name in EXPECTED_FILES)
    entries = [json.loads(line) for line in Path(review["cases"]).read_text().splitlines()]
    entries[2] |= {"box": [5, 5, 50, 50], "action": "cover", "cover_style": "solid"}
    write_lines(Path(review["cases"]), entries)
    assert run_cli(*command, "--overwrite")[0] == 0
    assert max(Image.open("post/day2/empty.jpg").getpixel((25, 25))) < 5


def test_dry_run_omits_an_image_with_an_invalid_entry(run_cli, album):
    entries = [make_case_entry("album/a.jpg"), make_case_entry("album/a.jpg", action="erase")]
    cases = write_lines(Path("cases.jsonl"), [*entries, make_case_entry("album/day2/a.png")])
    review = run_cli("conceal", cases, "--dry-run", "--json")[1]
    assert json.loads(Path(review["cases"]).read_text())["image"].endswith("day2/a.png")


def test_case_has_its_own_prompt_and_action(conceal, tmp_path):
    write_gizmo_image(tmp_path / "a.png")
    write_gizmo_image(tmp_path / "b.png", 1)
    entries = [make_case_entry("a.png", prompt="What is red?"), make_case_entry("b.png", action="cover")]
    first, second = conceal(write_lines(tmp_path / "cases.jsonl", entries))[1]["results"]
    assert (first["prompts"][0]["prompt"], first["targets"][0]["action"]) == ("What is red?", "perturb")
    assert (second["prompts"], second["model"], second["verdict"]) == ([], "none", "hidden")


@pytest.mark.parametrize("name", ["../a", "/tmp/a", "C:\\a", "", 3])
def test_case_output_cannot_leave_the_output_directory(run_cli, album, name):
    cases = write_lines(Path("cases.jsonl"), [make_case_entry("album/a.jpg", action="cover", output=name)])
    status, _, stderr = run_cli("conceal", cases, "--out", "post")
    assert status == 2 and "inside --out" in stderr


def test_search_in_a_voc_directory_keeps_its_annotations(album):
    write_voc(album / "day2/empty.xml", [("text", list(TEXT_BOX))], size=(256, 256))
    outcome = conceal_api(album / "day2", find="code", action="cover", out="post")
    assert {row.picture: row.covered for row in outcome.rows} == {"empty.jpg": ["text"], "a.png": ["code"]}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["album", "--out", "post"], "--find"),
        (["album", "--find", "code"], "--out DIRECTORY"),
        (["album", "--find", "code", "--out", "album"], "original photos"),
        (["album", "missing.jpg", "--find", "code", "--out", "post"], "does not exist"),
        (["album", "--find", "tattoo", "--detector", "detr", "--out", "post"], "owlv2"),
    ],
)
def test_invalid_album_command_writes_nothing(run_cli, album, arguments, cause):
    before = read_files(Path())
    status, _, stderr = run_cli("conceal", *arguments)
    assert status == 2 and cause in stderr and read_files(Path()) == before


def test_cover_only_batch_does_not_import_torch(album, tmp_path):
    draw_text().save(album / "a.jpg")
    code = (
        "import sys, bcr_core; from bcr_core.models.detectors import ocr; ocr.LOCATE_MIN_SIDE = 0;"
        "outcome = bcr_core.conceal([sys.argv[1]], find=['text', 'code'], out=sys.argv[2]);"
        "print(outcome.rows[0].verdict, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, tmp_path / "album/a.jpg", tmp_path / "post"]
    assert subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout == "hidden False\n"
