"""Resuming a benchmark, row keys, failures and several processes."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from bcr_core import files
from bcr_core.errors import ModelError
from bcr_core.evaluation import verdict
from bcr_core.pipelines import conceal
from tests.conftest import ROOT
from tests.experiments.bench.conftest import read_reports
from tests.experiments.conftest import read_result_rows, write_gizmo_image


def test_resume_reuses_only_rows_with_equal_settings(run_bench, script, tmp_path, monkeypatch):
    def write_until_disk_full(path, data, write=files.write_atomically):
        if path.name.startswith("1-"):
            raise OSError(28, "No space left on device")
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", write_until_disk_full)
        status, _, stderr = run_bench("bcr")
    assert (status, len(read_result_rows(tmp_path / "out"))) == (2, 1) and "No space left" in stderr.splitlines()[-1]
    for arguments, expected in (
        (["bcr"], ["bcr"] * 2),
        (["mask,bcr@1", "--steps", "2"], ["mask"] * 3),
        (["mask,bcr", "--eps", "0.1"], ["bcr"] * 3),
    ):
        script.completed_methods.clear()
        status, _, stderr = run_bench(*arguments)
        assert (status, script.completed_methods) == (0, expected) and "Skipped line 3" in stderr
    assert [row["eps"] for row in read_result_rows(tmp_path / "out") if row["method"] == "bcr"] == [0.1] * 3


def test_changed_weights_or_verdict_revision_invalidate_rows(run_bench, script, smallest_model, tmp_path, monkeypatch):
    weights = shutil.copytree(smallest_model, tmp_path / "model") / "model.safetensors"
    run_mask = partial(run_bench, "mask", "--limit", 1, model=weights.parent)
    run_mask()
    run_mask()
    assert len(script.completed_methods) == 1
    save_file({name: 2 * tensor for name, tensor in load_file(weights).items()}, weights, {"format": "pt"})
    run_mask()
    assert len(script.completed_methods) == 2
    monkeypatch.setattr(verdict, "REVISION", verdict.REVISION + 1)
    run_mask()
    assert len(script.completed_methods) == 3


@pytest.mark.parametrize("deleted_names", [["0.png"], ["0.png", "1.png", "2.png"], ["external/1.png"]])
def test_missing_inputs_leave_reports_unchanged(run_bench, tmp_path, deleted_names):
    for n in range(3):
        write_gizmo_image(tmp_path / f"external/{n}.png", n, boxes=[])
    assert run_bench("theirs=external")[0] == 0
    before = read_reports(tmp_path / "out")
    for name in deleted_names:
        (tmp_path / name).unlink()
    status, _, stderr = run_bench("theirs=external")
    assert status == 2 and "no longer exists" in stderr and read_reports(tmp_path / "out") == before


def test_failing_method_prints_traceback_once(run_bench, tmp_path):
    (tmp_path / "mine.py").write_text("def broken(photo):\n    return open('no such file')\n")
    status, summary, stderr = run_bench("none,mine.py:broken")
    assert (status, summary["methods"]["none"]["n"], summary["methods"]["broken"]["n"]) == (3, 3, 0)
    assert stderr.count('mine.py", line 2, in broken') == 1
    assert [row["method"] for row in read_result_rows(tmp_path / "out") if row["verdict"] == "failed"] == ["broken"] * 3
    before = read_reports(tmp_path / "out")
    assert run_bench("mine.py:broken")[0] == 2 and read_reports(tmp_path / "out") == before


def test_zero_gradient_fails_one_row(run_bench, tmp_path, monkeypatch):
    calls = []

    def fail_first(objective, run_attack=conceal.run_attack):
        calls.append(objective)
        if len(calls) == 1:
            raise ModelError("bcr got a gradient of 0.0; try other layers.")
        return run_attack(objective)

    monkeypatch.setattr(conceal, "run_attack", fail_first)
    status, summary, _ = run_bench("bcr")
    assert (status, summary["methods"]["bcr"]["n"]) == (3, 2)
    assert summary["failed"] == ["line 1 (bcr): bcr got a gradient of 0.0; try other layers."]
    status, summary, _ = run_bench("bcr")
    assert (status, summary["methods"]["bcr"]["n"]) == (0, 3)


def test_two_processes_match_one_process(run_cli, cases, smallest_model, tmp_path):
    options = ["--model", smallest_model, "--reach", "model", "--methods", "none", "--checks", "half", "--json"]
    command = ["bench", str(cases), *options, "--out"]
    run_cli(*command, tmp_path / "one")
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 0 -m bcr_core".split()
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, *launch, *command, tmp_path / "two"], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert process.returncode == 0 and "1 of 2" in process.stderr and "1 of 1" in process.stderr, process.stderr
    assert json.loads(process.stdout)["methods"]["none"]["n"] == 3
    one, two = (
        [(row["case"], row["verdict"], row["picture"]) for row in read_result_rows(tmp_path / name)]
        for name in ("one", "two")
    )
    assert one == two and len(one) == 3
