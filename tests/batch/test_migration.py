"""Output directories that versions 0.1.0 and 0.2.0 wrote with a tiny random model in the directory `tiny`.

In version_0_2_0/, the absolute prefix of the source paths was replaced with /photos.
"""

import shutil
from pathlib import Path

import pytest

from bcr_core.batch import migration
from bcr_core.batch.output_directory import open_store
from tests.batch.conftest import find_leaks, list_images, read_files
from tests.experiments.conftest import read_result_rows

VERSION_0_1_0 = Path(__file__).parents[1] / "experiments/format1"
VERSION_0_2_0 = Path(__file__).parent / "version_0_2_0"
SECRETS = ["gizmo", "secret", "/photos", "album", "images/", "tiny", "rows"]


@pytest.fixture
def output_directory(tmp_path, smallest_model):
    shutil.copytree(VERSION_0_2_0, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tiny").symlink_to(smallest_model)
    return tmp_path / "out"


def test_migration_moves_secrets_and_loses_nothing(output_directory):
    original_files, original_rows = read_files(output_directory), read_result_rows(output_directory)
    assert list_images(output_directory) == ["a-gizmo-2.png", "a.png", "not-hidden/b.png"]
    private_directory = open_store(output_directory).private_directory
    assert list_images(output_directory) == ["a-2.png", "a.png", "not-hidden/b.png"]
    assert find_leaks(output_directory, SECRETS) == []
    assert set(original_files.values()) <= {
        *read_files(output_directory).values(),
        *read_files(private_directory).values(),
    }
    rows = {row["sha256"]: row for row in read_result_rows(private_directory)}
    for original_row in original_rows:
        original_row["picture"] = original_row["picture"].replace("-gizmo", "")
        assert original_row.items() <= rows[original_row["sha256"]].items()


def test_edited_file_loses_its_target_name(output_directory):
    (output_directory / "a-gizmo-2.png").write_bytes(b"edited")
    open_store(output_directory)
    assert (output_directory / "a-2.png").read_bytes() == b"edited" and find_leaks(output_directory, SECRETS) == []


def test_interrupted_migration_is_completed(output_directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(migration.shutil, "rmtree", lambda path: 1 / 0)
        open_store(output_directory)
    assert sorted(open_store(output_directory).get_current_rows()) == ["a-2.png", "a.png", "not-hidden/b.png"]
    assert find_leaks(output_directory, SECRETS) == []


def test_version_0_2_0_resumes_without_overwrite(conceal, output_directory, script):
    original_images = {path.read_bytes() for path in output_directory.rglob("*.png")}
    status, _, stderr = conceal("cases.jsonl", model="tiny", method="blur")
    assert status == 2 and "already exists" in stderr
    for _ in range(2):
        status, report, _ = conceal("cases.jsonl", "--prompt", "What is the secret?", model="tiny")
        assert (status, len(script.completed_methods), report["skipped"]) == (0, 3, [])
    assert [row["picture"] for row in report["results"]] == ["a.png", "a-2.png", "b.png"]
    assert list_images(output_directory) == ["a-2.png", "a.png", "b.png"]
    assert original_images <= set(read_files(Path(report["private_directory"])).values())
    assert find_leaks(output_directory, SECRETS) == []


def test_version_0_1_0_resumes_without_overwrite(conceal, tmp_path, smallest_model, script):
    shutil.copytree(VERSION_0_1_0, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tiny").symlink_to(smallest_model)
    output_directory = tmp_path / "conceal"
    original_files = read_files(output_directory)
    script.is_visible = lambda judge, image: True
    _, report, _ = conceal("cases.jsonl", "--limit", 1, out="conceal", model="tiny")
    assert len(script.completed_methods) == 1 and find_leaks(output_directory, SECRETS) == []
    assert (output_directory / "not-hidden/1.png").read_bytes() == original_files["1.png"]  # its verdict is `not seen`
    assert sorted(row["picture"] for row in read_result_rows(output_directory)) == list_images(output_directory)
    kept_files = [*read_files(output_directory).values(), *read_files(Path(report["private_directory"])).values()]
    assert set(original_files.values()) <= set(kept_files)
