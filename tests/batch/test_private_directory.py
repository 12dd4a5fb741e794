import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bcr_core.batch.private_directory import ID_FILE, open_private_directory
from bcr_core.errors import InputError
from tests.batch.conftest import find_leaks, list_images, read_files
from tests.data.test_cases import write_lines
from tests.experiments.conftest import make_case_entry, read_result_rows, write_gizmo_image


def test_output_directory_names_no_target_source_or_setting(conceal, smallest_model, tmp_path, state_directory):
    entries = [make_case_entry(write_gizmo_image(tmp_path / f"holiday{index}/a.png", index)) for index in range(2)]
    entries.append(make_case_entry(write_gizmo_image(tmp_path / "passport.png"), boxes=[[90, 90, 99, 99]]))
    (tmp_path / "unmask.py").write_text("def erase(photo, x, mask):\n    return x * ~mask\n")
    cases = write_lines(tmp_path / "cases.jsonl", entries)
    status, report, _ = conceal(cases, "--prompt", "Which badge?", "--eps", 1, method="unmask.py:erase")
    row = report["results"][0]
    secrets = ["gizmo", "holiday", "badge", "unmask", tmp_path, smallest_model, row["image_sha256"], row["request"]]
    assert (status, find_leaks(tmp_path / "out", [*secrets, "passport"])) == (3, [])
    assert sorted(read_files(tmp_path / "out")) == [ID_FILE, "a-2.png", "a.png", "results.jsonl"]
    expected = {"format": 1, "picture": "a.png", "sha256": row["sha256"], "verdict": "hidden", "steps": row["steps"]}
    expected |= {"model": "custom", "method": "custom", "reach": "model", "eps": 1, "seed": 0}
    assert read_result_rows(tmp_path / "out")[0] == expected

    private_directory = Path(report["private_directory"])
    assert private_directory.is_relative_to(state_directory)
    assert stat.S_IMODE(private_directory.stat().st_mode) == 0o700
    assert (
        read_result_rows(private_directory) == report["results"] and find_leaks(private_directory, secrets) == secrets
    )


def test_command_prints_private_directory(conceal, run_cli, cases, smallest_model):
    private_directory = conceal(cases, "--limit", 1)[1]["private_directory"]
    options = ["--model", smallest_model, "--reach", "model", "--method", "mask", "--limit", 1]
    assert private_directory in run_cli("conceal", cases, "--out", "out", *options)[1]


def test_moved_and_copied_output_directories_resume_independently(conceal, cases, script, tmp_path):
    private_directory = conceal(cases, "--limit", 1)[1]["private_directory"]
    (tmp_path / "out").rename(tmp_path / "moved")
    assert conceal(cases, "--limit", 1, out="moved")[1]["private_directory"] == private_directory
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    status, report, _ = conceal(cases, "--limit", 2, out="copy")
    assert (status, len(script.completed_methods)) == (0, 2) and report["private_directory"] != private_directory
    assert len(read_result_rows(Path(private_directory))) == 1
    assert (conceal(cases, "--limit", 1, out="moved")[0], len(script.completed_methods)) == (0, 2)


@pytest.mark.parametrize("lost", ["private directory", "ID file"])
def test_lost_state_keeps_files_and_public_rows(conceal, cases, tmp_path, lost):
    private_directory = conceal(cases, "--limit", 2)[1]["private_directory"]
    if lost == "ID file":
        (tmp_path / "out" / ID_FILE).unlink()
    else:
        shutil.rmtree(private_directory)
    status, _, stderr = conceal(cases)
    assert status == 2 and "resume state is missing" in stderr and list_images(tmp_path / "out") == ["0.png", "1.png"]
    assert conceal(cases, "--limit", 1, "--overwrite", method="none")[0] == 3
    assert [row["picture"] for row in read_result_rows(tmp_path / "out")] == ["1.png", "not-hidden/0.png"]


def test_foreign_listing_is_not_replaced(conceal, cases, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.jsonl").write_text(json.dumps({"score": 1}))
    before = read_files(tmp_path / "out")
    assert conceal(cases, "--overwrite")[0] == 2 and read_files(tmp_path / "out") == before


def test_concurrent_batches_share_state_only_within_one_output_directory(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        directories = list(pool.map(open_private_directory, [tmp_path / "a", tmp_path / "b"] * 4))
    assert len(set(directories)) == 2 and directories == directories[:2] * 4


def test_malformed_id_is_replaced(tmp_path, state_directory):
    (tmp_path / ID_FILE).write_text("../elsewhere")
    assert open_private_directory(tmp_path).parent == state_directory / "bcr-studio/batches"


def test_private_directory_inside_output_directory_is_refused(state_directory):
    with pytest.raises(InputError, match="contains the private directory"):
        open_private_directory(state_directory)
