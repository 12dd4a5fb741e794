"""Files written by 0.1.0 and 0.2.0, with a tiny random model and synthetic images, open without loss."""

import json
from pathlib import Path

import pytest
import torch

from bcr_core.experiments.bench.rows import BenchRow, CheckRow
from bcr_core.experiments.ghost.runs import GhostRow, load_successes
from bcr_core.methods.ghost.mapper import load_mapper
from bcr_core.pipelines.result import Result
from bcr_core.runs.store import Store, read_listing
from tests.experiments.conftest import read_result_rows

VERSION_1_DIRECTORY = Path(__file__).parent / "format1"
VERSION_2_DIRECTORY = Path(__file__).parent / "format1_0.2.0"


def is_superset(actual, expected):
    """Return whether `actual` has every key of `expected` with the same value, at any depth."""
    if isinstance(expected, dict):
        return all(key in actual and is_superset(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_superset, actual, expected))
    return actual == expected


@pytest.mark.parametrize(("kind", "row_type"), [("bench", BenchRow), ("ghost", GhostRow)])
def test_listing_keeps_every_key(kind, row_type):
    directory = VERSION_2_DIRECTORY / kind
    rows = read_listing(directory, row_type)
    assert len(list(Store(directory, kind).list_rows(row_type))) == len(rows) > 0
    assert is_superset([row.model_dump(mode="json") for row in rows], read_result_rows(directory))


def test_check_rows_open():
    rows = Store(VERSION_2_DIRECTORY / "bench", "bench").list_rows(CheckRow)
    assert [cell.sharing for row in rows for cell in row.cells] == ["JPEG 75"] * 2


def test_ghost_run_lists_its_images():
    (success,) = load_successes(VERSION_2_DIRECTORY / "ghost")
    assert success.image_path.is_file() and (VERSION_2_DIRECTORY / success.original).is_file()


def test_result_keeps_every_key():
    record = json.loads((VERSION_2_DIRECTORY / "result.json").read_text())
    result = Result.from_dict(record, (VERSION_2_DIRECTORY / "result.png").read_bytes())
    del record["summary"], record["out"]  # derived text, and the CLI's output path
    assert is_superset(result.to_dict(), record)


@pytest.mark.parametrize("kind", ["ridge", "mlp"])
def test_mapper_predicts_recorded_tokens(kind):
    record = json.loads((VERSION_2_DIRECTORY / f"mappers/{kind}.json").read_text())
    mapper = load_mapper(str(VERSION_2_DIRECTORY / f"mappers/{kind}.safetensors"))
    torch.testing.assert_close(mapper(torch.tensor(record["embeddings"])), torch.tensor(record["tokens"]))


@pytest.mark.parametrize("directory", [VERSION_1_DIRECTORY, VERSION_2_DIRECTORY], ids=["0.1.0", "0.2.0"])
def test_report_reproduces_stored_scores(run_cli, tmp_path, directory):
    expected = json.loads((directory / "bench/summary.json").read_text())
    status, summary, _ = run_cli("report", directory / "bench", "--out", tmp_path / "report", "--json")
    assert status == 0
    for method in ("mask", "bcr"):
        assert is_superset(summary["methods"][method]["intervals"], expected["methods"][method]["intervals"])
    assert summary["paired"]["identical"] == expected["paired"].get("identical", [])
    assert "| mask | 1 |" in (tmp_path / "report/tables.md").read_text(encoding="utf-8")
    assert run_cli("report", "--out", tmp_path / "report", "--json")[:2] == (0, summary)


def test_report_migrates_verdict_and_detector_nouns_of_version_1(run_cli, tmp_path):
    source_directory = VERSION_1_DIRECTORY / "bench"
    (tmp_path / "summary.json").write_bytes((source_directory / "summary.json").read_bytes())
    rows = [
        row | {"verdict": "hidden", "hidden": 1.0, "invented": ["cat"]} for row in read_result_rows(source_directory)
    ]
    (tmp_path / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    scores = run_cli("report", tmp_path, "--out", tmp_path / "report", "--json")[1]["methods"]["bcr"]
    assert (scores["hidden_saved"], scores["judges"]["tiny"]["as saved"]["mean"], scores["invents"]) == (1, 1, None)
    assert read_result_rows(tmp_path / "report")[0]["ungrounded"] == ["cat"]
