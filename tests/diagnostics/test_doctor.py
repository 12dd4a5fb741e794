"""`bcr doctor` and `bcr speed`, offline, on tiny random models."""

import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest

from bcr_core.diagnostics import checks, ghost_checks, speed, workload
from bcr_core.methods.prm import Prm
from bcr_core.models import model_cache, untrained
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import CATALOGUE
from tests.conftest import TINY_SHAPES
from tests.ghost_models import TINY_GHOST_SHAPES

MODEL = "instructblip-vicuna-7b"  # its view has the fewest tokens


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for module_name in ("gradio", "diffusers"):
        monkeypatch.setitem(sys.modules, module_name, None)
    monkeypatch.setattr(hardware, "check_memory", lambda spec: None)
    for id in (MODEL, "smolvlm-500m-single"):
        monkeypatch.setitem(CATALOGUE, id, replace(CATALOGUE[id], depth=4, late=0))
        monkeypatch.setitem(untrained.SHAPES, CATALOGUE[id].repo, TINY_SHAPES)
    monkeypatch.setattr(ghost_checks, "SHAPES", TINY_GHOST_SHAPES)
    monkeypatch.setattr(ghost_checks, "_require_memory", lambda model: None)
    monkeypatch.setattr(workload, "IMAGE_SIZE", (160, 120))
    monkeypatch.setattr(checks, "WIDE_STEPS", 3)
    for id, (_, _, patch) in untrained.ENCODER_SHAPES.items():
        monkeypatch.setitem(untrained.ENCODER_SHAPES, id, (untrained.VisionShape(*TINY_SHAPES[0]), 2, patch))


def test_doctor_reports_cached_models(run_cli, offline, tmp_path):
    cache = tmp_path / "models--llava-hf--llava-1.5-7b-hf"
    snapshot = cache / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("a" * 40)
    (snapshot / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}'
    )
    for shard, cached in (("1", []), ("2", ["llava-1.5-7b"])):
        (snapshot / f"{shard}.safetensors").touch()
        status, report, _ = run_cli("doctor", "--json")
        assert [row["id"] for row in report["models"] if row["cached"]] == cached
    assert (status, report["device"], report["precision"]) == (0, str(hardware.get_device()), hardware.get_precision())
    assert "checks" not in report


def test_doctor_runs_every_method_and_reports_failure(run_cli, offline, monkeypatch):
    monkeypatch.setattr(Prm, "compute_losses", lambda self, x: {"flat": (x * 0).sum()})
    status, report, _ = run_cli("doctor", "--run", "--model", MODEL, "--json")
    outcomes = {check["name"]: check["outcome"] for check in report["checks"]}
    assert (status, report["ok"], outcomes.pop("prm")) == (3, False, "failed")
    assert outcomes.pop("CUDA graph") == ("ok" if hardware.is_on_gpu() else "skipped")
    assert (outcomes.pop("GHOST search"), outcomes.pop("GHOST decoder")) == ("ok", "skipped")  # without diffusers
    assert set(outcomes.values()) == {"ok"}, report["checks"]
    assert {"bcr", "vip", "bcr-plus", "bcr-plus, wide", "verdict"} <= set(outcomes)
    assert not model_cache.is_loaded(CATALOGUE[MODEL])


def test_speed_times_the_published_loop_and_each_reach(run_cli, offline, monkeypatch):
    monkeypatch.setitem(speed.STEPS, "wide", 3)
    _, measurements, _ = run_cli("speed", "--model", MODEL, "--random-weights", "--repeats", 1, "--json")
    assert (measurements["weights"], measurements["steps"], measurements["wide_steps"]) == (
        "random",
        speed.STEPS["model"],
        3,
    )
    assert measurements["box_share"] == pytest.approx(0.15, abs=0.01)
    assert measurements["wide_cells"] > measurements["cells"] == 1
    assert min(measurements["step_gflops"], measurements["verdict_seconds"], measurements["wide_verdict_seconds"]) > 0
    assert "--reach wide" in "".join(speed.format_measurements(measurements))


def test_speed_computes_ratios_from_known_timings(run_cli, offline, monkeypatch):
    def create_job(result):
        yield from ()
        return result

    timing = speed.Timing(
        steps=20, step_seconds=0.5, reading_seconds=3, optimising_seconds=12, seconds=25, cells=1, peak_gb=1
    )
    monkeypatch.setattr(speed, "time_published_step", lambda *_: create_job(2.0))
    monkeypatch.setattr(speed, "_time_result", lambda *_: create_job(timing))
    monkeypatch.setattr(speed, "_count_step_flops", lambda attack_input: 3e9)
    monkeypatch.setattr(speed, "_measure_matmul_flops", lambda model: 1e9)
    _, measurements, _ = run_cli("speed", "--model", MODEL, "--random-weights", "--json")
    expected = {"step_ratio": 4, "published_seconds": 200, "result_ratio": 8, "verdict_seconds": 10, "step_gflops": 6}
    assert {name: measurements[name] for name in expected} == expected


@pytest.mark.skipif(hardware.is_on_gpu(), reason="measures host memory")
def test_peak_memory_includes_a_freed_allocation():
    memory = workload.PeakMemory()
    memory.update_peak()
    baseline_gb = memory.gb
    with mmap.mmap(-1, 100_000_000) as buffer:
        np.frombuffer(buffer, np.uint8).fill(1)
        memory.update_peak()
    memory.update_peak()
    assert memory.gb - baseline_gb == pytest.approx(0.1, abs=0.03)
