"""No file stays at the top level while something marked on its source may be missing from it."""

from pathlib import Path

import pytest

from bcr_core.batch.private_directory import ID_FILE
from bcr_core.pipelines import conceal as job
from bcr_core.pipelines.result import Result
from tests.batch.conftest import list_images
from tests.data.test_cases import write_lines
from tests.experiments.conftest import make_case_entry, read_result_rows, write_gizmo_image

INVALID_LINE = make_case_entry("a.png", object="face", colour="red")
OUTSIDE_BOX = make_case_entry("a.png", object="face", boxes=[[90, 90, 99, 99]])
NEW_TARGET = make_case_entry("a.png", object="face", boxes=[[2, 2, 12, 12]])


@pytest.fixture
def stored_result(script, monkeypatch):
    """Replace the pipeline with a stored hidden result: only the filing of outputs is under test."""
    directory = Path(__file__).parent / "version_0_2_0/out"
    result = Result.from_dict(read_result_rows(directory)[0], (directory / "a.png").read_bytes())

    def return_result(*arguments, **keywords):
        yield from ()
        return result

    monkeypatch.setattr(job, "prepare_image", return_result)
    monkeypatch.setattr(job, "run_method", return_result)


@pytest.fixture
def rerun(conceal, stored_result, tmp_path):
    """Conceal a.png and b.png, and return a function that runs again with other entries for a.png."""

    def run_with_entries(entries, *arguments):
        return conceal(write_lines(tmp_path / "cases.jsonl", [make_case_entry("b.png"), *entries]), *arguments)[0]

    write_gizmo_image(tmp_path / "a.png")
    write_gizmo_image(tmp_path / "b.png", 1)
    assert run_with_entries([make_case_entry("a.png")]) == 0
    return run_with_entries


@pytest.mark.parametrize(
    ("entries", "arguments", "expected_status"),
    [
        ([make_case_entry("a.png"), INVALID_LINE], [], 3),
        ([make_case_entry("a.png"), INVALID_LINE], ["--limit", 1], 3),
        ([INVALID_LINE], [], 3),
        ([OUTSIDE_BOX], ["--overwrite"], 3),
        ([make_case_entry("a.png"), OUTSIDE_BOX], [], 2),
        ([make_case_entry("a.png"), NEW_TARGET], [], 2),
        ([make_case_entry("a.png"), NEW_TARGET], ["--limit", 1], 3),
    ],
)
def test_stale_hidden_file_is_demoted_until_cases_are_restored(rerun, tmp_path, entries, arguments, expected_status):
    assert rerun(entries, *arguments) == expected_status
    assert list_images(tmp_path / "out") == ["b.png", "not-hidden/a.png"]
    verdicts = {row["picture"]: row["verdict"] for row in read_result_rows(tmp_path / "out")}
    assert verdicts == {"b.png": "hidden", "not-hidden/a.png": "partly hidden"}
    assert rerun([make_case_entry("a.png")]) == 0 and list_images(tmp_path / "out") == ["a.png", "b.png"]


def test_stale_file_is_demoted_when_its_replacement_fails(rerun, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "prepare_image", lambda *arguments, **keywords: 1 / 0)
    assert rerun([make_case_entry("a.png"), NEW_TARGET], "--overwrite") == 3
    assert list_images(tmp_path / "out") == ["b.png", "not-hidden/a.png"]
    assert sorted(row["picture"] for row in read_result_rows(tmp_path / "out")) == ["b.png", "not-hidden/a.png"]


def test_stale_file_is_demoted_without_resume_state(rerun, tmp_path):
    (tmp_path / "out" / ID_FILE).unlink()
    assert rerun([INVALID_LINE], "--overwrite") == 3
    assert list_images(tmp_path / "out") == ["b.png", "not-hidden/a.png"]


def test_stale_file_of_another_format_is_demoted(rerun, tmp_path):
    assert rerun([make_case_entry("a.png"), NEW_TARGET], "--jpeg") == 3
    assert list_images(tmp_path / "out") == ["b.png", "not-hidden/a.png"]
