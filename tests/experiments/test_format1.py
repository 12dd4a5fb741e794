"""Run directories written by 0.1.0, from synthetic images and a tiny random model named `tiny`."""

import json
import shutil
from pathlib import Path

import pytest

from bcr_core.batch.rows import BatchRow
from bcr_core.experiments.bench.rows import BenchRow
from bcr_core.experiments.ghost.runs import GhostRow
from bcr_core.pipelines.result import Result
from bcr_core.runs.store import Store, read_listing
from tests.experiments.conftest import read_result_rows
from tests.experiments.test_released_files import is_superset

OPTIONS = ["--model", "tiny", "--reach", "model", "--json"]


@pytest.fixture
def run_directory(tmp_path, smallest_model, monkeypatch):
    directory = shutil.copytree(Path(__file__).parent / "format1", tmp_path / "old")
    (directory / "tiny").symlink_to(smallest_model)
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize(("kind", "row_type"), [("bench", BenchRow), ("conceal", BatchRow), ("ghost", GhostRow)])
def test_listing_keeps_every_key(run_directory, kind, row_type):
    rows = read_listing(run_directory / kind, row_type)
    assert len(list(Store(run_directory / kind, kind).list_rows(row_type))) == len(rows) > 0
    for row, stored in zip(rows, read_result_rows(run_directory / kind), strict=True):
        assert is_superset(row.model_dump(mode="json"), stored)


def test_result_keeps_every_key(run_directory):
    stored = read_result_rows(run_directory / "conceal")[0]
    result = Result.from_dict(stored, (run_directory / "conceal" / stored["picture"]).read_bytes())
    assert is_superset(result.to_dict(), {name: stored[name] for name in Result.model_fields if name in stored})
    assert (result.image.size, result.targets[0].object) == ((32, 32), "gizmo")


def test_benchmark_resumes_from_stored_cases(run_cli, run_directory, script):
    original_files = {
        path: path.read_bytes()
        for part in ("rows", "pictures")
        for path in (run_directory / "bench" / part).rglob("*.*")
    }
    status, summary, _ = run_cli("bench", "bench/cases.jsonl", "--out", "bench", "--methods", "mask", *OPTIONS)
    assert (status, summary["methods"]["mask"]["n"], script.completed_methods) == (0, 1, ["mask"])
    assert all(path.read_bytes() == data for path, data in original_files.items())


def test_transfer_reads_ghost_run(run_cli, run_directory, script):
    script.is_visible = lambda judge, image: len(image.getcolors(2**16)) > 16  # the source image has 16 flat squares
    status, summary, _ = run_cli("ghost", "transfer", "ghost", "--out", "t", "--target", "tiny", "--json")
    rate = summary["transfer"]["tiny (Pixel baseline)"]["tiny"]
    assert (status, rate["mean"], rate["n"]) == (0, 1, 1)
    assert json.loads((run_directory / "t/results.jsonl").read_text())["yes_on_picture"] is True


def test_transfer_excludes_and_retries_no_answer(run_cli, run_directory, script):
    command = ["ghost", "transfer", "ghost", "--out", "t", "--target", "tiny", "--json"]
    script.is_visible = lambda judge, image: len(image.getcolors(2**16)) > 16 or None
    status, summary, _ = run_cli(*command)
    assert (status, summary["transfer"]["tiny (Pixel baseline)"]["tiny"]["n"], len(summary["failed"])) == (3, 0, 1)
    script.is_visible = lambda judge, image: False
    status, summary, _ = run_cli(*command)
    assert (status, summary["transfer"]["tiny (Pixel baseline)"]["tiny"]["mean"]) == (0, 1)
